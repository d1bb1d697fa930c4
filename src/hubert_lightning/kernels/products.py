"""A convolution of three taps and a stride of two, as two matrix products."""

from typing import Any

import torch
from torch import Tensor

from hubert_lightning.kernels.precision import compute_dtype


def convolve_three_taps(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = compute_dtype(weight)
    y = _ThreeTaps.apply(x.to(dtype), *weight.to(dtype).mT.flatten(1).split(2 * x.shape[1], 1))
    return y if bias is None else y + bias.to(dtype)


class _ThreeTaps(torch.autograd.Function):
    """Seen as pairs of rows, two taps are a linear layer, and the third reads the first half of the next pair.

    Autograd would copy both tensors to add the two products.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, first_two: Tensor, third: Tensor) -> Tensor:
        ctx.save_for_backward(x, first_two, third)
        return (_pairs(x) @ first_two.T).addmm_(x[2::2], third.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, first_two, third = ctx.saved_tensors
        x_grad = torch.empty_like(x)
        x_grad[2 * len(grad) :] = 0
        torch.mm(grad, first_two, out=_pairs(x_grad))
        x_grad[2::2] += grad @ third
        return x_grad, grad.T @ _pairs(x), grad.T @ x[2::2]


def _pairs(x: Tensor) -> Tensor:
    return x[: (len(x) - 1) // 2 * 2].view(-1, 2 * x.shape[1])
