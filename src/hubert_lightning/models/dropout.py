"""Dropout whose masks are cheap on a CPU, where drawing a random number per element would be a third of a step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

INT16_MIN, INT16_VALUES = -(1 << 15), 1 << 16


class Mask(NamedTuple):
    """Element (r, c) draws (odd[r] * column[c] + shift[r]) mod 2^16, from three uniform vectors.

    So the elements of any row are independent and uniform, as are those of any column, and no mask is ever stored.
    """

    odd: Tensor
    column: Tensor
    shift: Tensor
    threshold: int

    @classmethod
    def draw(cls, shape: Sequence[int], probability: float) -> "Mask":
        odd, shift = torch.randint(INT16_MIN, -INT16_MIN, (2, *shape[:-1], 1), dtype=torch.int16)
        column = torch.randint(INT16_MIN, -INT16_MIN, (shape[-1],), dtype=torch.int16)
        return cls(odd | 1, column, shift, INT16_MIN + min(INT16_VALUES - 1, round(probability * INT16_VALUES)))

    def apply(self, x: Tensor) -> Tensor:
        """Zero the dropped elements, without rescaling the rest."""
        keep = (self.odd * self.column).add_(self.shift).ge_(self.threshold)
        if x.element_size() == keep.element_size():  # an integer product with 0 or 1 spares a conversion
            return keep.mul_(x.view(keep.dtype)).view(x.dtype)
        return x * keep


def dropout(x: Tensor, probability: float, training: bool) -> Tensor:
    if not training or probability == 0:
        return x
    if x.device.type != "cpu":
        return functional.dropout(x, probability)
    return _Dropout.apply(x, probability)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, probability: float) -> Tensor:
        ctx.mask, ctx.scale = Mask.draw(x.shape, probability), 1 / (1 - probability)
        return ctx.mask.apply(x) * ctx.scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.mask.apply(grad).mul_(ctx.scale), None
