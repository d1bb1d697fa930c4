"""Dealing packs out to ranks and loader workers."""

import itertools
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from hubert_lightning.allocator import keep_freed_memory
from hubert_lightning.errors import UserError


def accumulation(packs_per_update: int, world_size: int, pack_seconds: float) -> int:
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


class Endless:
    """Every `stride`th pack number from `first` on."""

    def __init__(self, first: int, stride: int) -> None:
        self.first, self.stride = first, stride

    def __iter__(self) -> Iterator[int]:
        return itertools.count(self.first, self.stride)


def equal_share(count: int, rank: int, world_size: int) -> range:
    """A rank's pack numbers, as many as every other rank has. Those from `count` on are fillers."""
    return range(rank, -(-count // world_size) * world_size, world_size)


class _Packs(Dataset):
    def __init__(self, read: Callable[[int], Any]) -> None:
        self.read = read

    def __getitem__(self, number: int) -> Any:
        try:
            return self.read(number)
        except UserError as error:  # raised in a worker, it would arrive wrapped in a traceback
            return error


class PackLoader:
    """Yields `read(number)` for each number, in order. Were it a DataLoader, Lightning would try to rebuild it."""

    def __init__(self, read: Callable[[int], Any], numbers: Iterable[int], workers: int, device: torch.device) -> None:
        self._loader = DataLoader(
            _Packs(read),
            batch_size=None,
            sampler=numbers,
            num_workers=workers,
            pin_memory=device.type == "cuda",
            worker_init_fn=_set_up_worker,
            generator=torch.Generator(),  # leaves the global generator alone
        )

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return map(_raise_errors, self._loader)


def _raise_errors(batch: Any) -> Any:
    if isinstance(batch, UserError):
        raise batch
    return batch


def _set_up_worker(_worker: int) -> None:
    keep_freed_memory()
    # Workers must go on feeding the step that the trainer finishes before it saves.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
