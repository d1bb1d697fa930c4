"""What the tasks that train the encoder share: where it starts from, and the choice of optimiser."""

import logging
from abc import ABC
from collections.abc import Iterable
from typing import Any

import torch

from hubert_lightning.interop.loading import load_encoder
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.settings.classes import Choice, options_of
from hubert_lightning.tasks.base import Task
from hubert_lightning.training.optimizers import is_our_optimizer, make_optimizer
from hubert_lightning.training.schedules import make_scheduler

log = logging.getLogger(__name__)


class EncoderTask(Task, ABC):
    """From Python, `optimizer` and `scheduler` may also be classes, or functions that make one."""

    adam_options: dict[str, Any] = {"betas": (0.9, 0.98), "eps": 1e-6}  # noqa: RUF012

    def __init__(
        self,
        encoder: EncoderConfig,
        init_from: str | None,
        optimizer: Choice,
        scheduler: Choice | None,
        learning_rate: float,
        weight_decay: float,
        clip_norm: float | None,
        compile: bool | None,
        recompute: bool,
    ) -> None:
        super().__init__(clip_norm, compile, recompute)
        self.encoder_config, self.init_from = encoder, init_from
        self.optimizer_choice, self.scheduler_choice = optimizer, scheduler
        self.learning_rate, self.weight_decay = learning_rate, weight_decay

    def first_encoder(self) -> Encoder:
        if not self.init_from:
            return Encoder(self.encoder_shape(None))
        start = load_encoder(str(self.init_from))
        log.info("Starting from the encoder of %s. The heads, optimiser and step are new.", self.init_from)
        return Encoder.from_weights(self.encoder_shape(start.config), start.state_dict()).train()

    def parameter_groups(self) -> list[dict[str, Any]]:
        """For the optimiser. A group's `rate_scale` multiplies its rate."""
        return [{"params": self.parameters()}]

    def matrices(self) -> Iterable[torch.nn.Parameter]:
        """The parameters among which Muon takes the matrices."""
        return self.network.encoder.parameters()

    def configure_optimizers(self) -> Any:
        self.scheduled = optimizer = self._optimizer(self.parameter_groups(), self.matrices())
        self.learning_rate = optimizer.defaults.get("lr", self.learning_rate)  # it may have been given its own
        if self.scheduler_choice is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": make_scheduler(self.scheduler_choice, optimizer)}

    def check(self, encoder: EncoderConfig, data: dict[str, Any], label_sets: int, max_steps: int) -> None:
        weight = torch.nn.Parameter(torch.empty(2, 2))  # the optimiser and the scheduler check their own options
        optimizer = self._optimizer([{"params": [weight]}], [weight]) if not callable(self.optimizer_choice) else None
        if optimizer and self.scheduler_choice and not callable(self.scheduler_choice) and self._has_one_rate:
            make_scheduler(self.scheduler_choice, optimizer)

    def idle_settings(self) -> dict[str, str]:
        idle = {}
        if not is_our_optimizer(self.optimizer_choice):
            idle["weight_decay"] = "the optimiser has its own: set it among model.optimizer.init_args"
        if "lr" in options_of(self.settings["optimizer"]):
            idle["learning_rate"] = "the optimiser's lr takes its place"
        if self.scheduler_choice:
            idle |= dict.fromkeys(("warmup_share", "hold_share"), "model.scheduler takes its place")
        if "max_lr" in options_of(self.settings["scheduler"] or ""):
            idle |= dict.fromkeys(("learning_rate", "head_rate_scale"), "the scheduler's max_lr takes its place")
        return idle

    @property
    def _has_one_rate(self) -> bool:
        """Otherwise the scheduler's options go by the real groups, which do not exist yet."""
        rates = [value for name, value in options_of(self.settings["scheduler"]).items() if name.endswith("lr")]
        return not any(isinstance(rate, list) for rate in rates)

    def _optimizer(self, groups: list[dict[str, Any]], encoder: Iterable[Any]) -> torch.optim.Optimizer:
        return make_optimizer(
            self.optimizer_choice, groups, encoder, self.learning_rate, self.weight_decay, **self.adam_options
        )
