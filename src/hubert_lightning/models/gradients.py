"""Giving every parameter a gradient."""

from torch import Tensor, nn


def with_zero_gradients(x: Tensor, unused: nn.Module) -> Tensor:
    """`x`, tied to a module that took no part in it, so that DDP need not search for unused parameters."""
    return x + 0 * sum(parameter.view(-1)[0] for parameter in unused.parameters())
