"""Making a stock `lightning.Trainer` train a task rightly, or refuse."""

from typing import Any

from lightning import Trainer

from hubert_lightning.errors import UserError
from hubert_lightning.training.internals import set_batches_done
from hubert_lightning.training.monitor import Monitor
from hubert_lightning.training.passes import count_in_passes, plan_passes
from hubert_lightning.training.refused import NO_EPOCHS, REFUSED, require_supported


class StockTrainerRules(Monitor):
    """A task adds this itself. It does what our Trainer does about the batch, the schedule and the metrics.

    Saving, resuming and signals are left to Lightning.
    """

    def __init__(self) -> None:
        super().__init__(show_progress=False)
        self._given: dict[str, Any] = {}  # the Trainer's own settings, while ours take their place

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        require_supported(trainer)
        if stage != "fit":
            return
        if trainer.max_steps < 1:
            raise UserError(f"Give the Trainer max_steps, which the learning rate follows. {NO_EPOCHS}")
        trainer.fit_loop.max_epochs = -1  # or `estimated_stepping_batches` would open the stream before resuming
        interval, limit = trainer.val_check_interval, trainer.limit_train_batches
        refused = {
            "accumulate_grad_batches": trainer.accumulate_grad_batches != 1,
            "overfit_batches": trainer.overfit_batches != 0,
            "limit_train_batches": not (_is_all(limit) or trainer.fast_dev_run),
            "check_val_every_n_epoch": trainer.check_val_every_n_epoch not in (1, None),
            "min_epochs": bool(trainer.min_epochs),
        }
        for name, is_set in refused.items():
            if is_set:
                raise UserError(f"The Trainer's {name} cannot be set. {REFUSED[name]}")
        if not (isinstance(interval, int) or _is_all(interval)):
            raise UserError(f"The Trainer's val_check_interval must be a number of updates. {NO_EPOCHS}")

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_fit_start(trainer, pl_module)
        names = ("accumulate_grad_batches", "val_check_interval", "limit_train_batches", "limit_val_batches")
        self._given = {name: getattr(trainer, name) for name in names}
        data, interval = trainer.datamodule, trainer.val_check_interval
        pl_module.plan_epochs(trainer, data)
        if not data.corpora["valid"]:
            trainer.limit_val_batches = 0
        plan_passes(trainer, pl_module, data)
        count_in_passes(trainer, pl_module, data, trainer.max_steps if _is_all(interval) else interval)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        set_batches_done(trainer, trainer.global_step * trainer.accumulate_grad_batches)  # a checkpoint's are restored
        super().on_train_start(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        pl_module.release_layers()
        self._give_back(trainer)

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self._give_back(trainer)

    def _give_back(self, trainer: Trainer) -> None:
        for name, value in self._given.items():
            setattr(trainer, name, value)


def _is_all(share: Any) -> bool:
    """For Lightning, 1.0 is a whole epoch and 1 is one batch."""
    return isinstance(share, float) and share == 1
