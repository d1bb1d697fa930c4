"""Those of Lightning's settings that would do nothing here, or harm."""

import inspect
from typing import Any

import lightning
from lightning import LightningModule

from hubert_lightning.errors import UserError
from hubert_lightning.training.internals import has_own_ranks_only

PRECISIONS = ("bf16-mixed", "32-true", "64-true")
REPLACEABLE_HOOKS = ("configure_optimizers", "predict_step", "load_from_checkpoint")
NO_EPOCHS = "The stream of packs has no epochs. Use trainer.max_steps and trainer.val_check_interval."
REFUSED = {
    "accumulate_grad_batches": "Accumulation follows from the devices and their memory. Set data.batch_seconds.",
    "max_time": "It would pass off an unfinished model as finished. Send SIGTERM instead.",
    "max_epochs": NO_EPOCHS,
    "min_epochs": NO_EPOCHS,
    "check_val_every_n_epoch": NO_EPOCHS,
    "reload_dataloaders_every_n_epochs": NO_EPOCHS,
    "limit_train_batches": NO_EPOCHS,
    "min_steps": "Training runs to trainer.max_steps.",
    "overfit_batches": "Give a small corpus as data.train instead.",
    "use_distributed_sampler": "The schedule deals packs out to the ranks.",
    "sync_batchnorm": "A rank whose packs hold no video would leave the others waiting.",
    "barebones": "To save and log nothing, set trainer.enable_checkpointing and trainer.logger to false.",
    "model_registry": "To upload the model, set trainer.wandb.upload_model.",
}


def refuse_idle_settings(settings: dict[str, Any]) -> None:
    """Those that are at their defaults are removed."""
    defaults = inspect.signature(lightning.Trainer.__init__).parameters
    for name, reason in REFUSED.items():
        if settings.pop(name, defaults[name].default) != defaults[name].default:
            raise UserError(f"trainer.{name} cannot be set. {reason}")


def require_supported(trainer: lightning.Trainer) -> None:
    """Of our Trainer and of a stock one."""
    if trainer.precision not in PRECISIONS:
        raise UserError(f"trainer.precision={trainer.precision} is not safe for this model. Use bf16-mixed or 32-true.")
    if not has_own_ranks_only(trainer):
        raise UserError("trainer.strategy must be auto or ddp: summing, clipping and saving are written for those.")
    if trainer.gradient_clip_algorithm not in (None, "norm"):
        raise UserError("trainer.gradient_clip_algorithm must be norm: gradients are clipped as they are divided.")


def require_hooks_passed_on(task: type) -> None:
    """Lightning's hooks do nothing, so users replace them. Ours do, and training would go wrong in silence."""
    ours = [kind for kind in task.__mro__ if kind.__module__.startswith("hubert_lightning.")]
    hooks = {name for kind in ours for name in vars(kind) if name[0] != "_" and hasattr(LightningModule, name)}
    for kind in task.__mro__[: task.__mro__.index(ours[0])]:
        for name in hooks.intersection(vars(kind)).difference(REPLACEABLE_HOOKS):
            code = getattr(inspect.unwrap(vars(kind)[name]), "__code__", None)
            if code and name not in code.co_names:
                raise UserError(
                    f"{kind.__name__}.{name} must call super().{name}, in which the task does its own work."
                )
