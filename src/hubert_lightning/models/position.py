"""The convolutional position term."""

import math
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.models.pack import Frames
from hubert_lightning.models.precision import compute_dtype

LENGTH_STEP = 64  # lengths are rounded up to this, so that the libraries plan for few shapes
SPECTRAL_TAPS = 16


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
        length += kernel + -length % kernel
        places = frames.index + gap * frames.owner
        spaced = x.new_zeros(length, x.shape[1], dtype=dtype).index_copy_(0, places + gap, x.to(dtype))
        scale = self.gain * self.direction.square().sum((0, 1)).rsqrt()
        # Spectra spread an utterance's rounding errors to its neighbours, which only training can ignore.
        convolve = _convolve_spectra if self.training and kernel >= SPECTRAL_TAPS else _convolve
        return functional.gelu(convolve(spaced, self.direction, scale).index_select(0, places) + self.bias.to(dtype))


def _convolve(x: Tensor, direction: Tensor, scale: Tensor) -> Tensor:
    """(length, width) by (width, channels per group, taps), with a scale for each tap."""
    weight = (direction * scale)[:, :, None].to(x.dtype, memory_format=torch.channels_last)
    return functional.conv2d(x[None, None].permute(0, 3, 1, 2), weight, groups=x.shape[1] // weight.shape[1])[0, :, 0].T


def _convolve_spectra(x: Tensor, direction: Tensor, scale: Tensor) -> Tensor:
    """The same by overlap-save, in matrix products: under half of base's operations. Taps divide the length."""
    width, size, taps = direction.shape
    groups, blocks = width // size, len(x) // taps - 1
    forward, inverse = _fourier_bases(taps, x.device, scale.dtype)
    kernels = (
        direction.view(groups, size, size, taps).transpose(1, 2).to(x.dtype, memory_format=torch.contiguous_format)
    )
    kernels = (forward[:, :taps] * scale[0]).to(x.dtype) @ kernels.reshape(-1, taps).T
    halves = x.view(-1, taps, width).transpose(0, 1)
    spectra = forward.to(x.dtype) @ torch.cat([halves[:, :-1], halves[:, 1:]]).flatten(1)
    # (frequency, the kernel's part, group, the signal's part and block, channel)
    products = spectra.view(taps, 1, 2 * blocks, groups, size).transpose(2, 3) @ kernels.view(
        taps, 2, groups, size, size
    )
    y = inverse.to(x.dtype) @ products.transpose(2, 3).reshape(4 * taps, -1)
    return y.view(taps, blocks, width).transpose(0, 1).flatten(0, 1)


@cache
@torch.inference_mode(False)  # a cached tensor may be needed by training later
def _fourier_bases(taps: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """From 2 x taps times to each frequency's cosine and sine parts, and from their four products to taps times.

    The frequencies lie halfway between the usual ones, so that none is purely real.
    """
    times = torch.arange(2 * taps, dtype=torch.float64, device=device)
    angles = torch.outer(times[:taps] + 0.5, times) * math.pi / taps
    cos, sin = angles.cos(), angles.sin()
    inverse = torch.stack([cos, sin, -sin, cos], 1).flatten(0, 1)[:, :taps].T / taps
    return torch.stack([cos, sin], 1).flatten(0, 1).to(dtype), inverse.contiguous().to(dtype)
