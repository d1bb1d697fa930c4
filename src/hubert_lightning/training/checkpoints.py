"""Saving: atomic, by step, by time and on a signal, with all ranks agreeing."""

import logging
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import CheckpointIO

from hubert_lightning.checkpoint.format import MODEL_FILE, is_intact, read_checkpoint
from hubert_lightning.errors import UserError
from hubert_lightning.kernels import switch
from hubert_lightning.system.files import atomic_write, remove_partials
from hubert_lightning.system.signals import STOP_SIGNALS, received_signals
from hubert_lightning.system.slurm import requeue_if_due
from hubert_lightning.training.ballot import Ballot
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


def newest_intact(folder: Path, sets_aside: bool) -> int | None:
    """The step to continue from. With `sets_aside`, newer checkpoints that are damaged get another name."""
    saved = saved_checkpoints(folder)
    for step, path in reversed(saved.items()):
        with suppress(FileNotFoundError):  # rank 0 has set it aside
            if is_intact(path):
                for damaged in (saved[later] for later in saved if later > step and sets_aside):
                    log.warning("%s is damaged, so the one before is used. It is kept as *.damaged.", damaged)
                    damaged.replace(damaged.with_suffix(".damaged"))
                return step
    if saved:
        raise UserError(
            f"Every checkpoint in {folder / 'checkpoints'} is damaged. Restore one, or move them away to start again."
        )
    return None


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

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step, self._saved_at = trainer.global_step, time.monotonic()
        self._ballot = Ballot(trainer.world_size, late=switch.is_gpu(trainer.strategy.root_device))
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
        is_late = time.monotonic() - self._saved_at > 60 * self.config.every_minutes
        overdue, *signals = self._ballot.count([is_late, *(number in received_signals for number in STOP_SIGNALS)])
        if overdue or any(signals) or step % self.config.every_steps == 0 or step % self.config.milestone_steps == 0:
            self._save(trainer)
        if stops := [number for number, count in zip(STOP_SIGNALS, signals, strict=True) if count]:
            self._stop(trainer, stops)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder = Path(trainer.default_root_dir)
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
