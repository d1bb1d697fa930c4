"""Pre-training with no k-means rounds, as in DinoSR (Liu et al. 2023) and SpidR (Poli et al. 2025)."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from hubert_lightning.corpus.labels import MAX_UNITS
from hubert_lightning.data.batch import Batch
from hubert_lightning.errors import UserError
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.flops import layer_products
from hubert_lightning.models.online import OnlineNetwork
from hubert_lightning.tasks.self_supervised import SelfSupervised
from hubert_lightning.training.schedules import three_stages
from hubert_lightning.training.totals import Sums

SMALLEST_STEP = 1e-7  # of the teacher towards the student. float32 would lose a smaller one.
COLLAPSED_PERPLEXITY = 2.0


@dataclass(frozen=True)
class TeacherConfig:
    """After each update, teacher = decay x teacher + (1 - decay) x student. The defaults are SpidR's."""

    decay: float = 0.999
    """At the start."""
    final_decay: float = 1.0
    """What it rises towards. DinoSR has 0.9999."""
    ramp: Literal["exponential", "linear"] = "exponential"
    """How it rises. DinoSR's is linear."""
    ramp_share: float = 0.05
    """The share of the updates over which it does, or the exponential's time constant. DinoSR has 0.075."""

    def __post_init__(self) -> None:
        if not 0 <= self.decay <= self.final_decay <= 1 or self.ramp_share <= 0:
            raise UserError("model.teacher needs 0 <= decay <= final_decay <= 1, and a ramp_share above 0.")

    def decay_at(self, step: int, total: int) -> float:
        progress = step / (self.ramp_share * total)
        left = math.exp(-progress) if self.ramp == "exponential" else max(0.0, 1 - progress)
        return self.final_decay - (self.final_decay - self.decay) * left


SPIDR_TEACHER = TeacherConfig()


