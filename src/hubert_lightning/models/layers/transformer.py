"""One transformer layer on packed frames."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.kernels import Linear, attend, dropout, linear, residual_norm, rows_at
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.models.config import EncoderConfig


class Layer(nn.Module):
    """What follows the mixing of frames: a residual sum, and a feed-forward block."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config

    def _add_feed_forward(self) -> None:
        """Called last, because an optimiser's stored state goes by the order of the parameters."""
        self.ffn_in = Linear(self.config.width, self.config.ffn_width)
        self.ffn_out = Linear(self.config.ffn_width, self.config.width)
        self.ffn_norm = nn.LayerNorm(self.config.width)
        for layer in (module for module in self.children() if isinstance(module, Linear)):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)

    def _finish(self, x: Tensor, mixed: Tensor, norm: nn.LayerNorm) -> Tensor:
        x = dropout(mixed, self.config.dropout, self.training, onto=x)
        if self.config.norm_first:
            return self._feed_forward(self.ffn_norm(x), onto=x)
        x = residual_norm(x, norm)
        return residual_norm(self._feed_forward(x, onto=x), self.ffn_norm)

    def _feed_forward(self, x: Tensor, onto: Tensor) -> Tensor:
        hidden = dropout(functional.gelu(self.ffn_in(x)), self.config.ffn_dropout, self.training)
        return dropout(self.ffn_out(hidden), self.config.dropout, self.training, onto)


class TransformerLayer(Layer):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.qkv = Linear(config.width, 3 * config.width)
        self.attention_out = Linear(config.width, config.width)
        self.attention_norm = nn.LayerNorm(config.width)
        self._add_feed_forward()

    def forward(self, x: Tensor, frames: Frames, wanted: Frames | None = None) -> Tensor:
        """(frames, width) to the same, or to the `wanted` frames alone. Spare rows may follow the frames."""
        config = self.config
        source = self.attention_norm(x) if config.norm_first else x
        q, k, v = linear(source, self.qkv.weight, self._bias()).unflatten(1, (3, config.heads, -1)).unbind(1)
        if wanted is not None:
            x, q = rows_at(x, wanted), rows_at(q, wanted)
        attended = attend(q, k, v, wanted or frames, frames, config.attention_dropout if self.training else 0.0)
        return self._finish(x, self.attention_out(attended.flatten(1)), self.attention_norm)

    def _bias(self) -> Tensor:
        """Softmax cancels the keys' bias. In released models it has drifted so far that bf16 loses the keys in it."""
        q, k, v = self.qkv.bias.chunk(3)
        return torch.cat([q, torch.zeros_like(k), v])
