"""Dropout whose masks are cheap on a CPU, where drawing a random number per element would be a third of a step."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

INT16_MIN, INT16_VALUES = -(1 << 15), 1 << 16


def dropout(x: Tensor, probability: float, training: bool) -> Tensor:
    if not training or probability == 0:
        return x
    if x.device.type != "cpu":
        return functional.dropout(x, probability)
    return drop(x, probability).mul_(1 / (1 - probability))


def drop(x: Tensor, probability: float) -> Tensor:
    """Zero elements at random, without rescaling the rest.

    Element (r, c) draws (odd[r] * column[c] + shift[r]) mod 2^16, from three uniform vectors. So the elements of any
    row are independent and uniform, as are those of any column, and the backward pass can make the mask again.
    """
    odd, shift = torch.randint(INT16_MIN, -INT16_MIN, (2, *x.shape[:-1], 1), dtype=torch.int16)
    column = torch.randint(INT16_MIN, -INT16_MIN, x.shape[-1:], dtype=torch.int16)
    return _Drop.apply(x, odd | 1, column, shift, INT16_MIN + round(probability * INT16_VALUES))


def _apply_mask(x: Tensor, odd: Tensor, column: Tensor, shift: Tensor, threshold: int) -> Tensor:
    keep = (odd * column).add_(shift).ge_(threshold)
    if x.element_size() == keep.element_size():  # an integer product with 0 or 1 spares a conversion
        return keep.mul_(x.view(keep.dtype)).view(x.dtype)
    return x * keep


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, odd: Tensor, column: Tensor, shift: Tensor, threshold: int) -> Tensor:
        ctx.save_for_backward(odd, column, shift)
        ctx.threshold = threshold
        return _apply_mask(x, odd, column, shift, threshold).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        odd, column, shift = ctx.saved_tensors
        return _apply_mask(grad, odd, column, shift, ctx.threshold), None, None, None, None