class OnlineClustering(SelfSupervised):
    """The student predicts, at masked frames, the codewords nearest to what a teacher makes of the unmasked audio."""

    sees_masked_frames = True
    stored_settings = (*SelfSupervised.stored_settings, "heads", "codebooks", "codewords")
    adam_options = {"betas": (0.9, 0.95), "eps": 1e-6}  # noqa: RUF012

    def __init__(
        self,
        heads: Literal["per-layer", "last"] = "per-layer",
        codebooks: int = 8,
        codewords: int = 256,
        codebook_decay: float = 0.9,
        restart_codewords: bool = False,
        teacher: TeacherConfig = SPIDR_TEACHER,
        freeze_share: float = 0.5,
        warmup_share: float = 0.03,
        hold_share: float = 0.47,
        **kwargs: Any,
    ) -> None:
        """Predict the clusters of a teacher's layers. The defaults are SpidR's, and `--config spidr` has its encoder.

        Args:
            heads: Each head reads its own layer's feed-forward output (SpidR), or all read the last layer (DinoSR).
            codebooks: So many of the top layers have a codebook and a head.
            codewords: In each codebook.
            codebook_decay: The share of its past that a codeword keeps in each update in which it wins frames.
            restart_codewords: Move idle codewords beside the busiest. The papers do not, but with small batches most
                codewords never win a frame.
            teacher: How fast it follows the student.
            freeze_share: After this share of the updates, the teacher, the front end and its projection stay fixed.
            warmup_share: The share of the updates over which the rate rises.
            hold_share: The share for which it then stays at its peak, before it decays to a hundredth.
        """
        super().__init__(warmup_share=warmup_share, **kwargs)
        if codebooks < 1 or not 2 <= codewords <= MAX_UNITS:
            raise UserError(f"model.codebooks must be at least 1, and model.codewords from 2 to {MAX_UNITS}.")
        if not (0 <= codebook_decay < 1 and 0 <= freeze_share <= 1):
            raise UserError("model.codebook_decay must be from 0 to under 1, and model.freeze_share from 0 to 1.")
        self.per_layer_heads, self.num_codebooks, self.num_codewords = heads == "per-layer", codebooks, codewords
        self.codebook_decay, self.teacher_config = codebook_decay, teacher
        self._frozen: list[Tensor] = []
        self.restarts_codewords = restart_codewords
        self.freeze_share, self.hold_share = freeze_share, hold_share

    def encoder_shape(self, start: EncoderConfig | None) -> EncoderConfig:
        shape = super().encoder_shape(start)
        return replace(shape, layer_drop=0.0) if self.per_layer_heads else shape

    def why_overruled(self, name: str, value: Any) -> str:
        if name == "layer_drop":
            return "each layer has a head, so none can be dropped (see model.heads)"
        return super().why_overruled(name, value)

    def codebook_layers(self, encoder: EncoderConfig) -> list[int]:
        if self.num_codebooks > encoder.layers:
            raise UserError(f"model.codebooks is {self.num_codebooks}, and there are only {encoder.layers} layers.")
        return list(range(encoder.layers - self.num_codebooks + 1, encoder.layers + 1))

    def check(self, encoder: EncoderConfig, data: dict[str, Any], label_sets: int, max_steps: int) -> None:
        super().check(encoder, data, label_sets, max_steps)
        self.codebook_layers(encoder)
        if data["masking"] == "inputs":
            raise UserError("The teacher must get the streams unmasked. Set data.masking=features.")

    def make_network(self, encoder: Encoder) -> OnlineNetwork:
        return OnlineNetwork(encoder, self.codebook_layers(encoder.config), self.num_codewords, self.per_layer_heads)

    @property
    def description(self) -> dict[str, Any]:
        codewords = [each.float().cpu().clone() for each in self.network.codebooks.codewords]
        return {"codebooks": dict(zip(self.network.layers, codewords, strict=True))}

    def learning_rate_at(self, step: int) -> float:
        share = three_stages(step, self.trainer.max_steps, self.warmup_share, self.hold_share, last_share=0.01)
        return self.learning_rate * share

    def sums(self, batch: Batch) -> Sums:
        return self.network(batch.pack)

    def before_update(self) -> None:
        encoder, is_frozen = self.network.encoder, self._is_frozen(self.global_step)
        if is_frozen and not self._frozen:
            parts = (encoder.frontend, encoder.projection_norm, encoder.projection)
            self._frozen = [each for part in parts for each in part.parameters() if each.requires_grad]
        for parameter in self._frozen:
            parameter.requires_grad_(not is_frozen)
        if not is_frozen:  # a second fit starts again
            self._frozen = []

    def after_update(self, totals: Sums) -> None:
        step = self.global_step  # of the update just made, since Lightning counts it afterwards
        self.network.codebooks.update(totals["target_sums"], totals["targets"], self.codebook_decay)
        if self.restarts_codewords:
            self.network.codebooks.restart_idle()
        decay = self.teacher_config.decay_at(step, self.trainer.max_steps)
        if not self._is_frozen(step) and 1 - decay > SMALLEST_STEP:
            self.network.update_teacher(decay)

    def metrics(self, sums: Sums) -> dict[str, float]:
        targets = _perplexities(sums["targets"])
        metrics = {
            "loss": sums["loss"] / sums["count"],
            "masked_accuracy": sums["correct"] / sums["count"],
            "commonest_unit_accuracy": sums["targets"].amax(1).mean() / sums["count"],
            "target_perplexity": targets.mean(),
            "lowest_target_perplexity": targets.min(),
            "prediction_perplexity": _perplexities(sums["predictions"]).mean(),
        }
        return {name: float(value) for name, value in metrics.items()}

    def require_progress(self, metrics: dict[str, float]) -> None:
        if self.should_have_learned and metrics["target_perplexity"] < min(
            COLLAPSED_PERPLEXITY, self.num_codewords**0.5
        ):
            raise UserError(
                f"Training has failed: after {self.global_step} updates nearly all frames get the same codeword. "
                f"Train again with a higher model.teacher.decay or a lower model.learning_rate, {self.afresh}."
            )

    def work(self, batch: Batch) -> tuple[float, float]:
        seconds, student = super().work(batch)
        return seconds, student + 2 * layer_products(self.network.teacher, batch.pack)

    def _is_frozen(self, step: int) -> bool:
        return step >= self.freeze_share * self.trainer.max_steps


def _perplexities(counts: Tensor) -> Tensor:
    """(codebooks, codewords) to how many codewords each one has in use, in effect."""
    return torch.special.entr(counts / counts.sum(1, keepdim=True)).sum(1).exp()
