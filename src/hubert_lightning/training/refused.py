"""Those of Lightning's settings that would do nothing here, or harm."""

import inspect
from typing import Any

import lightning

from hubert_lightning.errors import UserError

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
    if settings.get("gradient_clip_algorithm") not in (None, "norm"):
        raise UserError("trainer.gradient_clip_algorithm must be norm: gradients are clipped inside the optimiser.")
