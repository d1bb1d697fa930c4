"""Where we reach into Lightning, to keep the host from waiting. They are why its version is pinned."""

from functools import partial
from typing import Any

from lightning import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# Gradients lie in DDP's buckets, which spares a copy of each, and the buckets are few.
DDP_OPTIONS: dict[str, Any] = {"gradient_as_bucket_view": True, "bucket_cap_mb": 100}


def spare_the_host(trainer: Trainer) -> None:
    # Lightning would broadcast its SIGTERM flag before every batch, and wait for the GPU to read it.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = _do_nothing  # type: ignore[method-assign]
    if type(trainer.strategy) is DDPStrategy:
        trainer.strategy._setup_model = partial(_wrap, trainer.strategy)  # type: ignore[method-assign]


def set_batches_done(trainer: Trainer, batches: int) -> None:
    """A checkpoint counts a rank's passes, and their number changes with the ranks and with their memory."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    for counters in (progress.total, progress.current):
        counters.load_state_dict(dict.fromkeys(counters.state_dict(), batches))


def _wrap(strategy: DDPStrategy, model: nn.Module) -> DistributedDataParallel:
    """Lightning would wrap it on a stream of its own, with which every gradient then has to synchronise."""
    options = DDP_OPTIONS | strategy._ddp_kwargs
    wrapped = DistributedDataParallel(model, strategy.determine_ddp_device_ids(), **options)
    if "broadcast_buffers" not in options:  # only evaluation reads buffers, and the task shares them for that
        wrapped.broadcast_buffers = False
    return wrapped


def _do_nothing() -> None:
    pass
