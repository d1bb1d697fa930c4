"""Feeding a device with decoded utterances."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch

from hubert_lightning.corpus.corpus import Corpus, Utterance
from hubert_lightning.corpus.workers import usable_cores

UTTERANCES_PER_JOB = 16
MAX_THREADS = 8


def read_ahead(corpus: Corpus, numbers: range | np.ndarray, video: bool, threads: int) -> Iterator[Utterance]:
    """Like `corpus.read`, decoding in threads. The decoder releases the GIL, and a fork could hang after FAISS."""
    if threads == 0:
        yield from corpus.read(numbers, video)
        return
    pending: deque[Future[list[Utterance]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for first in range(0, len(numbers), UTTERANCES_PER_JOB):
            pending.append(pool.submit(list, corpus.read(numbers[first : first + UTTERANCES_PER_JOB], video)))
            if len(pending) > threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def default_threads(devices: list[torch.device]) -> int:
    """On a CPU the features already keep every core busy."""
    return 0 if devices[0].type == "cpu" else min(MAX_THREADS, max(1, usable_cores() // len(devices)))
