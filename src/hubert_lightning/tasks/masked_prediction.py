"""HuBERT pre-training."""

from dataclasses import asdict
from typing import Any

import torch

from hubert_lightning.corpus.labels import unit_usage
from hubert_lightning.data.batch import Batch, Recordings
from hubert_lightning.data.units import UnitData
from hubert_lightning.errors import UserError
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.predictor import ObjectiveConfig, Predictor
from hubert_lightning.models.windows import map_frames
from hubert_lightning.tasks.self_supervised import SelfSupervised
from hubert_lightning.training.totals import Sums

COLLAPSED_BITS = 0.5


class MaskedPrediction(SelfSupervised):
    """HuBERT: predict the units of masked frames, from labels that `hubert label` has made."""

    data_class = UnitData
    evaluation_settings = ("objective",)
    stored_settings = (
        *SelfSupervised.stored_settings,
        *("objective.head", "objective.embedding_width", "objective.layers"),
    )

    def __init__(self, objective: ObjectiveConfig = ObjectiveConfig(), **kwargs: Any) -> None:
        """Predict the units of masked frames. The defaults are HuBERT base's.

        Args:
            objective: The head and the terms of the loss.
        """
        super().__init__(**kwargs)
        self.objective = objective
        self.targets: list[dict[str, Any]] = []
        """Each label set's codebook and number of units."""
        self._latest_training: dict[str, float] = {}

    @property
    def description(self) -> dict[str, Any]:
        return {"objective": asdict(self.objective), "targets": self.targets}

    def check(self, encoder: EncoderConfig, data: dict[str, Any], label_sets: int, max_steps: int) -> None:
        super().check(encoder, data, label_sets, max_steps)
        self.objective.head_places(label_sets, encoder)

    def idle_settings(self) -> dict[str, str]:
        idle = super().idle_settings()
        if self.objective.head == "linear":
            idle |= dict.fromkeys(("objective.embedding_width", "objective.temperature"), "the head is linear")
        if self.is_attached and self.trainer.state.fn != "fit":
            weights = ("objective.masked_weight", "objective.unmasked_weight", "objective.penalty_weight")
            idle |= dict.fromkeys(weights, "it weighs the training loss alone")
        return idle

    def make_network(self, encoder: Encoder) -> Predictor:
        return Predictor(encoder, self.objective, [target["units"] for target in self.targets])

    def build(self) -> None:
        self.targets = self.data.targets
        super().build()

    def rebuild(self, stored: dict[str, Any]) -> None:
        self.targets = stored["targets"]
        super().rebuild(stored)

    def serve_data(self) -> None:
        if self.data.targets and self.data.targets != self.targets:
            raise UserError(
                "The model was trained on the units of another codebook than these labels. "
                "Use its own labels, or start from its encoder with model.init_from."
            )
        super().serve_data()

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

    def evaluation_metrics(self, sums: Sums) -> dict[str, float]:
        """The loss is each label set's masked cross-entropy at its deepest head, whatever training adds or weighs."""
        metrics = super().evaluation_metrics(sums)
        if self.data.has_fixed_evaluation:
            places = self.network.places
            deepest = {places[head][0]: head for head in sorted(range(len(places)), key=places.__getitem__)}
            metrics["loss"] = float(sums["masked_loss"][list(deepest.values())].sum() / sums["masked_frames"])
        return metrics

    def take_training_metrics(self) -> dict[str, float]:
        metrics = super().take_training_metrics()
        self._latest_training = {name.removeprefix("train/"): value for name, value in metrics.items()}
        return metrics

    def require_progress(self, metrics: dict[str, float]) -> None:
        if self.trainer.enable_validation and self.data.validates_with_other_masks:
            metrics = self._latest_training  # a healthy model may fail under masks that it has never met
        if not (metrics and self.should_have_learned):
            return
        accuracy, guessing = metrics["masked_accuracy"], metrics["commonest_unit_accuracy"]
        collapsed = metrics["predicted_entropy_bits"] < COLLAPSED_BITS and accuracy < guessing + 0.01
        if collapsed or accuracy < guessing / 2:
            fault = "predicts nearly always the same unit" if collapsed else "does far worse than guessing"
            raise UserError(
                f"Training has failed: after {self.global_step} updates the model {fault}. "
                f"It is right for {accuracy:.1%} of masked frames, and the commonest unit for {guessing:.1%}. "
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
