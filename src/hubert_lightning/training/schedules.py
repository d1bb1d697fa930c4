"""Learning-rate schedules, as a share of the peak at a step counted from 0, and torch's schedulers."""

import logging
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from hubert_lightning.errors import UserError
from hubert_lightning.settings.classes import Choice, classes_in, construct, find_class

log = logging.getLogger(__name__)

SCHEDULERS = classes_in(lr_scheduler, lr_scheduler.LRScheduler)


def rise_and_fall(step: int, total: int, warmup_share: float) -> float:
    """Linearly up from 0, then linearly down to 0 at the end."""
    warmup = round(warmup_share * total)
    return (step + 1) / warmup if step < warmup else (total - step) / max(1, total - warmup)


def three_stages(step: int, total: int, warmup_share: float, hold_share: float, last_share: float = 0.05) -> float:
    """Linearly up from a hundredth, level, then exponentially down to `last_share`."""
    warmup, decay_start = round(warmup_share * total), round((warmup_share + hold_share) * total)
    if step < warmup:
        return 0.01 + 0.99 * step / warmup
    return last_share ** (max(0, step - decay_start) / max(1, total - decay_start))


def make_scheduler(choice: Choice | Callable[[Optimizer], Any], optimizer: Optimizer) -> dict[str, Any]:
    """As `configure_optimizers` returns one."""
    if callable(choice):
        scheduler = choice(optimizer)
    else:
        kind = find_class(choice, lr_scheduler.LRScheduler, SCHEDULERS, "scheduler")
        scheduler = construct(kind, choice, optimizer)
    return {"scheduler": scheduler, "interval": "step", "monitor": "valid/loss"}


def count_schedulers_in_updates(trainer: Any) -> None:
    """The stream of packs never ends, so a scheduler that waited for an epoch would never move."""
    for config in trainer.lr_scheduler_configs:
        if config.frequency != 1:
            raise UserError("A scheduler's frequency must be 1, as Lightning counts it in passes and not in updates.")
        if config.reduce_on_plateau:
            if not trainer.enable_validation:
                raise UserError("ReduceLROnPlateau follows the validation scores. Give data.valid.")
            config.interval, config.strict = "epoch", False  # so Lightning leaves it to `step_on_plateau`
        elif config.interval == "epoch":
            log.info("There are no epochs, so %s steps after each update.", type(config.scheduler).__name__)
            config.interval = "step"


def step_on_plateau(trainer: Any, metrics: dict[str, float]) -> None:
    """After each validation."""
    known = trainer.callback_metrics | metrics
    for config in trainer.lr_scheduler_configs:
        if config.reduce_on_plateau:
            if config.monitor not in known:
                raise UserError(f"The scheduler monitors {config.monitor}. Choose from: {', '.join(known)}.")
            config.scheduler.step(float(known[config.monitor]))
