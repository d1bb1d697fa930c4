"""Feeding a device with decoded utterances."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

import numpy as np
import torch

from hubert_lightning.corpus.corpus import Corpus, Utterance
from hubert_lightning.errors import UserError
from hubert_lightning.kernels import switch
from hubert_lightning.system.workers import usable_cores

UTTERANCES_PER_JOB = 16
MAX_THREADS = 12


def read_ahead(
    corpus: Corpus, runs: Iterable[range | np.ndarray], video: bool, threads: int
) -> Iterator[Utterance | None]:
    """Like `corpus.read` on each run of utterance numbers, with a None after each, and decoding in threads.

    The decoder releases the GIL, and a fork could hang after FAISS.
    """
    if threads < 0:
        raise UserError(f"workers is {threads}. Give 0 or more, or leave it out.")
    jobs = _jobs(corpus, runs, video)
    if threads == 0:
        yield from chain.from_iterable(jobs)
        return
    pending: deque[Future[list[Utterance | None]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            pending.append(pool.submit(list, job))
            if len(pending) > threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()


def _jobs(corpus: Corpus, runs: Iterable[range | np.ndarray], video: bool) -> Iterator[Iterable[Utterance | None]]:
    for numbers in runs:
        for first in range(0, len(numbers), UTTERANCES_PER_JOB):
            yield corpus.read(numbers[first : first + UTTERANCES_PER_JOB], video)
        yield [None]


def default_threads(devices: list[torch.device]) -> int:
    """On a CPU the features already keep every core busy."""
    return min(MAX_THREADS, max(1, usable_cores() // len(devices) - 1)) if switch.is_gpu(devices[0]) else 0
