"""Telling silence and steady noise from sound, with no model and at any level."""

import numpy as np

from hubert_lightning.frames import SAMPLE_RATE

FRAME = SAMPLE_RATE // 20
BAND_EDGES_HZ = np.array([150, 600, 1200, 2400, 4000])
LEAST_SWING_DB = 11  # syllables swing by more even in loud noise, and steady noise by less
FLOOR = 1e-6  # about the power in a band of one step of 16 bits


def is_silent(audio: np.ndarray) -> bool:
    """Whether the level stays nearly the same in every band."""
    if len(audio) < 2 * FRAME:
        return not audio.any()
    frames = audio[: len(audio) // FRAME * FRAME].reshape(-1, FRAME)
    power = np.abs(np.fft.rfft(frames * np.hanning(FRAME))) ** 2
    bands = np.add.reduceat(power, BAND_EDGES_HZ * FRAME // SAMPLE_RATE, axis=1)[:, :-1]  # (frames, bands)
    return bool(np.ptp(10 * np.log10(bands + FLOOR), axis=0).max() < LEAST_SWING_DB)
