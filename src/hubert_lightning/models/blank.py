"""Building a network whose weights are about to be loaded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

DRAWS = (Tensor.normal_, nn.init.normal_, nn.init.kaiming_normal_)


class _NoDraws(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in DRAWS and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor
        return function(*args, **kwargs or {})


@contextmanager
def without_weights() -> Iterator[None]:
    """Tensors get shapes and no values. A normal draw into one would import the compiler, which takes a second."""
    with torch.device("meta"), _NoDraws():
        yield
