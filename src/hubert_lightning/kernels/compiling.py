"""Compiled layers, and their check against the same layers run plainly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from hubert_lightning.kernels import checks, torch_internals
from hubert_lightning.kernels.frames import Frames


def run_layer(layer: nn.Module, x: Tensor, frames: Frames, wanted: Frames | None) -> Tensor:
    return layer(x, frames) if wanted is None else layer(x, frames, wanted)


def run_with_feed_forward(layer: Any, x: Tensor, frames: Frames) -> tuple[Tensor, Tensor]:
    return layer.with_feed_forward(x, frames)


def run_kept_rows(layer: nn.Module, x: Tensor, frames: Frames, kept: Tensor) -> Tensor:
    """Layer drop by row, since the packs that share a pass draw their own. `kept` is (rows, 1)."""
    return torch.where(kept, layer(x, frames), x)


@cache
def compiled(function: Callable[..., Tensor], dynamic: bool) -> Callable[..., Tensor]:
    """One compilation serves every layer, and if dynamic, every number of rows."""
    torch_internals.compile_without_splitting_for_ddp()  # a graph per layer overlaps with the all-reduce anyway
    return torch.compile(function, dynamic=dynamic)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draws from this seed and with gradients on, after which the run's own draws go on as if nothing had happened."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield


def outcome(run: Callable[[Tensor], Any], x: Tensor, parameters: list[Tensor], seed: int) -> list[Tensor]:
    """The output, the input's gradient, and the parameters' gradients as one vector."""
    x, learning = x.detach().requires_grad_(), [each for each in parameters if each.requires_grad]
    with seeded(seed, x.device):
        result = run(x)
        joined = torch.cat(result) if isinstance(result, tuple) else result
        output, x_grad, *others = checks.with_gradients(joined, [x, *learning])
    return [output, x_grad, torch.cat([x.new_zeros(1), *(each.flatten() for each in others)])]


def check_compiled(function: Callable[..., Tensor], dynamic: bool, layer: nn.Module, x: Tensor, *rest: object) -> None:
    """Compiled dropout draws other masks, so the allowance grows by how far two plain runs lie apart."""
    parameters: list[Tensor] = list(layer.parameters())
    plain, redrawn = (outcome(lambda x: function(layer, x, *rest), x, parameters, seed) for seed in (0, 1))
    found = outcome(lambda x: compiled(function, dynamic)(layer, x, *rest), x, parameters, seed=0)
    for ours, first, second in zip(found, plain, redrawn, strict=True):
        checks.require_close([ours], [first], checks.BF16_TOLERANCE + 1.5 * checks.distance([second], [first]))
