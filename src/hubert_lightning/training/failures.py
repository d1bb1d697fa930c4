"""One line for the ways in which a machine lets training down."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hubert_lightning.errors import UserError

DEAD_RANK = (
    "Another rank has gone. If it has logged no error of its own, it was killed, most likely for want of the host's "
    "memory. Give the job more, or lower data.workers, and run the same command to continue."
)
DEAD_WORKER = (
    "A loader worker was killed, most likely for want of memory or of room in /dev/shm. Give the job more, or lower "
    "data.workers, and run the same command to continue."
)


@contextmanager
def explained(data: Any) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if re.search(r"DataLoader worker \(pid.*(is killed|exited unexpectedly)", str(error)):
            raise UserError(DEAD_WORKER) from error
        if isinstance(error, torch.distributed.DistError) or re.search("Connection (closed|reset) by", str(error)):
            raise UserError(f"{DEAD_RANK} ({' '.join(str(error).split())[:200]})") from error
        if data and (isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error)):
            raise UserError(_less_memory(data)) from error
        raise


def _less_memory(data: Any) -> str:
    if (at_once := max(data.pass_sizes.values())) > 1:
        fewer = max(1, data.pass_sizes["train"] // 2)
        return f"Out of memory, with up to {at_once} packs at once. Set data.packs_at_once={fewer}, and run it again."
    return (
        "Out of memory. Lower "
        f"data.pack_seconds (now {data.pack_seconds:g}) to a divisor of data.batch_seconds, for the same audio in "
        "smaller packs. If training has saved a checkpoint, set model.recompute=true instead, which takes longer."
    )
