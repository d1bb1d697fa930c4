"""Dropout whose masks are cheap on a CPU, where drawing a random number per element would be a third of a step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

INT16_MIN, INT16_VALUES = -(1 << 15), 1 << 16


class Mask(NamedTuple):
    """Element (r, c) draws (odd[r] * column[c] + shift[r]) mod 2^16, from three uniform vectors.

    So the elements of any row are independent and uniform, as are those of any column, and no mask is ever stored.
    """

    odd: Tensor
    column: Tensor
    shift: Tensor
    last_dropped: int

    @classmethod
    def draw(cls, shape: Sequence[int], probability: float, generator: torch.Generator | None = None) -> "Mask":
        odd, shift = torch.randint(INT16_MIN, -INT16_MIN, (2, *shape[:-1], 1), dtype=torch.int16, generator=generator)
        column = torch.randint(INT16_MIN, -INT16_MIN, (shape[-1],), dtype=torch.int16, generator=generator)
        dropped = min(max(round(probability * INT16_VALUES), 1), INT16_VALUES - 1)
        return cls(odd | 1, column, shift, INT16_MIN + dropped - 1)

    def apply(self, *tensors: Tensor) -> list[Tensor]:
        """Zero the dropped elements of each, without rescaling the rest."""
        draws, dtype = (self.odd * self.column).add_(self.shift), tensors[0].dtype
        common = draws.dtype if dtype.itemsize == draws.itemsize else dtype  # choosing among bits spares a conversion
        select = torch.ops.aten.threshold_backward  # the first where the second is over the third, and otherwise 0
        return [select(x.view(common), draws.to(common), self.last_dropped).view(dtype) for x in tensors]


def dropout(x: Tensor, probability: float, onto: Tensor | None, generator: torch.Generator | None = None) -> Tensor:
    """The result is added to `onto` in the pass that rescales it."""
    return _Dropout.apply(x, probability, onto, generator)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, probability: float, onto: Tensor | None, generator: Any) -> Tensor:
        ctx.mask, ctx.scale = Mask.draw(x.shape, probability, generator), 1 / (1 - probability)
        (kept,) = ctx.mask.apply(x)
        return kept * ctx.scale if onto is None else torch.add(onto, kept, alpha=ctx.scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.mask.apply(grad)[0].mul_(ctx.scale), None, grad if ctx.needs_input_grad[2] else None, None
