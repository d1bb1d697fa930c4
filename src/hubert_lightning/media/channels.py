"""Choosing among a recording's channels, and mixing them down without cancelling what they hold."""

import numpy as np

CANCELLED_SHARE = 0.25  # of the power that the best signs keep
SHORTEST_JUDGED_SECONDS = 0.02
FADE_SECONDS = 0.01
JUDGED_RATE = 4000  # samples a second are enough to judge by


class Mixer:
    """Averages the channels of successive blocks.

    A miswired microphone or cable puts one channel in opposite phase to another, and their average is silence. So each
    second is judged, and a channel's sign changes when the average would lose three quarters of the power. The signs
    then stay until they in turn would.
    """

    def __init__(self, rate: int) -> None:
        self.rate = rate
        self._signs = np.zeros(0, np.float32)

    def __call__(self, block: np.ndarray) -> np.ndarray:
        """(channels, samples) to (samples,)."""
        if len(block) == 1:
            return block[0]
        seconds = np.array_split(block, max(1, round(block.shape[1] / self.rate)), axis=1)
        return np.concatenate([self._mix(second) for second in seconds])

    def _mix(self, block: np.ndarray) -> np.ndarray:
        is_first = len(self._signs) != len(block)
        before = np.ones(len(block), np.float32) if is_first else self._signs
        self._signs = before
        if block.shape[1] > SHORTEST_JUDGED_SECONDS * self.rate:
            self._signs = _better_signs(block[:, :: max(1, self.rate // JUDGED_RATE)].copy(), before)
        mixed = _average(block, self._signs)
        if self._signs is not before and not is_first:  # a sudden change would click
            length = round(FADE_SECONDS * self.rate)
            fade = np.linspace(1, 0, length, dtype=np.float32)
            mixed[:length] += fade * (_average(block[:, :length], before) - mixed[:length])
        return mixed


def _better_signs(block: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Those that put every channel in phase with the loudest, or `signs` itself if it does nearly as well."""
    with np.errstate(all="ignore"):  # samples that are not finite are reported later
        centred = block - block.mean(axis=1, keepdims=True)
        covariance = centred @ centred.T
        best = np.where(covariance[covariance.diagonal().argmax()] < 0, -1, 1).astype(np.float32)
        cancels = signs @ covariance @ signs < CANCELLED_SHARE * (best @ covariance @ best)
    return best * best[0] if cancels else signs


def _average(block: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Adding rows is many times faster than a mean over interleaved channels. The first sign is always positive."""
    total = block[0]
    for channel, sign in zip(block[1:], signs[1:], strict=True):
        total = total + channel if sign > 0 else total - channel
    return total / len(block)
