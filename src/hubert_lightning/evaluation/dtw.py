"""Dynamic time warping of many pairs of sequences at once."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.kernels import switch
from hubert_lightning.system.transfer import send

CPU_BATCH_CELLS = 1 << 20  # small enough to stay in cache
GPU_BATCH_CELLS = 1 << 26
SIZE_RATIO = 1.3  # of the longest to the shortest sequence in a batch


def warp(distances: Tensor, heights: Tensor, widths: Tensor) -> Tensor:
    """(pairs,) the mean distance along each pair's cheapest path, given (height, width, pairs) distances of frames.

    A pair's own grid is the first `heights` by `widths`. Of equal steps, the diagonal is taken, then one along a row.
    """
    height, width, pairs = distances.shape
    cost = distances.new_full((height + 1, width + 1, pairs), torch.inf)  # with a border above and to the left
    cost[0, 0], cost[1:, 1:] = 0, distances
    cost = cost.flatten(0, 1)
    steps = torch.ones_like(cost)
    steps[0] = 0
    # The cells of an antidiagonal do not depend on each other, and lie `width` apart in the flattened grid.
    for diagonal in range(2, height + width + 1):
        first = max(1, diagonal - width) * width + diagonal
        last = min(height, diagonal - 1) * width + diagonal
        here, left, above, corner = (
            slice(first - back, last - back + 1, width) for back in (0, 1, width + 1, width + 2)
        )
        side = torch.minimum(cost[left], cost[above])
        side_steps = torch.where(cost[left] <= cost[above], steps[left], steps[above])
        steps[here].add_(torch.where(cost[corner] <= side, steps[corner], side_steps))
        cost[here].add_(torch.minimum(cost[corner], side))
    ends = (heights * (width + 1) + widths)[None]
    return (cost.gather(0, ends) / steps.gather(0, ends))[0]


@dataclass(frozen=True)
class Grids:
    """Where each pair's grid of distances lies in one flat tensor, with the pairs in batches of similar size."""

    table: Tensor
    """(5, pairs): a pair's number, its first cell, the step from row to row, its height and its width."""
    batches: list[tuple[slice, int, int]]
    """Some columns of the table, with their greatest height and width."""

    @classmethod
    def of(
        cls, origins: np.ndarray, strides: np.ndarray, heights: np.ndarray, widths: np.ndarray, device: torch.device
    ) -> Self:
        height_class, width_class = (np.log([heights, widths]) / np.log(SIZE_RATIO)).astype(np.int16)
        classes = height_class * 256 + width_class
        order = np.argsort(classes, kind="stable")
        most_cells = GPU_BATCH_CELLS if switch.is_gpu(device) else CPU_BATCH_CELLS
        batches, start = [], 0
        for members in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
            height, width = int(heights[members].max()), int(widths[members].max())
            size, end = max(1, most_cells // (height * width)), start + len(members)
            for first in range(start, end, size):
                batches.append((slice(first, min(first + size, end)), height, width))
            start = end
        table = np.stack([order, origins[order], strides[order], heights[order], widths[order]])
        return cls(send(torch.from_numpy(table), device), batches)

    def warp(self, distances: Tensor) -> Tensor:
        """(pairs,) `warp` of each grid, in the order that they were given."""
        means = distances.new_empty(self.table.shape[1])
        for part, height, width in self.batches:
            numbers, origins, strides, heights, widths = self.table[:, part]
            # A smaller grid is padded with copies of its last row and column, which its path never reaches.
            rows = torch.arange(height, device=distances.device)[:, None].minimum(heights - 1)
            columns = torch.arange(width, device=distances.device)[:, None].minimum(widths - 1)
            cells = (origins + rows * strides)[:, None] + columns
            grids = distances.index_select(0, cells.flatten()).view(cells.shape)
            means.index_copy_(0, numbers, warp(grids, heights, widths))
        return means
