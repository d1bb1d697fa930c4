"""Dealing pack numbers out to ranks, and to the passes in which a device takes them."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from hubert_lightning.errors import UserError


def packs_per_rank(packs_per_update: int, world_size: int, pack_seconds: float) -> int:
    """Packs that each rank takes in an update."""
    if packs_per_update % world_size == 0:
        return packs_per_update // world_size
    counts = [count for count in range(1, packs_per_update + 1) if packs_per_update % count == 0]
    nearest = sorted(sorted(counts, key=lambda count: abs(count - world_size))[:2])
    packs = max(1, round(packs_per_update / world_size)) * world_size
    raise UserError(
        f"An update of {packs_per_update} packs cannot be shared equally among {world_size} devices. "
        f"Use {' or '.join(map(str, nearest))} devices (trainer.devices), "
        f"or set data.batch_seconds={packs * pack_seconds:g}."
    )


@dataclass(frozen=True)
class TrainingPasses:
    """A rank's passes from an update on, without end. Each is a range of pack numbers.

    Rank r takes the packs whose number is r modulo the world size, in as few and as equal passes as `at_once` allows.
    """

    first_update: int
    packs_per_update: int
    rank: int
    world_size: int
    at_once: int

    def __iter__(self) -> Iterator[range]:
        for update in itertools.count(self.first_update):
            first = update * self.packs_per_update
            own = range(first + self.rank, first + self.packs_per_update, self.world_size)
            passes = math.ceil(len(own) / self.at_once)
            for number in range(passes):
                yield own[number * len(own) // passes : (number + 1) * len(own) // passes]


def evaluation_passes(packs: int, rank: int, world_size: int, at_once: int) -> list[range]:
    """Every pack once over all ranks, in order. All ranks get as many passes, so the last may be empty."""
    size = min(at_once, math.ceil(packs / world_size))
    rounds = math.ceil(packs / (size * world_size))
    firsts = range(rank * size, rounds * size * world_size, size * world_size)
    return [range(packs)[first : first + size] for first in firsts]
