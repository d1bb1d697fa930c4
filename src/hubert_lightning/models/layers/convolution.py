"""A layer that combines each frame with its two neighbours, in place of attention."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.kernels import Linear, rows_at
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.layers.block import Block

TAPS = 3


class ConvolutionLayer(Block):
    has_attention = False

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        self.convolution = Linear(TAPS * config.width, config.width)
        self.convolution_norm = nn.LayerNorm(config.width)
        self._add_feed_forward()

    def _mix(self, x: Tensor, frames: Frames, wanted: Frames | None) -> Tensor:
        source = functional.gelu(self.convolution_norm(x) if self.config.norm_first else x)
        owner = functional.pad(frames.owner, (1, len(x) - len(frames.owner) + 1), value=-1)
        joined = (owner[1:] == owner[:-1])[:, None]  # (rows + 1, 1): whether a row follows on from the one before
        near = torch.cat([source.roll(1, 0) * joined[:-1], source, source.roll(-1, 0) * joined[1:]], 1)
        if wanted is not None:
            x, near = rows_at(x, wanted), rows_at(near, wanted)
        return self._residual(x, self.convolution(near), self.convolution_norm)
