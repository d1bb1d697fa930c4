"""Cutting long audio at its quietest moments."""

from collections.abc import Iterable, Iterator

import numpy as np

from hubert_lightning.frames import SAMPLE_RATE

STEP = SAMPLE_RATE // 100
PAUSE_STEPS = 30  # longer than the silence inside a stop consonant
SHORTEST_TAIL = SAMPLE_RATE


def quietest_point(audio: np.ndarray) -> int:
    """The middle of the quietest 0.3 s; the last of them if several are equal."""
    energy = audio[: len(audio) // STEP * STEP].reshape(-1, STEP).var(axis=1)
    totals = np.lib.stride_tricks.sliding_window_view(energy, PAUSE_STEPS).sum(axis=1)
    return (len(totals) - 1 - int(totals[::-1].argmin()) + PAUSE_STEPS // 2) * STEP


def cut_at_pauses(blocks: Iterable[np.ndarray], max_samples: int) -> Iterator[np.ndarray]:
    """Pieces of at most `max_samples` that add up to the input, and do not depend on the sizes of its blocks."""
    earliest = max_samples // 4
    pending = np.zeros(0, np.float32)

    def cut_while_longer_than(length: int) -> Iterator[np.ndarray]:
        nonlocal pending
        while len(pending) > length:
            cut = earliest + quietest_point(pending[earliest : min(max_samples, len(pending) - SHORTEST_TAIL)])
            yield pending[:cut]
            pending = pending[cut:]

    for block in blocks:
        pending = np.concatenate([pending, block])
        yield from cut_while_longer_than(max_samples + SHORTEST_TAIL)
    yield from cut_while_longer_than(max_samples)
    yield pending
