"""Giving every parameter a gradient."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from hubert_lightning.kernels import torch_internals


def with_zero_gradients(x: Tensor, unused: Iterable[nn.Parameter]) -> Tensor:
    """`x`, tied to parameters that took no part in it, so that DDP need not search for unused parameters."""
    learning = [parameter for parameter in unused if parameter.requires_grad]
    return _Tied.apply(x, *learning) if learning else x


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        zeros = [torch.empty_like(parameter) for parameter in ctx.parameters]
        torch_internals.zero_all(zeros)
        return grad, *zeros
