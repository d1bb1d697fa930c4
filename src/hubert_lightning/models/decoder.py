"""AV-HuBERT's transformer decoder, on pieces and frames that are both packed."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.errors import UserError
from hubert_lightning.kernels import Linear, attend, attend_causally, dropout, linear
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.kernels.precision import at_least_fp32, no_autocast

FIRST_POSITION = 2  # as in fairseq, where 0 and 1 are kept for padding


@dataclass(frozen=True)
class DecoderConfig:
    """The defaults are AV-HuBERT base's."""

    layers: int = 6
    width: int = 768
    heads: int = 4
    ffn_width: int = 3072
    dropout: float = 0.1
    """On the embeddings, and on what each block adds to the residual sum."""
    attention_dropout: float = 0.0
    ffn_dropout: float = 0.1

    def __post_init__(self) -> None:
        if min(self.layers, self.heads, self.ffn_width) < 1 or self.width < 4:
            raise UserError("model.decoder: layers, heads and ffn_width must be at least 1, and width at least 4.")
        if self.width % self.heads or self.width % 2:
            raise UserError(f"model.decoder.width ({self.width}) must be even, and a multiple of heads ({self.heads}).")
        if not all(0 <= rate < 1 for rate in (self.dropout, self.attention_dropout, self.ffn_dropout)):
            raise UserError("Each dropout under model.decoder must be at least 0 and below 1.")


class DecoderLayer(nn.Module):
    """Attention to the earlier pieces, attention to the frames, and a feed-forward block. The norms come first."""

    def __init__(self, config: DecoderConfig, encoder_width: int) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.self_norm, self.cross_norm, self.ffn_norm = (nn.LayerNorm(width) for _ in range(3))
        self.self_qkv, self.self_out = Linear(width, 3 * width), Linear(width, width)
        self.cross_q, self.cross_kv = Linear(width, width), Linear(encoder_width, 2 * width)
        self.cross_out = Linear(width, width)
        self.ffn_in, self.ffn_out = Linear(width, config.ffn_width), Linear(config.ffn_width, width)
        for layer in self.children():
            if isinstance(layer, Linear):
                nn.init.xavier_uniform_(layer.weight)
                nn.init.zeros_(layer.bias)

    def keys_and_values(self, encoded: Tensor) -> Tensor:
        """(frames, encoder width) to (frames, 2, heads, head width)."""
        return self.cross_kv(encoded).unflatten(1, (2, self.config.heads, -1))

    def forward(
        self, x: Tensor, rows: Frames, look_back: Callable[[Tensor], Tensor], memory: Tensor, frames: Frames
    ) -> Tensor:
        """(rows, width) to the same. `memory` is the frames' `keys_and_values`.

        `look_back` is the attention to earlier pieces, from (rows, 3, heads, head width) to (rows, heads, head width).
        """
        heads, rate = self.config.heads, self.config.attention_dropout if self.training else 0.0
        qkv = self.self_qkv(self.self_norm(x)).unflatten(1, (3, heads, -1))
        x = self._add(x, self.self_out(look_back(qkv).flatten(1)))
        q = self.cross_q(self.cross_norm(x)).unflatten(1, (heads, -1))
        x = self._add(x, self.cross_out(attend(q, memory[:, 0], memory[:, 1], rows, frames, rate).flatten(1)))
        hidden = dropout(functional.relu(self.ffn_in(self.ffn_norm(x))), self.config.ffn_dropout, self.training)
        return self._add(x, self.ffn_out(hidden))

    def _add(self, x: Tensor, branch: Tensor) -> Tensor:
        return dropout(branch.to(x.dtype), self.config.dropout, self.training, onto=x)


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig, encoder_width: int, num_pieces: int) -> None:
        super().__init__()
        self.config = config
        self.embeddings = nn.Parameter(torch.empty(num_pieces, config.width).normal_(std=config.width**-0.5))
        """They are the output's weights too."""
        self.layers: Any = nn.ModuleList(DecoderLayer(config, encoder_width) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, previous: Tensor, rows: Frames, encoded: Tensor, frames: Frames) -> Tensor:
        """The (rows, pieces) logits of what follows each of the `previous` pieces, given the `encoded` frames."""
        rate = self.config.attention_dropout if self.training else 0.0

        def look_back(qkv: Tensor) -> Tensor:
            return attend_causally(qkv[:, 0], qkv[:, 1], qkv[:, 2], rows, rate)

        x = dropout(self.embed(previous, rows.places()), self.config.dropout, self.training)
        for layer in self.layers:
            x = layer(x, rows, look_back, layer.keys_and_values(encoded), frames)
        return self.logits(x)

    def embed(self, pieces: Tensor, places: Tensor) -> Tensor:
        x, half = at_least_fp32(functional.embedding(pieces, self.embeddings)), self.config.width // 2
        rates = torch.exp(torch.arange(half, dtype=x.dtype, device=x.device) * (-math.log(10_000) / (half - 1)))
        angles = (places + FIRST_POSITION)[:, None] * rates
        return x + torch.cat([angles.sin(), angles.cos()], 1)

    def logits(self, x: Tensor) -> Tensor:
        with no_autocast(x.device):  # in bf16, close logits would tie
            return linear(self.norm(x), self.embeddings)

    def products(self, pieces: int, frames: int) -> float:
        """The multiplications by weights in a forward pass, for the logs."""
        weights = {name: each.numel() for name, each in self.named_parameters() if each.ndim > 1}
        return sum(size * (frames if "cross_kv" in name else pieces) for name, size in weights.items())
