"""The frame grids shared by features, labels and models: a frame every 20 ms or every 40 ms, at 16 kHz."""

from typing import TypeVar

import numpy as np

SAMPLE_RATE = 16_000
FRAME_RATE = 50
SHORT_RATE = 100  # of filterbank frames and phone times
HOP = SAMPLE_RATE // FRAME_RATE
WINDOW = 400
VIDEO_RATE = 25
MOUTH_SIZE = 96

Count = TypeVar("Count", int, np.ndarray)


def count_frames(num_samples: Count, rate: int = FRAME_RATE) -> Count:
    """The frames whose first 25 ms lie within a waveform of at least WINDOW samples."""
    return (num_samples - WINDOW) // (SAMPLE_RATE // rate) + 1


def count_samples(num_frames: Count, rate: int = FRAME_RATE) -> Count:
    """The samples that so many frames cover. A 40 ms frame covers four 25 ms windows, 10 ms apart."""
    return (num_frames - 1) * HOP + WINDOW if rate == FRAME_RATE else num_frames * 2 * HOP + WINDOW - HOP // 2
