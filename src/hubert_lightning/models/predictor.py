"""Masked prediction: the encoder, a head per label set, and the loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.errors import UserError
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.heads import CosineHead
from hubert_lightning.models.pack import Frames, Pack
from hubert_lightning.models.precision import at_least_fp32


@dataclass(frozen=True)
class ObjectiveConfig:
    """The defaults are HuBERT base's."""

    head: Literal["cosine", "linear"] = "cosine"
    """How logits are made."""
    embedding_width: int = 256
    """Width of the cosine head's unit vectors."""
    temperature: float = 0.1
    """Divides the cosine head's similarities."""
    masked_weight: float = 1.0
    """Weight of the cross-entropy on masked frames."""
    unmasked_weight: float = 0.0
    """Weight of the cross-entropy on the other frames."""
    penalty_weight: float = 10.0
    """Weight of the mean square of the front end's output."""

    def __post_init__(self) -> None:
        if min(self.masked_weight, self.unmasked_weight) < 0 or self.masked_weight + self.unmasked_weight == 0:
            raise UserError("objective.masked_weight and unmasked_weight cannot be negative, or both 0.")


class Predictor(nn.Module):
    def __init__(self, encoder: Encoder, objective: ObjectiveConfig, num_units: Sequence[int]) -> None:
        super().__init__()
        self.encoder, self.objective = encoder, objective
        width = encoder.config.width
        self.heads = nn.ModuleList(
            CosineHead(width, objective.embedding_width, units, objective.temperature)
            if objective.head == "cosine"
            else nn.Linear(width, units)
            for units in num_units
        )

    def forward(self, pack: Pack, units: Tensor, score_unmasked: bool = False) -> dict[str, Tensor]:
        """Sums over the pack, for the caller to divide once per update. `units` is (label sets, frames).

        `loss` goes with `count`. `masked_loss` and `masked_correct` have an entry per label set and go
        with `masked_frames`, and likewise for `unmasked` where it is scored.
        """
        objective = self.objective
        sums: dict[str, Tensor] = {}
        if score_unmasked or objective.unmasked_weight > 0:
            x, features = self.encoder(pack)
            sums |= self._score("unmasked", x.index_select(0, pack.visible.index), units, pack.visible)
            x = x.index_select(0, pack.masked.index)
        else:
            x, features = self.encoder(pack, wanted=pack.masked)
        sums |= self._score("masked", x, units, pack.masked)

        terms = [
            ("masked", objective.masked_weight, pack.masked),
            ("unmasked", objective.unmasked_weight, pack.visible),
        ]
        terms = [term for term in terms if term[1] > 0]
        counts = torch.stack([frames.bounds.diff() for _, _, frames in terms]).sum(0)  # (utterances,)
        # Each utterance's mean square counts as often as its frames in the loss, however utterances are packed.
        mean_squares = at_least_fp32(features).square().mean(1)
        shares = counts.to(mean_squares.dtype) / pack.visible.bounds.diff().clamp_min(1)
        sums["penalty"] = (mean_squares * shares[pack.visible.owner]).sum()
        sums["count"] = counts.sum()
        sums["loss"] = objective.penalty_weight * sums["penalty"]
        for name, weight, _ in terms:
            sums["loss"] = sums["loss"] + weight * sums[f"{name}_loss"].sum()
        return sums

    def _score(self, kind: str, x: Tensor, units: Tensor, frames: Frames) -> dict[str, Tensor]:
        sums, losses, correct = {f"{kind}_frames": frames.bounds[-1]}, [], []
        for number, (head, targets) in enumerate(zip(self.heads, units[:, frames.index], strict=True)):
            logits = at_least_fp32(head(x))
            predictions = logits.argmax(1)
            losses.append(functional.cross_entropy(logits, targets, reduction="sum"))
            correct.append((predictions == targets).sum())
            for name, ids in (("targets", targets), ("predictions", predictions)):
                # A histogram. `bincount` would wait for the GPU.
                sums[f"{kind}_{name}_{number}"] = ids.new_zeros(logits.shape[1]).index_add_(
                    0, ids, torch.ones_like(ids)
                )
        return sums | {f"{kind}_loss": torch.stack(losses), f"{kind}_correct": torch.stack(correct)}
