"""PReLU from vectorised operations. On a CPU, torch's own goes element by element and takes a fifth of a step."""

from typing import Any

import torch
from torch import Tensor


def prelu(x: Tensor, slopes: Tensor) -> Tensor:
    pixels = x.permute(0, 2, 3, 1)
    rows = _Rectify.apply(pixels.flatten(1), (slopes - 1).repeat(x.shape[2] * x.shape[3]))
    return rows.view(pixels.shape).permute(0, 3, 1, 2)


class _Rectify(torch.autograd.Function):
    """x + bend * min(x, 0), with a bend for each column."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bend: Tensor) -> Tensor:
        negative, bend = x.clamp_max(0), bend.to(x.dtype)
        ctx.save_for_backward(negative, bend)
        return torch.addcmul(x, negative, bend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        (negative, bend), grad = ctx.saved_tensors, grad.contiguous()
        scratch = grad * negative
        bend_grad = scratch.sum(0)
        torch.ops.aten.hardshrink_backward(grad, negative, 0, grad_input=scratch)  # the gradient where x < 0
        return torch.addcmul(grad, scratch, bend, out=scratch), bend_grad
