"""HuBERT pre-training."""

import logging
from dataclasses import asdict, replace
from typing import Any

import torch

from hubert_lightning.corpus.labels import unit_usage
from hubert_lightning.data.batch import Batch, Recordings
from hubert_lightning.errors import UserError
from hubert_lightning.interop.loading import load_encoder
from hubert_lightning.models.config import TRAINING_SETTINGS, EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.predictor import ObjectiveConfig, Predictor
from hubert_lightning.models.windows import map_frames
from hubert_lightning.tasks.base import Task
from hubert_lightning.training.optimizers import Optimizer, make_optimizer
from hubert_lightning.training.schedules import rise_and_fall
from hubert_lightning.training.totals import Sums

log = logging.getLogger(__name__)

SMOKE_STEPS = 100  # a shorter run only tries the machinery, and need not learn
PATIENCE_STEPS = 5000  # a healthy model may predict one unit at first
COLLAPSED_BITS = 0.5


class MaskedPrediction(Task):
    name = "pretrain"

    def __init__(
        self,
        encoder: EncoderConfig = EncoderConfig(),
        objective: ObjectiveConfig = ObjectiveConfig(),
        init_from: str | None = None,
        optimizer: Optimizer = "adam",
        learning_rate: float = 5e-4,
        warmup_share: float = 0.08,
        weight_decay: float = 0.01,
        clip_norm: float | None = 10.0,
        compile: bool | None = None,
        recompute: bool = False,
    ) -> None:
        """Predict the units of masked frames. The defaults are HuBERT base's.

        Args:
            encoder: The encoder's shape.
            objective: The head and the terms of the loss.
            init_from: A model whose encoder to start from. Of `encoder`, only the dropout rates, the warp and the
                gradient scale may then differ from that model's. Heads and optimiser start afresh.
            optimizer: AdamW, or Muon for the encoder's matrices and AdamW for the rest.
            learning_rate: The peak rate.
            warmup_share: The share of the updates over which the rate rises.
            weight_decay: AdamW's decay.
            clip_norm: The largest gradient norm.
            compile: Whether to compile the layers, and on a GPU replay them as graphs. By default, only on a GPU.
            recompute: Keep only each layer's input for the backward pass, which saves memory and takes longer.
        """
        super().__init__(clip_norm, compile, recompute)
        self.optimizer_kind = optimizer
        self.encoder_config, self.objective, self.init_from = encoder, objective, init_from
        self.learning_rate, self.warmup_share, self.weight_decay = learning_rate, warmup_share, weight_decay
        self.targets: list[dict[str, Any]] = []
        self.save_hyperparameters()
        self.hparams.update(encoder=asdict(encoder), objective=asdict(objective))

    @property
    def description(self) -> dict[str, Any]:
        return {"objective": asdict(self.objective), "targets": self.targets}

    def encoder_shape(self, start: EncoderConfig | None) -> EncoderConfig:
        rates = {name: getattr(self.encoder_config, name) for name in TRAINING_SETTINGS}
        return replace(start, **rates) if start else self.encoder_config

    def build(self) -> None:
        if self.init_from:
            start = load_encoder(self.init_from)
            encoder = Encoder.from_weights(self.encoder_shape(start.config), start.state_dict()).train()
            log.info("Starting from the encoder of %s. The heads, optimiser and step are new.", self.init_from)
        else:
            encoder = Encoder(self.encoder_config)
        self._build(encoder, self.data.targets)

    def rebuild(self, stored: dict[str, Any]) -> None:
        if self._trainer is not None and self.data.targets and self.data.targets != stored["targets"]:
            raise UserError(
                "The model was trained on the units of another codebook than these labels. "
                "Use its own labels, or start from its encoder with model.init_from."
            )
        if self.network is None:
            self._build(Encoder(EncoderConfig(**stored["encoder"])), stored["targets"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = [{"params": self.parameters()}]
        return make_optimizer(self.optimizer_kind, self.network.encoder, groups, 1e-6, self.weight_decay)

    def learning_rate_at(self, step: int) -> float:
        return self.learning_rate * rise_and_fall(step, self.trainer.max_steps, self.warmup_share)

    def sums(self, batch: Batch) -> Sums:
        sums = self.network(batch.pack, batch.targets, score_unmasked=not self.training)
        sums["utterances"] = sums["count"].new_full((), len(batch.ids))
        return sums

    def metrics(self, sums: Sums) -> dict[str, float]:
        metrics = {
            "loss": sums["loss"] / sums["count"],
            "penalty": sums["penalty"] / sums["count"],
            "utterances": sums["utterances"],
        }
        for number in range(len(self.network.heads)):
            suffix = f"_{number + 1}" if number else ""
            targets, predictions = sums[f"masked_targets_{number}"], sums[f"masked_predictions_{number}"]
            metrics[f"commonest_unit_accuracy{suffix}"] = targets.max() / targets.sum()
            for name, value in unit_usage(predictions.numpy()).items():
                metrics[f"predicted_{name}{suffix}"] = torch.tensor(value)
            for kind in ("masked", "unmasked"):
                if f"{kind}_frames" in sums:
                    metrics[f"{kind}_loss{suffix}"] = sums[f"{kind}_loss"][number] / sums[f"{kind}_frames"]
                    metrics[f"{kind}_accuracy{suffix}"] = sums[f"{kind}_correct"][number] / sums[f"{kind}_frames"]
        return {name: float(value) for name, value in metrics.items()}

    def require_progress(self, metrics: dict[str, float]) -> None:
        step, total = self.global_step, self.trainer.max_steps
        if step < max(SMOKE_STEPS, min(total, max(PATIENCE_STEPS, self.warmup_share * total))):
            return
        accuracy, guessing = metrics["masked_accuracy"], metrics["commonest_unit_accuracy"]
        if metrics["predicted_entropy_bits"] < COLLAPSED_BITS and accuracy < guessing + 0.01:
            raise UserError(
                f"Training has failed: after {step} updates the model predicts nearly always the same unit. It is "
                f"right for {accuracy:.1%} of masked frames, and the commonest unit for {guessing:.1%}. "
                f"Train again with a lower model.learning_rate or more trainer.max_steps, {self.afresh}."
            )

    def predict_step(self, batch: Recordings, batch_idx: int) -> dict[str, str]:
        """Each utterance's likeliest units of the first label set, with nothing masked."""
        if not self.targets:
            raise UserError(
                "This model has no prediction head. For its units, use `hubert cluster` and `hubert units`."
            )
        predicted = map_frames(
            lambda pack: self.network.likeliest_units(pack).cpu(), batch.clips, self.device, self.input_spec
        )
        return {name: " ".join(map(str, ids.tolist())) for name, ids in zip(batch.ids, predicted, strict=True)}

    def _build(self, encoder: Encoder, targets: list[dict[str, Any]]) -> None:
        self.targets = targets
        self.network = Predictor(encoder, self.objective, [target["units"] for target in self.targets])
