"""Training the bottleneck autoencoder: a Boltzmann machine for each layer in turn, and then back-propagation."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from hubert_lightning.data.shuffled import FrameData
from hubert_lightning.errors import UserError
from hubert_lightning.frames import SHORT_RATE
from hubert_lightning.kernels.gradients import with_zero_gradients
from hubert_lightning.models.autoencoder import Autoencoder, AutoencoderConfig
from hubert_lightning.tasks.base import Task
from hubert_lightning.training.plateau import Plateau
from hubert_lightning.training.totals import Sums

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pretraining:
    epochs: int = 1
    """For each layer's Boltzmann machine. With 0, back-propagation starts from random weights."""
    gaussian_rate: float = 0.005
    """The first layer's learning rate."""
    bernoulli_rate: float = 0.05
    """The other layers' learning rate."""
    weight_decay: float = 2e-4
    """During pre-training only."""

    def __post_init__(self) -> None:
        if min(self.epochs, self.weight_decay) < 0 or min(self.gaussian_rate, self.bernoulli_rate) <= 0:
            raise UserError("model.pretraining needs rates above 0, and epochs and weight_decay of at least 0.")


PAPER_SHAPE, PRETRAINING, SCHEDULE = AutoencoderConfig(), Pretraining(), Plateau()


class Autoencoding(Task):
    """Trains the bottleneck autoencoder, whose bottleneck then gives features to cluster."""

    data_class = FrameData
    stored_settings = ("encoder", "momentum")

    def __init__(
        self,
        encoder: AutoencoderConfig = PAPER_SHAPE,
        pretraining: Pretraining = PRETRAINING,
        schedule: Plateau = SCHEDULE,
        learning_rate: float = 0.09,
        momentum: float = 0.9,
        clip_norm: float | None = None,
    ) -> None:
        """Reconstruct gammatone frames through a bottleneck. It is validated after each epoch, and ends by itself.

        Args:
            encoder: The network's shape. The decoder mirrors it.
            pretraining: The restricted Boltzmann machines that give the first weights.
            schedule: How the validation error lowers the rate and ends training.
            learning_rate: Back-propagation's first rate.
            momentum: SGD's momentum, in every phase.
            clip_norm: The largest gradient norm.
        """
        super().__init__(clip_norm, compile=False)
        if learning_rate <= 0 or not 0 <= momentum < 1:
            raise UserError("model.learning_rate must be above 0, and model.momentum from 0 to under 1.")
        self.config, self.pretraining, self.schedule = encoder, pretraining, schedule
        self.learning_rate, self.momentum = learning_rate, momentum
        self.errors: list[float] = [] if pretraining.epochs else [1.0]  # standardised frames have a variance of 1
        """On the validation audio: at the end of pre-training, and after each epoch since."""

    @property
    def description(self) -> dict[str, Any]:
        return {"validation_errors": self.errors}

    @property
    def pretraining_steps(self) -> int:
        return self.pretraining.epochs * (self.config.layers + 1) * (self.epoch_steps or 0)

    def idle_settings(self) -> dict[str, str]:
        names = ("pretraining.gaussian_rate", "pretraining.bernoulli_rate", "pretraining.weight_decay")
        return {} if self.pretraining.epochs else dict.fromkeys(names, "model.pretraining.epochs is 0")

    def plan_epochs(self, trainer: Any, data: Any) -> None:
        self.epoch_steps = data.epoch_steps
        if not data.corpora["valid"] or trainer.limit_val_batches == 0:
            raise UserError("The autoencoder's rate and its end follow the validation error. Give data.valid.")
        if trainer.max_steps <= self.pretraining_steps and not trainer.fast_dev_run:
            raise UserError(
                f"Pre-training alone takes {self.pretraining_steps} updates, and trainer.max_steps is "
                f"{trainer.max_steps}. Raise that, or lower data.epoch_steps or model.pretraining.epochs."
            )

    def encoder_shape(self, start: None) -> AutoencoderConfig:
        return self.config

    def build(self) -> None:
        self.network = Autoencoder(self.config)

    def rebuild(self, stored: dict[str, Any]) -> None:
        self.config, self.errors = AutoencoderConfig(**stored["encoder"]), stored["validation_errors"]
        if self.network is None:
            self.build()
        if self.is_attached and self.trainer.state.fn == "fit":
            self.trainer.should_stop = self.schedule.has_ended(self.errors)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.scheduled = optimizer = torch.optim.SGD(self.parameters(), momentum=self.momentum, fused=True)
        for parameter in self.parameters():  # the fused step cannot start some buffers later than others
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def machine_at(self, step: int) -> int | None:
        """The layer whose Boltzmann machine an update trains, or None in back-propagation."""
        return step * (self.config.layers + 1) // self.pretraining_steps if step < self.pretraining_steps else None

    def learning_rate_at(self, step: int) -> float:
        if (machine := self.machine_at(step)) is None:
            return self.learning_rate * self.schedule.rate_share(self.errors)
        return self.pretraining.bernoulli_rate if machine else self.pretraining.gaussian_rate

    def sums(self, batch: Any) -> Sums:
        inputs = batch.spliced(self.config.input_context).to(self.dtype)
        count = inputs.new_full((), len(inputs))
        if self.training and (machine := self.machine_at(self.global_step)) is not None:
            loss, errors = self.network.pretrain(inputs, machine)
            sums = {"machine_error": errors.sum(), "machine_frames": count}
        else:
            loss = self.network(inputs).sum()
            sums = {"error": loss, "frames": count}
        if self.training and self.trainer.world_size > 1:  # DDP waits for every parameter's gradient
            loss = with_zero_gradients(loss, self._idle_parameters())
        return sums | {"loss": loss, "count": count}

    def trial_loss(self, batch: Any) -> torch.Tensor:
        return self.network(batch.spliced(self.config.input_context).to(self.dtype)).sum()

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        for parameter in self._idle_parameters():
            parameter.grad = None
        is_pretraining = self.machine_at(self.global_step) is not None
        optimizer.param_groups[0]["weight_decay"] = self.pretraining.weight_decay if is_pretraining else 0.0
        if self.global_step == self.pretraining_steps:  # a new objective
            for state in optimizer.state.values():
                state["momentum_buffer"].zero_()

    def metrics(self, sums: Sums) -> dict[str, float]:
        names = {"loss": ("error", "frames"), "machine_error": ("machine_error", "machine_frames")}
        return {name: float(sums[total] / sums[count]) for name, (total, count) in names.items() if total in sums}

    def work(self, batch: Any) -> tuple[float, float]:
        frames = len(batch.places)
        return frames / SHORT_RATE, frames * self.config.training_flops(self.machine_at(max(0, self.global_step - 1)))

    def on_validation_start(self) -> None:
        super().on_validation_start()
        if self.trainer.state.fn == "fit" and 0 < self.global_step <= self.pretraining_steps:
            self.network.unroll()

    def end_epoch(self, metrics: dict[str, float]) -> None:
        if self.global_step < self.pretraining_steps:
            return
        self.errors.append(metrics["valid/loss"])
        if self.schedule.has_ended(self.errors):
            log.info("Training ends: the validation error went from %.4f to %.4f", *self.errors[-2:])
            self.trainer.should_stop = True

    def predict_step(self, batch: Any, batch_idx: int) -> dict[str, str]:
        raise UserError("An autoencoder predicts no units. For its units, use `hubert cluster` and `hubert units`.")

    def _idle_parameters(self) -> list[torch.nn.Parameter]:
        network, machine = self.network, self.machine_at(self.global_step)
        if machine is None:
            return list(network.visible_biases)
        busy = {network.visible_biases[machine], *network.encoder.layers[machine].parameters()}
        return [parameter for parameter in network.parameters() if parameter not in busy]
