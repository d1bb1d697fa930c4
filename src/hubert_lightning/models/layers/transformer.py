"""One transformer layer on packed frames."""

import torch
from torch import Tensor, nn

from hubert_lightning.kernels import Linear, attend, linear, rows_at
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.layers.block import Block


class TransformerLayer(Block):
    """HuBERT's layer: attention within each utterance, then the feed-forward block."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.qkv = Linear(config.width, 3 * config.width)
        self.attention_out = Linear(config.width, config.width)
        self.attention_norm = nn.LayerNorm(config.width)
        self._add_feed_forward()

    def _mix(self, x: Tensor, frames: Frames, wanted: Frames | None) -> Tensor:
        q, k, v = self._project(self.attention_norm(x) if self.config.norm_first else x)
        if wanted is not None:
            x, q = rows_at(x, wanted), rows_at(q, wanted)
        attended = attend(q, k, v, wanted or frames, frames, self.config.attention_dropout if self.training else 0.0)
        return self._residual(x, self.attention_out(attended.flatten(1)), self.attention_norm)

    def _project(self, source: Tensor) -> tuple[Tensor, ...]:
        """The queries, keys and values, each (frames, heads, head width)."""
        # Softmax cancels the keys' bias. In released models it has drifted so far that bf16 loses the keys in it.
        query_bias, key_bias, value_bias = self.qkv.bias.chunk(3)
        bias = torch.cat([query_bias, torch.zeros_like(key_bias), value_bias])
        return linear(source, self.qkv.weight, bias).unflatten(1, (3, self.config.heads, -1)).unbind(1)
