"""Where we reach into Lightning and DDP. It is why Lightning's version is pinned."""

import logging
from functools import partial
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import distributed, nn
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
    trainer.fit_loop.update_restart_stage()  # or it would count once more a pass in which the checkpoint was saved


def is_attached(module: LightningModule) -> bool:
    return module._trainer is not None


def wrap_again(trainer: Trainer) -> None:
    """After a part has been frozen or released. Every rank must call it."""
    strategy = trainer.strategy
    if isinstance(strategy, DDPStrategy) and isinstance(strategy.model, DistributedDataParallel):
        strategy.model._remove_autograd_hooks()
        strategy.model = strategy.model.module
        strategy.configure_ddp()


def steps_between_calls(callback: Callback) -> int:
    """A ModelCheckpoint's `every_n_train_steps`, or 0."""
    return getattr(callback, "_every_n_train_steps", 0)


def validate_now(trainer: Trainer) -> None:
    """In the middle of `fit`, as its own loop would."""
    loop = trainer.fit_loop.epoch_loop.val_loop
    trainer.validating, loop.restarting = True, False
    loop.run()
    trainer.training = True


def job_store() -> distributed.Store:
    """Where the ranks met. It is reachable wherever the job could start at all."""
    return distributed.distributed_c10d._get_default_store()


def has_own_ranks_only(trainer: Trainer) -> bool:
    """Whether there is one device, or plain DDP with a command for each rank."""
    strategy = trainer.strategy
    return type(strategy) is SingleDeviceStrategy or (
        type(strategy) is DDPStrategy and strategy._start_method == "popen"
    )


def explain_dead_ranks(message: str) -> None:
    """Lightning kills the job when a rank dies, and tells why only among its notes, which we hide."""
    logger = logging.getLogger("lightning.fabric.strategies.launchers.subprocess_script")

    def reword(record: logging.LogRecord) -> bool:
        if "terminated with code -" in record.getMessage():  # by a signal. Any other has told its own error.
            logging.getLogger(__name__).error("error: %s", message)
        return False

    logger.setLevel(logging.INFO)
    logger.filters[:] = [reword]


def _wrap(strategy: DDPStrategy, model: nn.Module) -> DistributedDataParallel:
    """Lightning would wrap it on a stream of its own, with which every gradient then has to synchronise."""
    options = DDP_OPTIONS | strategy._ddp_kwargs
    wrapped = DistributedDataParallel(model, strategy.determine_ddp_device_ids(), **options)
    if "broadcast_buffers" not in options:  # only evaluation reads buffers, and the task shares them for that
        wrapped.broadcast_buffers = False
    wrapped._set_ddp_runtime_logging_sample_rate(2**31 - 1)  # its timer waits for the GPU
    return wrapped


def _do_nothing() -> None:
    pass
