"""Adding up a task's sums on the device."""

import torch
from torch import Tensor, distributed

from hubert_lightning.errors import UserError

Sums = dict[str, Tensor]
Layout = tuple[tuple[str, torch.Size], ...]


class Totals:
    """Sums with the same names share one float64 vector, so adding them or reducing them over ranks is one launch."""

    def __init__(self) -> None:
        self._vectors: dict[Layout, Tensor] = {}

    def add(self, sums: Sums, unless: Tensor | None = None) -> None:
        """`unless` is a flag on the device."""
        if numbers := [name for name, value in sums.items() if not isinstance(value, Tensor)]:
            raise UserError(f"The sum `{numbers[0]}` must be a tensor, as `loss.new_full((), number)` gives.")
        layout = tuple((name, value.shape) for name, value in sums.items())
        vector = torch.cat([value.detach().flatten().double() for value in sums.values()])
        if unless is not None:
            vector.masked_fill_(unless, 0)
        self._vectors[layout] = vector.add_(self._vectors[layout]) if layout in self._vectors else vector

    def add_totals(self, other: "Totals") -> None:
        for layout, vector in other._vectors.items():
            self._vectors[layout] = vector + self._vectors[layout] if layout in self._vectors else vector

    def over_ranks(self, world_size: int) -> "Totals":
        """Lightning's `reduce` would add a barrier, which under NCCL makes the host wait."""
        for vector in self._vectors.values() if world_size > 1 else ():
            distributed.all_reduce(vector)
        return self

    def take(self, to_host: bool = False) -> Sums:
        """The totals so far, after which they start again."""
        vectors, self._vectors = self._vectors, {}
        totals: Sums = {}
        for layout, vector in vectors.items():
            parts = (vector.cpu() if to_host else vector).split([shape.numel() for _, shape in layout])
            for (name, shape), part in zip(layout, parts, strict=True):
                totals[name] = totals[name] + part.view(shape) if name in totals else part.view(shape)
        return totals
