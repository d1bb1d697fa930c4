"""Giving every parameter a gradient."""

from collections.abc import Iterable

from torch import Tensor, nn


def with_zero_gradients(x: Tensor, unused: Iterable[nn.Parameter]) -> Tensor:
    """`x`, tied to parameters that took no part in it, so that DDP need not search for unused parameters."""
    return x + 0 * sum(parameter.flatten()[0] for parameter in unused)
