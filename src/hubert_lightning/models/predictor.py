"""Masked prediction: the encoder, a head per label set, and the loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.errors import UserError
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.kernels.precision import at_least_fp32
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.heads import CosineHead
from hubert_lightning.models.pack import Pack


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
    layers: list[int] | None = None
    """The layers that predict the units, each with its own head: one for each label set, or any number for one set."""
    penalty_weight: float = 10.0
    """Weight of the mean square of the front end's output."""

    def __post_init__(self) -> None:
        if min(self.masked_weight, self.unmasked_weight) < 0 or self.masked_weight + self.unmasked_weight == 0:
            raise UserError("objective.masked_weight and unmasked_weight cannot be negative, or both 0.")

    def head_places(self, label_sets: int, encoder: EncoderConfig) -> list[tuple[int, int]]:
        """The label set and the layer of each head."""
        layers = self.layers or [encoder.layers] * label_sets
        for layer in layers:
            encoder.require_layer(layer)
        if self.layers and (label_sets not in (1, len(layers)) or encoder.layers not in layers):
            raise UserError(
                f"objective.layers must include the last layer, {encoder.layers}, and with several label sets "
                f"have an entry for each. There are {label_sets}."
            )
        return [(number % label_sets, layer) for number, layer in enumerate(layers)]


class Predictor(nn.Module):
    def __init__(self, encoder: Encoder, objective: ObjectiveConfig, num_units: Sequence[int]) -> None:
        super().__init__()
        self.encoder, self.objective = encoder, objective
        width = encoder.config.width
        self.places = objective.head_places(len(num_units), encoder.config)
        self.heads = nn.ModuleList(
            CosineHead(width, objective.embedding_width, units, objective.temperature)
            if objective.head == "cosine"
            else nn.Linear(width, units)
            for units in (num_units[label_set] for label_set, _ in self.places)
        )

    def forward(self, pack: Pack, units: Tensor, score_unmasked: bool = False) -> dict[str, Tensor]:
        """Sums over the pack, for the caller to divide once per update. `units` is (label sets, frames).

        `loss` goes with `count`. `masked_loss` and `masked_correct` have an entry per head and go
        with `masked_frames`, and likewise for `unmasked` where it is scored.
        """
        objective = self.objective
        sums: dict[str, Tensor] = {}
        layers = [layer for _, layer in self.places]
        if score_unmasked or objective.unmasked_weight > 0:
            outputs, features = self.encoder.outputs_at(pack, layers)
            for kind, frames in (("unmasked", pack.visible), ("masked", pack.masked)):
                sums |= self._score(kind, [x.index_select(0, frames.index) for x in outputs], units, frames)
        else:
            outputs, features = self.encoder.outputs_at(pack, layers, wanted=pack.masked)
            sums |= self._score("masked", outputs, units, pack.masked)

        terms = [
            ("masked", objective.masked_weight, pack.masked),
            ("unmasked", objective.unmasked_weight, pack.visible),
        ]
        terms = [term for term in terms if term[1] > 0]
        counts = torch.stack([frames.bounds.diff() for _, _, frames in terms]).sum(0)  # (utterances,)
        # Each utterance's mean square counts as often as its frames in the loss, however utterances are packed.
        mean_squares = at_least_fp32(features).square().mean(1)
        shares = counts.to(mean_squares.dtype) / pack.computed.bounds.diff().clamp_min(1)
        sums["penalty"] = (mean_squares * shares[pack.computed.owner]).sum()
        sums["count"] = counts.sum()
        sums["loss"] = objective.penalty_weight * sums["penalty"]
        for name, weight, _ in terms:
            sums["loss"] = sums["loss"] + weight * sums[f"{name}_loss"].sum()
        return sums

    def likeliest_units(self, pack: Pack) -> Tensor:
        """(frames,) by the first head."""
        (x,), _ = self.encoder.outputs_at(pack, [self.places[0][1]])
        return self.heads[0](x).argmax(1)

    def _score(self, kind: str, outputs: list[Tensor], units: Tensor, frames: Frames) -> dict[str, Tensor]:
        sums, losses, correct = {f"{kind}_frames": frames.bounds[-1]}, [], []
        for number, (head, x, (label_set, _)) in enumerate(zip(self.heads, outputs, self.places, strict=True)):
            logits, targets = at_least_fp32(head(x)), units[label_set, frames.index]
            predictions = logits.argmax(1)
            losses.append(functional.cross_entropy(logits, targets, reduction="sum"))
            correct.append((predictions == targets).sum())
            ones = torch.ones_like(targets)
            for name, ids in (("targets", targets), ("predictions", predictions)):
                # A histogram. `bincount` would wait for the GPU.
                sums[f"{kind}_{name}_{number}"] = ids.new_zeros(logits.shape[1]).index_add_(0, ids, ones)
        return sums | {f"{kind}_loss": torch.stack(losses), f"{kind}_correct": torch.stack(correct)}
