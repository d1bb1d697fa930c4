"""Lightning's Trainer with the defaults that make a run exact and safe to interrupt."""

import gc
import logging
import signal
import threading
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning import Callback
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from hubert_lightning.checkpoint.format import MODEL_FILE
from hubert_lightning.errors import UserError
from hubert_lightning.kernels import switch
from hubert_lightning.kernels.precision import has_fast_bf16
from hubert_lightning.system.allocator import keep_freed_memory
from hubert_lightning.system.devices import require_usable_gpus
from hubert_lightning.system.files import remove_partials, sole_writer
from hubert_lightning.system.signals import STOP_SIGNALS, received_signals, record_signals
from hubert_lightning.training.attempts import recorded_attempt
from hubert_lightning.training.checkpoints import (
    AtomicCheckpointIO,
    CheckpointConfig,
    Checkpoints,
    newest_intact,
    saved_checkpoints,
)
from hubert_lightning.training.failures import DEAD_RANK, explained
from hubert_lightning.training.internals import (
    explain_dead_ranks,
    set_batches_done,
    spare_the_host,
    validate_now,
)
from hubert_lightning.training.launch import cluster_environment, require_one_task_per_device
from hubert_lightning.training.monitor import Monitor
from hubert_lightning.training.passes import count_in_passes, plan_passes
from hubert_lightning.training.refused import refuse_idle_settings, require_supported
from hubert_lightning.training.tracking import Tracker, WandbConfig

log = logging.getLogger(__name__)

DEFAULT_FOLDER = "runs/fit"


