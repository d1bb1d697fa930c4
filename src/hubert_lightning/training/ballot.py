"""How the ranks agree, after an update, on whether to save or stop."""

import itertools
import time

import torch
from torch import distributed

from hubert_lightning.training.internals import job_store

BITS = 12  # for each count, so that one 64-bit number holds them all for up to 4,095 ranks
PATIENCE_SECONDS = 1800

_ballots = itertools.count()


class Ballot:
    """With `late`, a vote is counted an update after it was cast, so that no GPU's host waits for another.

    Those votes go through the store at which the ranks met. A Gloo group would bind to the host name's address, which
    on some sites fails where NCCL works, and NCCL's result could not be read without waiting for the GPU.
    """

    def __init__(self, world_size: int, late: bool) -> None:
        self.world_size, self.late = world_size, late
        self._name, self._cast, self._is_open = f"ballot{next(_ballots)}", 0, False

    def count(self, votes: list[bool]) -> list[int]:
        """For each of up to four questions, how many ranks say yes. Every rank must call it."""
        if self.world_size == 1:
            return list(map(int, votes))
        if not self.late:
            counts = torch.tensor(votes, dtype=torch.int32)
            distributed.all_reduce(counts)
            return counts.tolist()
        counted = self._close(len(votes)) if self._is_open else [0] * len(votes)
        self._is_open = not any(counted)  # otherwise a save follows, and this vote would ask for a second
        if self._is_open:
            self._cast += 1
            job_store().add(self._key(self._cast), sum(vote << BITS * n for n, vote in enumerate([True, *votes])))
        return counted

    def _close(self, questions: int) -> list[int]:
        """The lowest count is of the ranks that have voted."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (total := job_store().add(self._key(self._cast), 0)) % (1 << BITS) < self.world_size:
            if time.monotonic() > deadline:
                raise distributed.DistError("a rank has not voted")
            time.sleep(0.001)
        if distributed.get_rank() == 0:
            job_store().delete_key(self._key(self._cast - 1))  # every rank read it before it voted again
        return [(total >> BITS * n) % (1 << BITS) for n in range(1, questions + 1)]

    def _key(self, vote: int) -> str:
        return f"{self._name}/{vote}"
