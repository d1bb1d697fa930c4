"""WavLM's layer: attention with a gated bias for the distance between two frames (Chen et al. 2022)."""

import math
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from hubert_lightning.errors import UserError
from hubert_lightning.kernels import torch_internals
from hubert_lightning.kernels.biased_attention import attend_with_bias
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.layers.transformer import TransformerLayer
from hubert_lightning.system.transfer import send

GATE_VALUES = 8  # a head's input is mapped to these, and each half of them adds up to one gate


class WavLMLayer(TransformerLayer):
    """The first layer holds one table of biases for all. Each layer scales it, for each frame and head, by a gate."""

    takes_spare_rows = False

    def __init__(self, config: EncoderConfig, buckets: int = 320, max_distance: int = 800) -> None:
        """
        Args:
            buckets: Rows in the table. Half are for earlier frames, and half of those for one distance each.
            max_distance: Frames this far apart, or further, share the last bucket.
        """
        super().__init__(config)
        if not 1 <= buckets // 4 < max_distance:
            raise UserError("A WavLM layer needs at least 4 buckets, and a max_distance above a quarter of them.")
        self.buckets, self.max_distance = buckets, max_distance
        self.gate = nn.Linear(config.width // config.heads, GATE_VALUES)
        nn.init.normal_(self.gate.weight, std=0.02)
        nn.init.zeros_(self.gate.bias)
        self.gate_scale = nn.Parameter(torch.ones(1, config.heads, 1, 1))  # the shape that others store
        self._table: list[nn.Embedding] = []  # in a list, so that it is not stored again with every layer

    @classmethod
    def stack(cls, config: EncoderConfig, **options: Any) -> list[Self]:
        layers = super().stack(config, **options)
        layers[0].distance_bias = nn.Embedding(layers[0].buckets, config.heads)
        nn.init.normal_(layers[0].distance_bias.weight, std=0.02)
        for layer in layers:
            layer._table.append(layers[0].distance_bias)
        return layers

    def _mix(self, x: Tensor, frames: Frames, wanted: Frames | None) -> Tensor:
        source = self.attention_norm(x) if self.config.norm_first else x
        values = self.gate(source.unflatten(1, (self.config.heads, -1)))  # (frames, heads, GATE_VALUES)
        first, second = values.unflatten(2, (2, -1)).sum(3).sigmoid().unbind(2)
        gates = first * (second * self.gate_scale.flatten() - 1) + 2
        biases = self._table[0](distance_buckets(frames.longest, self.buckets, self.max_distance, x.device))
        dropout = self.config.attention_dropout if self.training else 0.0
        q, k, v = self._project(source)
        attended = attend_with_bias(q, k, v, frames, biases, gates, dropout)
        return self._residual(x, self.attention_out(attended.flatten(1)), self.attention_norm)


@torch_internals.never_compiled
@lru_cache(maxsize=8)
@torch.inference_mode(False)  # a cached tensor may be needed by training later
def distance_buckets(longest: int, buckets: int, max_distance: int, device: torch.device) -> Tensor:
    """(2 x longest - 1,) the bucket for a key that lies from `longest - 1` frames before its query to as many after."""
    offsets = torch.arange(1 - longest, longest)
    side, exact, distances = buckets // 2, buckets // 4, offsets.abs()
    # In float32 and in this order, as the released models were trained: other rounding moves some buckets' edges.
    growth = (distances.clamp_min(exact).float() / exact).log() / math.log(max_distance / exact) * (side - exact)
    far = (exact + growth).long().clamp_max(side - 1)
    return send(torch.where(distances < exact, distances, far) + side * (offsets > 0), device)
