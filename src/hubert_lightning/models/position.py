"""The convolutional position term."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.models.pack import Frames
from hubert_lightning.models.precision import compute_dtype

LENGTH_STEP = 64  # lengths are rounded up to this, so that the convolution library plans for few shapes


class PositionTerm(nn.Module):
    def __init__(self, width: int, kernel: int, groups: int) -> None:
        super().__init__()
        direction = torch.empty(width, width // groups, kernel).normal_(std=math.sqrt(4 / (kernel * width)))
        self.direction = nn.Parameter(direction)
        self.gain = nn.Parameter(direction.norm(dim=(0, 1), keepdim=True))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        """(frames, width) to the same. Half a kernel of zeros keeps the utterances apart."""
        dtype, kernel = compute_dtype(self.direction), self.direction.shape[-1]
        gap = kernel // 2
        length = math.ceil((len(x) + gap * (len(frames.lengths) - 1)) / LENGTH_STEP) * LENGTH_STEP
        places = frames.index + gap * frames.owner
        spaced = x.new_zeros(length + kernel - 1, x.shape[1], dtype=dtype).index_copy_(0, places + gap, x.to(dtype))
        weight = self.direction * (self.gain * self.direction.square().sum((0, 1)).rsqrt())
        return functional.gelu(
            _GroupedConv.apply(spaced, weight.to(dtype)).index_select(0, places) + self.bias.to(dtype)
        )


def _convolve(x: Tensor, weight: Tensor, padding: int = 0) -> Tensor:
    """(batch, length, channels) by (out, in per group, taps), channels last throughout."""
    weight = weight[:, :, None].contiguous(memory_format=torch.channels_last)
    image = x[:, None].permute(0, 3, 1, 2)
    return functional.conv2d(image, weight, padding=(0, padding), groups=x.shape[2] // weight.shape[1])[:, :, 0].mT


class _GroupedConv(torch.autograd.Function):
    """Both gradients are written as forward convolutions, which run several times faster than oneDNN's own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x[None], weight)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        width, size, taps = weight.shape  # size: channels per group
        groups, chunks = width // size, len(grad) // LENGTH_STEP
        grad = grad.contiguous()
        transposed = weight.view(groups, size, size, taps).transpose(1, 2).flip(3).reshape(width, size, taps)
        x_grad = _convolve(functional.pad(grad, (0, 0, taps - 1, taps - 1))[None], transposed)[0]

        # Input channels become the batch, chunks of time the channels, and each chunk of `grad` a kernel.
        windows = x.unfold(0, LENGTH_STEP + taps - 1, LENGTH_STEP).view(chunks, groups, size, -1)
        windows = windows.permute(2, 3, 1, 0).reshape(size, -1, groups * chunks)
        kernels = grad.view(chunks, LENGTH_STEP, width).permute(2, 0, 1)
        return x_grad, _convolve(windows, kernels).permute(2, 0, 1).contiguous()
