"""What every task shares: a loss that is summed over packs and ranks and divided once, and exact resumption."""

from abc import ABC, abstractmethod
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import torch
from lightning import LightningModule
from torch import Tensor, distributed

from hubert_lightning.checkpoint.format import FORMAT_VERSION, SECTION
from hubert_lightning.data.batch import Batch
from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.kernels import switch
from hubert_lightning.kernels.frames import Room
from hubert_lightning.kernels.runner import LayerRunner
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.flops import training_flops
from hubert_lightning.settings.resume_guard import require_same_settings
from hubert_lightning.system.files import RUN_FILE
from hubert_lightning.tasks.idle import require_as_stored, require_built_as_asked
from hubert_lightning.training.totals import Sums, Totals
from hubert_lightning.training.tracking import Tracker

MAX_SKIPS_IN_A_ROW = 10
SPEED_SETTINGS = ("compile", "recompute")  # they cannot change a result


class Task(LightningModule, ABC):
    name: ClassVar[str]
    network: Any
    """Has an `encoder`. It is built late, because its outputs depend on the data or the checkpoint."""
    epoch_steps: int | None = None
    """Set by a task that steers itself by validation: the updates between two calls of `end_epoch`."""

    def __init__(self, clip_norm: float | None, compile: bool | None, recompute: bool = False) -> None:
        super().__init__()
        self.clip_norm, self.compiles, self.recomputes = clip_norm, compile, recompute
        self.network = None
        self._update, self._since_report, self._evaluation = Totals(), Totals(), Totals()
        self._skips = torch.zeros(2, dtype=torch.long)  # in all, and in a row

    @abstractmethod
    def build(self) -> None:
        """Make a fresh network for the data."""

    @abstractmethod
    def encoder_shape(self, start: Any) -> Any:
        """The configuration of the encoder that it trains, given that of any model that it starts from."""

    @abstractmethod
    def rebuild(self, stored: dict[str, Any]) -> None:
        """Make the network that a checkpoint's `description` tells of, ready for its weights."""

    @abstractmethod
    def sums(self, batch: Batch) -> Sums:
        """Totals over a pass. The objective is the update's `loss` over its `count`."""

    @abstractmethod
    def metrics(self, sums: Sums) -> dict[str, float]:
        """What to log, given totals over any number of packs."""

    @abstractmethod
    def learning_rate_at(self, step: int) -> float: ...

    @property
    @abstractmethod
    def description(self) -> dict[str, Any]:
        """What a checkpoint must say, beside the encoder's shape, to need no other file."""

    @property
    def input_spec(self) -> InputSpec:
        return self.network.encoder.input_spec

    @property
    def data(self) -> Any:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @property
    def tracker(self) -> Tracker | None:
        return next((logger for logger in self.loggers if isinstance(logger, Tracker)), None)

    @property
    def afresh(self) -> str:
        """How to train again under other settings, which this folder would refuse."""
        folder = Path(self.trainer.default_root_dir)
        in_a_run = (folder.parent / RUN_FILE).exists()
        return f"and add --redo {folder.name}.train" if in_a_run else "in a new trainer.default_root_dir"

    @property
    def at_end_of_epoch(self) -> bool:
        return self.epoch_steps is not None and self.global_step % self.epoch_steps == 0

    def plan_epochs(self, trainer: Any, data: Any) -> None:
        """Called before fitting, to set `epoch_steps` or whatever else follows from the run's length."""

    def end_epoch(self, metrics: dict[str, float]) -> None:
        """Called once with each epoch's validation metrics, on every rank, before that step's checkpoint."""

    def require_progress(self, metrics: dict[str, float]) -> None:
        """Raises if training has failed, given validation's metrics or, in a run with none, training's."""

    def work(self, batch: Any) -> tuple[float, float]:
        """A training pass's seconds of audio and floating-point operations."""
        return sum(batch.pack.num_samples) / SAMPLE_RATE, training_flops(self.network.encoder.config, batch.pack)

    def serve_data(self) -> None:
        """Tell the DataModule what the network reads, so that no setting has to repeat it."""
        self.data.serve(self.input_spec)

    def trial_loss(self, batch: Any) -> Tensor:
        """The loss in whichever phase of training takes the most memory."""
        return self.sums(batch)["loss"]

    def prepare_layers(self, room: Room | None, compile: bool = True) -> None:
        """Compile and recompute as the settings say. On a GPU, the passes that fit `room` are replayed as graphs."""
        wanted = switch.is_gpu(self.device) if self.compiles is None else self.compiles
        self.network.encoder.runner = LayerRunner(self.recomputes, compile and wanted, room)

    def release_layers(self) -> None:
        """Graphs hold much memory, and read the weights from where those were when they were recorded."""
        self.network.encoder.runner = LayerRunner()

    def configure_model(self) -> None:
        fresh = (
            self._trainer is not None and self.trainer.state.fn == "fit" and not getattr(self.trainer, "resumes", False)
        )
        if fresh and self.network is None:
            torch.manual_seed(self.data.seed)
            self.build()
            require_built_as_asked(self.hparams, self.network.encoder.config)  # type: ignore[attr-defined]
            self.serve_data()

    def on_train_start(self) -> None:
        self._skips = self._skips.to(self.device)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        first, *others = batch.seeds
        torch.default_generator.manual_seed(first)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(first)
        if isinstance(batch, Batch):
            batch.pack.generators = [None, *(torch.Generator().manual_seed(seed) for seed in others)]
        sums = self.sums(batch)
        self._update.add(sums)
        return sums["loss"]

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Dividing, clipping and skipping all happen inside the fused optimiser, so the host never waits."""
        totals = self._update.over_ranks(self.trainer.world_size).take()
        # Lightning has averaged the gradient over the update's passes.
        divisor = totals["count"].clamp_min(1) / (self.trainer.accumulate_grad_batches * self.trainer.world_size)
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
        gradients = [gradient for gradient in gradients if gradient is not None]
        norm = torch.nn.utils.get_total_norm(gradients) / divisor
        if limit := self.clip_norm if gradient_clip_val is None else gradient_clip_val:
            divisor = divisor * (norm / limit).clamp_min(1)
        skipped = ~(norm.isfinite() & totals["loss"].isfinite())
        optimizer.grad_scale, optimizer.found_inf = divisor.float(), skipped.float()
        for group in optimizer.param_groups:
            group["lr"] = self.learning_rate_at(self.global_step) * group.get("rate_scale", 1)

        self._skips += skipped
        self._skips[1].mul_(skipped)
        totals |= {"gradient_norm": norm, "updates": torch.ones_like(norm)}
        self._since_report.add(totals, unless=skipped)

    def take_training_metrics(self) -> dict[str, float]:
        """Means over the updates since the last call."""
        skipped, in_a_row = self._skips.tolist()
        if in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise UserError(
                f"The loss or gradient was not finite in the last {in_a_row} updates, up to step {self.global_step}. "
                f"Train again with a lower model.learning_rate, or with trainer.precision=32-true, {self.afresh}."
            )
        sums = self._since_report.take(to_host=True)
        metrics = self.metrics(sums) | {
            "gradient_norm": float(sums["gradient_norm"] / sums["updates"]),
            "learning_rate": self.learning_rate_at(self.global_step - 1),
            "skipped_updates": skipped,
        }
        if not self.trainer.enable_validation:
            self.require_progress(metrics)
        return {f"train/{name}": value for name, value in metrics.items()}

    def on_validation_start(self) -> None:
        """Each rank has kept its own batch statistics. All evaluate with rank 0's, which are the ones saved."""
        for buffer in self.buffers() if self.trainer.world_size > 1 else ():
            distributed.broadcast(buffer, 0)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        if batch_idx == 0 and self.tracker and isinstance(batch, Batch):
            self.tracker.offer_audio(dict(zip(batch.ids, batch.pack.waveforms, strict=True)), self.global_step)
        self._evaluation.add(self.sums(batch), unless=torch.full((), batch.is_filler, device=self.device))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("valid")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[SECTION] = {
            "format": "model",
            "version": FORMAT_VERSION,
            "task": self.name,
            "encoder": asdict(self.network.encoder.config),
            **self.description,
            "batches": self.data.batch_settings,
            "settings": self._settings(),
            "skips": self._skips.tolist(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._trainer is not None and self.trainer.state.fn == "fit":
            self._resume(checkpoint)
        if self._trainer is not None and not getattr(self.trainer, "continues_folder", False):
            require_as_stored(self.hparams, type(self)().hparams, checkpoint[SECTION])  # type: ignore[call-arg]
        self.rebuild(checkpoint[SECTION])
        if self._trainer is not None:
            self.serve_data()
            if self.trainer.precision == "64-true":  # Lightning would convert only after loading into float32
                self.double()

    def _resume(self, checkpoint: dict[str, Any]) -> None:
        if "optimizer_states" not in checkpoint:
            raise UserError("That checkpoint has no optimiser state. To start from its weights, use model.init_from.")
        if getattr(self.trainer, "continues_folder", False):
            stored, wanted = checkpoint[SECTION]["settings"], self._settings()
            if checkpoint[SECTION]["encoder"].items() <= wanted["model"]["encoder"].items():  # as config.yaml has it
                wanted["model"]["encoder"] = stored["model"]["encoder"]
            require_same_settings(self.trainer.default_root_dir, stored, wanted)
        self._skips = torch.tensor(checkpoint[SECTION]["skips"])

    def _settings(self) -> dict[str, Any]:
        model = {name: value for name, value in self.hparams.items() if name[0] != "_" and name not in SPEED_SETTINGS}
        trainer = {"max_steps": self.trainer.max_steps, "gradient_clip_val": self.trainer.gradient_clip_val}
        return {"model": model, "data": self.data.settings, "trainer": trainer}

    def _log_evaluation(self, split: str) -> None:
        scores = self.metrics(self._evaluation.over_ranks(self.trainer.world_size).take(to_host=True))
        metrics = {f"{split}/{name}": value for name, value in scores.items()}
        fitting = self.trainer.state.fn == "fit"  # Lightning would then file the metrics one step early
        self.log_dict(metrics, logger=False if fitting else None, sync_dist=True)
        if fitting and not self.trainer.sanity_checking:
            for logger in self.loggers:
                logger.log_metrics(metrics, self.global_step)
            self.require_progress(scores)
            if self.at_end_of_epoch:
                self.end_epoch(metrics)
