"""Linear layers that run as convolutions on an AVX-512 CPU.

oneDNN's convolutions reach nine tenths of such a CPU's peak. Its bf16 matrix products reach three quarters, and
MKL's float32 ones under half on AMD.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hubert_lightning.kernels import torch_internals
from hubert_lightning.kernels.precision import compute_dtype, has_fast_bf16

HAS_AVX512 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
HAS_BF16 = HAS_AVX512 and has_fast_bf16(torch.device("cpu")) and torch_internals.onednn_has_bf16()
FAST_TYPES = {torch.float32: HAS_AVX512, torch.bfloat16: HAS_BF16}
WIDE = 768
LENGTH_STEP = 32  # oneDNN generates code for each new shape, which can take as long as a small model's step


def rounded_length(length: int) -> int:
    return -(-length // LENGTH_STEP) * LENGTH_STEP


def with_spare_rows(x: Tensor) -> Tensor:
    return torch.cat([x, x.new_zeros(rounded_length(len(x)) - len(x), *x.shape[1:])])


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if convolves_faster(x, weight):
        return convolve(x, weight[:, None], bias, stride=1)
    return functional.linear(x, weight, bias)


def uses_onednn(dtype: torch.dtype) -> bool:
    return FAST_TYPES.get(dtype, False) and bool(torch.backends.mkldnn.enabled)


def convolves_faster(x: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    return x.ndim == 2 and len(x) > 0 and uses_onednn(compute_dtype(weight))


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """(rows, in) by (out, taps, in)."""
    dtype = compute_dtype(weight)
    weight = weight.to(dtype, memory_format=torch.contiguous_format)
    return _Convolution.apply(x.to(dtype).contiguous(), weight, None if bias is None else bias.to(dtype), stride)


def _image(rows: Tensor) -> Tensor:
    """(count, length, channels) as channels-last images of height 1."""
    return rows.unsqueeze(1).permute(0, 3, 1, 2)


def _transposed_convolution(x: Tensor, weight: Tensor, stride: int, unread_rows: int = 0) -> Tensor:
    y = functional.conv_transpose2d(_image(x[None]), _image(weight), None, (1, stride), 0, (0, unread_rows))
    return y[0, :, 0].T


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride = stride
        y = torch.mkldnn_convolution(_image(x[None]), _image(weight), bias, (0, 0), (1, stride), (1, 1), 1)
        return y[0, :, 0].T.detach()  # autograd would forbid changing a view in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad, needed = ctx.saved_tensors, grad.contiguous(), ctx.needs_input_grad
        unread_rows = (len(x) - weight.shape[1]) % ctx.stride
        return (
            _transposed_convolution(grad, weight, ctx.stride, unread_rows) if needed[0] else None,
            _weight_gradient(x, grad, weight.shape[1], ctx.stride) if needed[1] else None,
            grad.sum(0) if needed[2] else None,
            None,
        )


def _weight_gradient(x: Tensor, grad: Tensor, taps: int, stride: int) -> Tensor:
    """(out, taps, in). Windows overlap, so the taps are taken a stride at a time, which needs no copy of `x`."""
    windows = (x[first:].unfold(0, min(stride, taps - first), stride) for first in range(0, taps, stride))
    parts = [_sum_of_outer_products(grad, each[: len(grad)].mT.flatten(1)) for each in windows]
    return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).unflatten(1, (taps, -1))


def _sum_of_outer_products(a: Tensor, b: Tensor) -> Tensor:
    """a.T @ b. As a convolution it needs the narrower one transposed, which in bf16 pays only if that is wide."""
    if a.dtype == torch.bfloat16 and min(a.shape[1], b.shape[1]) < WIDE:
        return a.T @ b
    if a.shape[1] > b.shape[1]:
        return _transposed(_sum_of_outer_products(b, a))
    return _transposed_convolution(_transposed(a), b[:, None], 1)


def _transposed(x: Tensor) -> Tensor:
    """Two copies by narrow strips are faster than one of the whole."""
    strips = x.unflatten(1, (-1, math.gcd(x.shape[1], 32))).transpose(0, 1).contiguous()
    return strips.mT.contiguous().view(-1, len(x))
