"""Cutting long audio at its quietest moments."""

from collections.abc import Iterable, Iterator
from itertools import chain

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
    pending: list[np.ndarray] = []
    length = 0
    for block in chain(blocks, [None]):
        if block is not None:
            pending.append(block)
            length += len(block)
        while length > max_samples + (0 if block is None else SHORTEST_TAIL):
            audio = np.concatenate(pending)
            cut = earliest + quietest_point(audio[earliest : min(max_samples, length - SHORTEST_TAIL)])
            yield audio[:cut]
            pending, length = [audio[cut:]], length - cut
    yield np.concatenate(pending)
