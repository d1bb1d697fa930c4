"""Joining frames with their neighbours in time."""

from torch import Tensor


def splice(x: Tensor, neighbours: Tensor) -> Tensor:
    """(frames, width) and the (outputs, count) rows to join, to (outputs, count x width)."""
    return x.index_select(0, neighbours.flatten()).view(len(neighbours), -1)
