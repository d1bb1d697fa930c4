"""What every audio decoder gives, and how it fails."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np


class BadAudio(Exception):
    """The message says what is wrong, and reads well after the file's name and a colon."""


class Decoder(ABC):
    rate: int
    seconds: float
    """From the header; 0 if it does not say. Of joined files, it may be the first one's."""
    length_is_stated: bool
    """Whether `seconds` is more than a guess."""
    lost_seconds: float = 0.0
    """How much of what has been read could not be decoded. Silence stands for it, so that later times hold."""

    @abstractmethod
    def blocks(self, first: int) -> Iterator[np.ndarray]:
        """(samples,) float32 with the channels averaged, from sample `first` on."""


def downmix(channels: np.ndarray) -> np.ndarray:
    """(channels, samples) to (samples,). Adding rows is many times faster than a mean over interleaved channels."""
    return channels[0] if len(channels) == 1 else sum(channels[1:], channels[0]) / len(channels)
