"""Reading batches in worker processes, and bringing each over as one buffer."""

import gc
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from hubert_lightning.errors import UserError
from hubert_lightning.system.allocator import keep_freed_memory
from hubert_lightning.system.transfer import ALIGNMENT, Parcel, staging_buffer

# Forked workers share a large corpus's index. A fork server would also die of Slurm's SIGTERM, and they with it.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"
HEADROOM = 1.25  # a new buffer is this much larger than its first batch, so that later ones fit too


class PackLoader:
    """Yields `read(*numbers)` on the device for each pass in turn. Were it a DataLoader, Lightning would rebuild it."""

    def __init__(self, read: Callable[..., Any], passes: Iterable[range], workers: int, device: torch.device) -> None:
        self.device = device
        self._loader = DataLoader(
            _Batches(read),
            batch_size=None,
            sampler=passes,
            num_workers=workers,
            multiprocessing_context=START_METHOD if workers else None,
            collate_fn=_unchanged,
            worker_init_fn=_set_up_worker,
            generator=torch.Generator(),  # leaves the global generator alone
        )

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return map(_Receiver(self.device), self._loader)


@dataclass
class _Delivery:
    """What a worker sends: all but the tensors, and where those lie."""

    skeleton: Any
    size: int
    address: tuple[int, int]
    """The worker, and which of its buffers."""
    new_buffer: Tensor | None


class _Batches(Dataset):
    """A worker fills the same few shared buffers again and again.

    A new one costs a handshake, and a fault on each side for every page: as much as a third of the decoding.
    A buffer's first byte is 1 from when it is filled until the receiver has copied it out.
    """

    def __init__(self, read: Callable[..., Any]) -> None:
        self.read = read
        self._buffers: dict[int, Tensor] = {}

    def __getitem__(self, numbers: range) -> Any:
        try:
            batch, worker = self.read(*numbers), get_worker_info()
            return batch if worker is None else self._deliver(batch, worker.id)
        except UserError as error:  # raised in a worker, it would arrive wrapped in a traceback
            return error

    def _deliver(self, batch: Any, worker: int) -> _Delivery:
        free = [number for number, buffer in self._buffers.items() if not buffer[0]]
        number = free[0] if free else len(self._buffers)
        before = self._buffers.get(number)

        def allocate(size: int) -> Tensor:
            if before is None or len(before) < ALIGNMENT + size:
                self._buffers[number] = _shared_buffer(ALIGNMENT + int(HEADROOM * size))
            return self._buffers[number][ALIGNMENT : ALIGNMENT + size]

        parcel = Parcel.of(batch, allocate)
        buffer = self._buffers[number]
        buffer[0] = 1
        return _Delivery(parcel.skeleton, len(parcel.data), (worker, number), None if buffer is before else buffer)


class _Receiver:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[tuple[int, int], Tensor] = {}

    def __call__(self, item: Any) -> Any:
        if isinstance(item, UserError):
            raise item
        if not isinstance(item, _Delivery):
            return item.to(self.device)
        if item.new_buffer is not None:
            self._buffers[item.address] = item.new_buffer
        buffer = self._buffers[item.address]
        data = staging_buffer(item.size, self.device).copy_(buffer[ALIGNMENT : ALIGNMENT + item.size])
        buffer[0] = 0
        return Parcel(item.skeleton, data).open(self.device)


def _shared_buffer(size: int) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8).share_memory_()
    except RuntimeError as error:
        raise UserError(
            f"A loader worker could not get {size / 1e6:.0f} MB of shared memory ({error}). Enlarge /dev/shm, "
            "as with `docker run --shm-size=8g`, or lower data.workers or data.packs_at_once."
        ) from None


def _unchanged(item: Any) -> Any:
    return item


def _set_up_worker(_worker: int) -> None:
    keep_freed_memory()
    gc.freeze()  # or each full collection would walk, and so copy, all that the parent had made
    # Workers must go on feeding the step that the trainer finishes before it saves.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
