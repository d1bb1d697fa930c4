"""The convolutional position term."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning import kernels
from hubert_lightning.kernels.frames import Frames


class PositionTerm(nn.Module):
    def __init__(self, width: int, kernel: int, groups: int) -> None:
        super().__init__()
        direction = torch.empty(width, width // groups, kernel).normal_(std=math.sqrt(4 / (kernel * width)))
        self.direction = nn.Parameter(direction)
        self.gain = nn.Parameter(direction.norm(dim=(0, 1), keepdim=True))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        """(frames, width) to the same."""
        tap_scale = self.gain.flatten() * self.direction.square().sum((0, 1)).rsqrt()  # weight normalisation
        y = kernels.convolve_utterances(x, frames, self.direction, tap_scale, self.training)
        return functional.gelu(y + self.bias.to(y.dtype))
