"""The frame grid shared by features, labels and models: 25 ms windows every 20 ms at 16 kHz."""

from typing import TypeVar

import numpy as np

SAMPLE_RATE = 16_000
FRAME_RATE = 50
HOP = SAMPLE_RATE // FRAME_RATE
WINDOW = 400

Count = TypeVar("Count", int, np.ndarray)


def count_frames(num_samples: Count) -> Count:
    """Whole frames in a waveform of at least WINDOW samples."""
    return (num_samples - WINDOW) // HOP + 1


def count_samples(num_frames: Count) -> Count:
    """The fewest samples that hold so many frames."""
    return (num_frames - 1) * HOP + WINDOW
