"""Saving: atomic, by step, by time and on a signal, with all ranks agreeing."""

import logging
import signal
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import CheckpointIO
from torch import Tensor, distributed

from hubert_lightning.errors import UserError
from hubert_lightning.files import atomic_write, remove_partials
from hubert_lightning.interop.checkpoint import MODEL_FILE, read_checkpoint
from hubert_lightning.kernels import switch
from hubert_lightning.signals import STOP_SIGNALS, received_signals
from hubert_lightning.slurm import requeue_if_due
from hubert_lightning.training.tracking import Tracker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointConfig:
    every_steps: int = 10_000
    """Updates between checkpoints."""
    every_minutes: float = 30.0
    """The longest time between checkpoints."""
    keep: int = 2
    """How many of the newest checkpoints are kept."""
    milestone_steps: int = 50_000
    """Checkpoints at multiples of this step are kept for good."""

    def __post_init__(self) -> None:
        if min(self.every_steps, self.every_minutes, self.keep, self.milestone_steps) <= 0:
            raise UserError("Every setting under trainer.checkpoints must be above 0.")


def saved_checkpoints(folder: Path) -> dict[int, Path]:
    """A training folder's checkpoints by step, oldest first."""
    paths = {path.stem.removeprefix("step-"): path for path in (folder / "checkpoints").glob("step-*.ckpt")}
    return dict(sorted((int(step), path) for step, path in paths.items() if step.isdigit()))


class AtomicCheckpointIO(CheckpointIO):
    """Lightning's own may copy across file systems, and passes over a permission error in silence."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        try:
            with atomic_write(Path(path)) as file:
                torch.save(checkpoint, file)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise UserError(f"Could not save {path}: {cause}. The previous checkpoint is unharmed.") from error

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return read_checkpoint(Path(path), mapped=False)

    def remove_checkpoint(self, path: str | Path) -> None:
        Path(path).unlink(missing_ok=True)


class Checkpoints(Callback):
    def __init__(self, config: CheckpointConfig) -> None:
        self.config = config
        self._host_group: Any = None
        self._open_vote: tuple[Any, Tensor] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step, self._saved_at = trainer.global_step, time.monotonic()
        if trainer.world_size > 1 and switch.is_gpu(trainer.strategy.root_device):
            self._host_group = distributed.new_group(backend="gloo")  # voting on the host keeps the GPU's queue full
        if trainer.is_global_zero:
            remove_partials(Path(trainer.default_root_dir, "checkpoints"))

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        if not pl_module.at_end_of_epoch:  # Lightning does not repeat a validation on resuming, so that goes first
            self._after_update(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._after_update(trainer)

    def _after_update(self, trainer: Trainer) -> None:
        if trainer.global_step in (self._step, trainer.max_steps):  # the last step is saved once it is validated
            return
        self._step = step = trainer.global_step
        overdue, *signals = self._vote(trainer)
        if overdue or any(signals) or step % self.config.every_steps == 0 or step % self.config.milestone_steps == 0:
            self._save(trainer)
        if stops := [number for number, count in zip(STOP_SIGNALS, signals, strict=True) if count]:
            self._stop(trainer, stops)

    def _vote(self, trainer: Trainer) -> list[int]:
        """How many ranks find a save overdue, and how many have had each signal.

        Among GPUs it is the last update's vote that counts, so that no host waits for another.
        """
        overdue = time.monotonic() - self._saved_at > 60 * self.config.every_minutes
        votes = torch.tensor([overdue, *(number in received_signals for number in STOP_SIGNALS)], dtype=torch.int32)
        if self._host_group is None:
            if trainer.world_size > 1:
                distributed.all_reduce(votes)
            return votes.tolist()
        counted = self._close_vote() or [0] * len(votes)
        if not any(counted):  # otherwise a save follows, and this vote would ask for a second
            self._open_vote = distributed.all_reduce(votes, group=self._host_group, async_op=True), votes
        return counted

    def _close_vote(self) -> list[int] | None:
        if self._open_vote is None:
            return None
        (request, votes), self._open_vote = self._open_vote, None
        request.wait()
        return votes.tolist()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder = Path(trainer.default_root_dir)
        self._close_vote()
        if trainer.strategy.broadcast(trainer.global_step not in saved_checkpoints(folder)):
            self._save(trainer)
        if trainer.global_step >= trainer.max_steps or trainer.should_stop:
            trainer.save_checkpoint(folder / MODEL_FILE, weights_only=True)
            for logger in trainer.loggers:
                if isinstance(logger, Tracker) and logger.config.upload_model:
                    logger.log_file(folder / MODEL_FILE, "model")
        if trainer.is_global_zero:
            self._prune(folder)

    def _save(self, trainer: Trainer) -> None:
        folder = Path(trainer.default_root_dir)
        trainer.save_checkpoint(folder / "checkpoints" / f"step-{trainer.global_step:07d}.ckpt", weights_only=False)
        self._saved_at = time.monotonic()
        if trainer.is_global_zero:
            self._prune(folder)

    def _prune(self, folder: Path) -> None:
        for step, path in list(saved_checkpoints(folder).items())[: -self.config.keep]:
            if step % self.config.milestone_steps:
                path.unlink()

    def _stop(self, trainer: Trainer, signals: list[signal.Signals]) -> None:
        if not trainer.is_global_zero:
            raise SystemExit(0)  # on a failure, launchers would kill rank 0 before it has closed its logs
        log.info("%s: saved step %d. Run the same command to continue.", signals[0].name, trainer.global_step)
        for logger in trainer.loggers:
            logger.finalize("preempted")
        requeue_if_due(time_is_up=signal.SIGUSR1 in signals)
        raise SystemExit(128 + signals[0])
