"""The update that every task shares: a loss that is summed over packs and ranks, and divided once."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, distributed

from hubert_lightning.data.batch import Batch
from hubert_lightning.errors import UserError
from hubert_lightning.system.files import RUN_FILE
from hubert_lightning.training.internals import is_attached, wrap_again
from hubert_lightning.training.optimizers import divide_or_skip, require_optimized
from hubert_lightning.training.schedules import step_on_plateau
from hubert_lightning.training.totals import Sums, Totals
from hubert_lightning.training.tracking import Tracker

MAX_SKIPS_IN_A_ROW = 10
SMALLEST_COUNT = 1e-12


class SummedLossModule(LightningModule):
    """Lightning averages batches' means, which weighs frames by how they were packed. Here a step gives sums.

    So the result does not depend on the number of ranks or passes. The sums stay on the device until they are logged.
    """

    epoch_steps: int | None = None
    """Set by a task that steers itself by validation: the updates between two calls of `end_epoch`."""

    def __init__(self, clip_norm: float | None) -> None:
        super().__init__()
        self.clip_norm = clip_norm
        self.skips = torch.zeros(2, dtype=torch.long)
        """The updates that were skipped: in all, and in a row."""
        self.scheduled: torch.optim.Optimizer | None = None
        """The optimiser whose rate follows `learning_rate_at`, unless it has a torch scheduler."""
        self._update, self._applied, self._since_report, self._evaluation = Totals(), Totals(), Totals(), Totals()
        self._rate = 0.0
        self._learning: list[tuple[Tensor, bool]] = []

    @abstractmethod
    def sums(self, batch: Any) -> Sums:
        """Totals over a pass, as tensors. The objective is the update's `loss` over its `count`."""

    @abstractmethod
    def learning_rate_at(self, step: int) -> float: ...

    def metrics(self, sums: Sums) -> dict[str, float]:
        """What to log, given totals over any number of packs. By default, each single number over `count`."""
        names = [name for name, total in sums.items() if total.ndim == 0 and name != "count"]
        return {name: float(sums[name] / sums["count"]) for name in names}

    def before_update(self) -> None:
        """Called on every rank before each of an update's passes. Here a part may be frozen or released."""

    def after_update(self, totals: Sums) -> None:
        """Called on every rank after the optimiser's step, with gradients off, to update a teacher or a codebook.

        `totals` are the update's sums over all packs and ranks, in float64. They are zeros if it was skipped.
        """

    def evaluation_sums(self, batch: Any) -> Sums:
        """More totals for validation and testing, which `evaluation_metrics` gets."""
        return {}

    def evaluation_metrics(self, sums: Sums) -> dict[str, float]:
        return {}

    def end_epoch(self, metrics: dict[str, float]) -> None:
        """Called once with each epoch's validation metrics, on every rank, before that step's checkpoint."""

    def require_progress(self, metrics: dict[str, float]) -> None:
        """Raises if training has failed, given validation's metrics or, in a run with none, training's."""

    @property
    def is_attached(self) -> bool:
        return is_attached(self)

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

    def begin_training(self) -> None:
        """Called as soon as DDP has wrapped the module, and before any callback can freeze a part."""
        self.skips = self.skips.to(self.device)
        self._update.take()  # of an update that was cut short
        self._note_learning()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.before_update()
        if any(parameter.requires_grad != learns for parameter, learns in self._learning):
            self._follow_freezing()

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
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
        """Divides by the update's count, clips, and skips an update that is not finite."""
        totals = self._update.over_ranks(self.trainer.world_size).take()
        # Lightning has averaged the gradient over the update's passes.
        count = totals["count"].clamp_min(SMALLEST_COUNT)  # with none, the gradient is zero
        divisor = count / (self.trainer.accumulate_grad_batches * self.trainer.world_size)
        limit = self.clip_norm if gradient_clip_val is None else gradient_clip_val
        norm, skipped = self.clip_or_skip(optimizer, totals, divisor, limit)
        self._set_rate(optimizer)

        self.skips += skipped
        self.skips[1].mul_(skipped)
        self._applied = Totals()
        self._applied.add(totals | {"gradient_norm": norm, "updates": torch.ones_like(norm)}, unless=skipped)
        self._since_report.add_totals(self._applied)

    def clip_or_skip(self, optimizer: Any, totals: Sums, divisor: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
        """Returns the norm of the gradient over `divisor`, and whether the update is skipped."""
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
        gradients = [gradient for gradient in gradients if gradient is not None]
        norm = torch.nn.utils.get_total_norm(gradients) / divisor
        if limit:
            divisor = divisor * (norm / limit).clamp_min(1)
        skipped = ~(norm.isfinite() & totals["loss"].isfinite())
        divide_or_skip(optimizer, gradients, divisor, skipped)
        return norm, skipped

    def optimizer_step(self, *arguments: Any, **options: Any) -> None:
        super().optimizer_step(*arguments, **options)
        with torch.no_grad():
            self.after_update(self._applied.take())

    def take_training_metrics(self) -> dict[str, float]:
        """Means over the updates since the last call."""
        skipped, in_a_row = self.skips.tolist()
        if in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise UserError(
                f"The loss or gradient was not finite in the last {in_a_row} updates, up to step {self.global_step}. "
                f"Train again with a lower model.learning_rate, or with trainer.precision=32-true, {self.afresh}."
            )
        sums = self._since_report.take(to_host=True)
        gradient_norm = float(sums.pop("gradient_norm") / sums.pop("updates"))
        metrics = self.metrics(sums)
        metrics |= {"gradient_norm": gradient_norm, "learning_rate": self._rate, "skipped_updates": skipped}
        if not self.trainer.enable_validation:
            self.require_progress(metrics)
        return {f"train/{name}": value for name, value in metrics.items()}

    def on_validation_start(self) -> None:
        """Each rank has kept its own batch statistics. All evaluate with rank 0's, which are the ones saved."""
        for buffer in self.buffers() if self.trainer.world_size > 1 else ():
            distributed.broadcast(buffer, 0)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        if batch_idx == 0 and self.tracker and isinstance(batch, Batch):
            self.tracker.offer_audio(dict(zip(batch.ids, batch.pack.waveforms, strict=True)), self.global_step)
        sums = self.sums(batch) | self.evaluation_sums(batch)
        self._evaluation.add(sums, unless=torch.full((), batch.is_filler, device=self.device))

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("valid")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def _note_learning(self) -> None:
        """DDP waits for a gradient for each parameter that was learning when it wrapped the module."""
        self._learning = [(parameter, parameter.requires_grad) for parameter in self.parameters()]

    def _follow_freezing(self) -> None:
        released = [parameter for parameter, learned in self._learning if parameter.requires_grad and not learned]
        require_optimized(self, released)
        self._note_learning()
        for parameter, learns in self._learning:
            if not learns:
                parameter.grad = None  # from an earlier pass of this update, and so not yet shared among the ranks
        wrap_again(self.trainer)

    def _set_rate(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer is self.scheduled and not self.trainer.lr_scheduler_configs:
            self._rate = self.learning_rate_at(self.global_step)
            for group in optimizer.param_groups:
                group["lr"] = self._rate * group.get("rate_scale", 1)
        else:
            self._rate = float(optimizer.param_groups[0]["lr"] or 0)

    def _log_evaluation(self, split: str) -> None:
        sums = self._evaluation.over_ranks(self.trainer.world_size).take(to_host=True)
        scores = self.metrics(sums) | self.evaluation_metrics(sums)
        metrics = {f"{split}/{name}": value for name, value in scores.items()}
        fitting = self.trainer.state.fn == "fit"  # Lightning would then file the metrics one step early
        self.log_dict(metrics, logger=False if fitting else None, sync_dist=True)
        if fitting and not self.trainer.sanity_checking:
            for logger in self.loggers:
                logger.log_metrics(metrics, self.global_step)
            self.require_progress(scores)
            step_on_plateau(self.trainer, metrics)
            if self.at_end_of_epoch:
                self.end_epoch(metrics)
