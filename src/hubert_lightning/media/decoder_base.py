"""What every audio decoder takes and gives, and how it fails."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from hubert_lightning.errors import UserError
from hubert_lightning.media.channels import Mixer


class BadAudio(Exception):
    """The message says what is wrong, and reads well after the file's name and a colon."""


def bad_file(name: object, fault: Exception) -> UserError:
    return UserError(f"{name}: {fault}. Check the file, or leave it out.")


def open_bytes(source: Path | bytes) -> IO[bytes]:
    return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)


class Track(NamedTuple):
    """A file or its bytes, and what to take from it."""

    file: Path | bytes
    channels: tuple[int, ...] = ()
    """Counted from 0. With none named, all are mixed."""
    duration: tuple[float, float] | None = None
    """The seconds to take from the start, and by how much they may fall short of the file through rounding alone."""


class Decoder(ABC):
    rate: int
    num_channels: int
    seconds: float
    """From the header; 0 if it does not say. Of joined files, it may be the first one's."""
    length_is_stated: bool
    """Whether `seconds` is more than a guess."""
    is_stored_format: bool = False
    """Whether the file is 16 kHz mono FLAC, as a corpus holds it."""
    lost_seconds: float = 0.0
    """How much of what has been read could not be decoded. Silence stands for it, so that later times hold."""
    channels: tuple[int, ...] = ()
    """Those of its track."""
    end: float | None = None
    """The second at which its track ends, if that is before the file does."""

    @abstractmethod
    def blocks(self, first: int) -> Iterator[np.ndarray]:
        """(samples,) float32 with the channels mixed, from sample `first` on."""

    def downmix(self, block: np.ndarray) -> np.ndarray:
        """The file's (channels, samples) to the track's (samples,)."""
        if not self.channels:
            return self._mixer(block)
        if max(self.channels) >= len(block):
            raise BadAudio(f"no such channel (it has {len(block)}, counted from 0, and {max(self.channels)} is named)")
        return self._mixer(block[list(self.channels)])

    @cached_property
    def _mixer(self) -> Mixer:
        return Mixer(self.rate)