class Trainer(lightning.Trainer):
    """Adds to Lightning's: checkpoints that survive any interruption, resuming by itself, SLURM, and wandb."""

    def __init__(
        self,
        *,
        default_root_dir: str = DEFAULT_FOLDER,
        max_steps: int = 400_000,
        val_check_interval: int = 5000,
        accelerator: str = "auto",
        precision: str | int | None = None,
        checkpoints: CheckpointConfig = CheckpointConfig(),
        wandb: WandbConfig = WandbConfig(),
        logger: list[Logger] | Logger | bool | None = None,
        callbacks: list[Callback] | Callback | None = None,
        plugins: list[Any] | None = None,
        enable_progress_bar: bool = True,
        enable_checkpointing: bool = True,
        enable_model_summary: bool = False,
        num_sanity_val_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        """Training counts in updates throughout, and continues from the newest checkpoint in its folder.

        Args:
            default_root_dir: The folder for checkpoints, metrics and the final model.ckpt.
            max_steps: Updates to train for. The learning-rate schedule follows it.
            val_check_interval: Updates between validations. An autoencoder goes by data.epoch_steps instead.
            precision: bf16-mixed or 32-true. By default bf16-mixed where the device has instructions for it.
            checkpoints: When to save, and what to keep.
            wandb: Where and what to log.
            logger: More loggers, beside the metrics file and wandb. False switches all of them off.
        """
        if max_steps < 1 or val_check_interval < 1:
            raise UserError("trainer.max_steps and trainer.val_check_interval count updates and must be at least 1.")
        refuse_idle_settings(kwargs)
        if accelerator != "cpu":
            require_usable_gpus(range(torch.cuda.device_count()))
        if precision is None:
            on_gpu = accelerator != "cpu" and torch.cuda.is_available()
            precision = "bf16-mixed" if has_fast_bf16(torch.device("cuda" if on_gpu else "cpu")) else "32-true"
        self.folder, self.validation_steps = Path(default_root_dir).absolute(), val_check_interval
        self.tracker = Tracker(self.folder, wandb)
        self.resumes = self.continues_folder = False
        self.saves = enable_checkpointing and not kwargs.get("fast_dev_run")
        saving = [Checkpoints(checkpoints)] if self.saves else []
        plugins = [*(plugins or ()), *cluster_environment()]
        if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
            plugins.append(AtomicCheckpointIO())
        try:
            super().__init__(
                default_root_dir=self.folder,
                max_steps=max_steps,
                val_check_interval=val_check_interval,
                check_val_every_n_epoch=None,
                accelerator="cpu" if accelerator == "auto" and not torch.cuda.is_available() else accelerator,
                precision=precision,  # type: ignore[arg-type]
                logger=False if logger is False else [self.tracker, *_instances(logger, Logger)],
                callbacks=[Monitor(enable_progress_bar), *_instances(callbacks, Callback), *saving, _DueValidation()],
                plugins=plugins,
                enable_progress_bar=False,
                enable_checkpointing=any(isinstance(each, Checkpoint) for each in _instances(callbacks, Callback)),
                enable_model_summary=enable_model_summary,
                num_sanity_val_steps=num_sanity_val_steps,
                use_distributed_sampler=False,
                **kwargs,
            )
        except (MisconfigurationException, ValueError, ImportError) as error:
            raise UserError(f"trainer: {' '.join(str(error).split())}") from None
        require_supported(self)
        if kwargs.get("profiler") and not self.profiler.filename:  # type: ignore[attr-defined]
            self.profiler.dirpath, self.profiler.filename = self.folder, "profile"  # type: ignore[attr-defined]
        explain_dead_ranks(DEAD_RANK)
        require_one_task_per_device(self.num_devices, self.num_nodes)
        spare_the_host(self)
        if self.strategy.root_device.type == "cpu":
            keep_freed_memory()

    def fit(self, model: Any, datamodule: Any, ckpt_path: str | Path | None = None) -> None:  # type: ignore[override]
        """Train, or continue training.

        Args:
            ckpt_path: A checkpoint to continue from, if the folder has none of its own yet.
        """
        datamodule.packs_per_rank(self.num_devices * self.num_nodes)  # refuses unequal shares before any rank starts
        model.plan_epochs(self, datamodule)
        if not datamodule.corpora["valid"]:
            self.limit_val_batches = 0
        with ExitStack() as stack:
            if self.is_global_zero:
                stack.enter_context(sole_writer(self.folder))
                remove_partials(self.folder)
                datamodule.check_shards()
            for number in STOP_SIGNALS:
                stack.callback(signal.signal, number, signal.getsignal(number))
            stack.callback(received_signals.clear)
            if self.saves and (step := newest_intact(self.folder, sets_aside=self.is_global_zero)) is not None:
                ckpt_path, self.continues_folder = saved_checkpoints(self.folder)[step], True
                log.info("Continuing from step %d", step)
            elif self.saves and (self.folder / MODEL_FILE).exists():
                raise UserError(f"{self.folder} holds a finished model. Choose another trainer.default_root_dir.")
            self.resumes = ckpt_path not in (None, "last")
            super().fit(model, datamodule=datamodule, ckpt_path=ckpt_path if self.resumes else None)
            if self.is_global_zero and (late := received_signals - {signal.SIGUSR1}):  # too late for a vote
                raise SystemExit(128 + min(late))

    def _run_stage(self) -> Any:
        trains = self.state.fn == "fit" and not self.fast_dev_run  # type: ignore[attr-defined]
        attempt = recorded_attempt(self.folder) if trains else nullcontext()
        with explained(self.datamodule), attempt:  # type: ignore[attr-defined]
            return self._plan_and_run_stage()

    def _plan_and_run_stage(self) -> Any:
        """No hook falls between Lightning installing its SIGTERM handler, which can hang DDP, and loading data."""
        fitting, task, data = self.state.fn == "fit", self.lightning_module, self.datamodule  # type: ignore[attr-defined]
        if fitting and self.saves:
            record_signals(STOP_SIGNALS)
        elif fitting and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # there is nothing to save
        if data is None:  # the caller has given loaders of their own
            return super()._run_stage()
        plan_passes(self, task, data)
        if not fitting:
            return super()._run_stage()

        count_in_passes(self, task, data, self.validation_steps)
        set_batches_done(self, self.global_step * self.accumulate_grad_batches)
        on_gpu = switch.is_gpu(self.strategy.root_device)
        if on_gpu:
            gc.freeze()  # each full collection would walk all that the compiler has left, while the GPU runs dry
        try:
            return super()._run_stage()
        finally:
            if on_gpu:
                gc.unfreeze()
            task.release_layers()  # type: ignore[operator]


class _DueValidation(Callback):
    """A checkpoint is saved before its step's validation, which Lightning would then skip on resuming."""

    def on_train_start(self, trainer: Any, task: Any) -> None:
        due = 0 < trainer.global_step < trainer.max_steps and trainer.global_step % trainer.validation_steps == 0
        if due and trainer.enable_validation and task.epoch_steps is None:  # a task with epochs saves afterwards
            validate_now(trainer)


def _instances(given: Any, kind: type) -> list[Any]:
    return [each for each in (given if isinstance(given, list) else [given]) if isinstance(each, kind)]
