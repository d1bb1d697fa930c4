"""The convolutional position terms."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning import kernels
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.models.layers.base import UtteranceConvolution


class PositionTerm(nn.Module):
    """HuBERT's: one long, weight-normalised convolution."""

    def __init__(self, width: int, kernel: int, groups: int) -> None:
        super().__init__()
        direction = torch.empty(width, width // groups, kernel).normal_(std=math.sqrt(4 / (kernel * width)))
        self.direction = nn.Parameter(direction)
        self.gain = nn.Parameter(
            torch.empty(1, 1, kernel) if direction.is_meta else direction.norm(dim=(0, 1), keepdim=True)
        )
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        """(frames, width) to the same."""
        tap_scale = self.gain.flatten() * self.direction.square().sum((0, 1)).rsqrt()  # weight normalisation
        y = kernels.convolve_utterances(x, frames, self.direction, tap_scale, self.training)
        return functional.gelu(y + self.bias.to(y.dtype))


class StackedPositionTerm(nn.Module):
    """data2vec's and DinoSR's: several short convolutions, each followed by a LayerNorm with no weights and GELU."""

    def __init__(self, width: int, kernel: int, groups: int, layers: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(UtteranceConvolution(width, kernel, groups) for _ in range(layers))

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        for convolution in self.convolutions:
            y = convolution(x, frames)
            x = functional.gelu(functional.layer_norm(y, y.shape[1:])).to(y.dtype)
        return x
