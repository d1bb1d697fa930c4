"""A long grouped convolution over all of a pack's utterances at once, with zeros laid between them.

Each function takes (frames, width), a (width, channels per group, taps) weight and a scale for each tap.
"""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from hubert_lightning.kernels.frames import Frames, one_of_few_sizes
from hubert_lightning.kernels.precision import at_least_fp32, compute_dtype, no_autocast

LENGTH_STEP = 64  # lengths are rounded up to this, so that the libraries plan for few shapes
SPECTRAL_TAPS = 16  # from here on, spectra take less arithmetic


def directly(x: Tensor, frames: Frames, weight: Tensor, tap_scale: Tensor) -> Tensor:
    """With 128 taps a GPU takes longer over this than over six layers, and far longer over its gradient."""
    places, length = _close_together(frames, weight.shape[2])
    spaced = _spaced(x.to(compute_dtype(weight)), places, one_of_few_sizes(length), weight.shape[2])
    kernel = (weight * tap_scale)[:, :, None].to(spaced.dtype, memory_format=torch.channels_last)
    y = functional.conv2d(spaced[None, None].permute(0, 3, 1, 2), kernel, groups=x.shape[1] // weight.shape[1])
    return y[0, :, 0].T.index_select(0, places)


def by_spectra(x: Tensor, frames: Frames, weight: Tensor, tap_scale: Tensor) -> Tensor:
    """Spectra spread an utterance's rounding errors to its neighbours, which only training can ignore."""
    places, length = _close_together(frames, weight.shape[2])
    spaced = _spaced(x.to(compute_dtype(weight)), places, length, weight.shape[2])
    return _overlap_save(spaced, weight, tap_scale).index_select(0, places)


def by_separate_spectra(x: Tensor, frames: Frames, weight: Tensor, tap_scale: Tensor) -> Tensor:
    """In float32, and with no transform that spans two utterances: not even a NaN reaches a neighbour."""
    taps, dtype = weight.shape[2], compute_dtype(weight)
    places, blocks = frames.in_blocks(taps, spare_blocks=1)
    with no_autocast(x.device):
        spaced = _spaced(at_least_fp32(x), places, blocks * taps, taps)
        return _overlap_save(spaced, weight, at_least_fp32(tap_scale)).index_select(0, places).to(dtype)


def _close_together(frames: Frames, taps: int) -> tuple[Tensor, int]:
    """Each frame's place in the output, and the input's length, with half a kernel between the utterances."""
    gap = taps // 2
    length = math.ceil((len(frames.index) + gap * (len(frames.lengths) - 1)) / LENGTH_STEP) * LENGTH_STEP
    return frames.index.add(frames.owner, alpha=gap), length + taps + -length % taps


def _spaced(x: Tensor, places: Tensor, length: int, taps: int) -> Tensor:
    return x.new_zeros(length, x.shape[1]).index_copy_(0, places + taps // 2, x)


def _overlap_save(x: Tensor, weight: Tensor, tap_scale: Tensor) -> Tensor:
    """In matrix products: under half of the direct sum's operations for base. The taps divide the length."""
    width, size, taps = weight.shape
    groups, blocks = width // size, len(x) // taps - 1
    forward, inverse = _fourier_bases(taps, x.device, tap_scale.dtype)
    kernels = weight.view(groups, size, size, taps).transpose(1, 2).to(x.dtype, memory_format=torch.contiguous_format)
    kernels = (forward[:, :taps] * tap_scale.view(taps)).to(x.dtype) @ kernels.reshape(-1, taps).T
    halves = x.view(-1, taps, width).transpose(0, 1)
    spectra = forward.to(x.dtype) @ torch.cat([halves[:, :-1], halves[:, 1:]]).flatten(1)
    # (frequency, the kernel's part, group, the signal's part and block, channel)
    spectra = spectra.view(taps, 1, 2 * blocks, groups, size).transpose(2, 3)
    products = spectra @ kernels.view(taps, 2, groups, size, size)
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
