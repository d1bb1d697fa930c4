"""Trying a fast path against the plain one before it is trusted."""

import logging
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.kernels.precision import at_least_fp32

log = logging.getLogger(__name__)

BF16_TOLERANCE = 0.03  # a kernel's own rounding is near 0.003, and a wrong kernel's error near 1

faults: dict[tuple[str, torch.device], str | None] = {}
"""For each fast path that has been tried on a device: why it gave way, or None."""
_one_at_a_time = threading.Lock()


def attempt(name: str, device: torch.device, check: Callable[[], object]) -> bool:
    """Run a check, which raises if the path fails or differs. Want of memory is no fault of the path."""
    try:
        check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        faults[name, device] = fault = " ".join(str(error).split())[:300] or type(error).__name__
        log.warning("Going on without %s on %s, which is slower but gives the same results: %s", name, device, fault)
        return False
    faults[name, device] = None
    return True


def passes(name: str, device: torch.device, check: Callable[[], object]) -> bool:
    """As `attempt`, but only the first time."""
    if (name, device) not in faults:
        # A new thread starts outside the caller's autocast, no_grad and recomputing.
        with _one_at_a_time, ThreadPoolExecutor(1) as thread:
            thread.submit(_attempt_on, name, device, check).result()
    return faults[name, device] is None


def _attempt_on(name: str, device: torch.device, check: Callable[[], object]) -> None:
    with torch.accelerator.device_index(device.index):  # a new thread starts on the first GPU
        attempt(name, device, check)


def noise(shape: Sequence[int], like: Tensor, seed: int = 0) -> Tensor:
    """Normal values from a generator of their own, so that a check leaves the run's draws alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(like)


def with_gradients(output: Tensor, inputs: Iterable[Tensor]) -> list[Tensor]:
    """An output, and the gradients of a fixed random sum of its elements."""
    gradients = torch.autograd.grad(output, list(inputs), noise(output.shape, output), materialize_grads=True)
    return [output.detach(), *gradients]


def distance(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error of any of the tensors. It is NaN if any value is."""
    errors = []
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = at_least_fp32(ours), at_least_fp32(theirs)
        errors.append(float((ours - theirs).norm() / theirs.norm().clamp_min(1e-20)))
    return float(np.max(errors))


def require_close(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = BF16_TOLERANCE) -> None:
    if not (error := distance(found, expected)) <= tolerance:
        raise RuntimeError(f"it is {error:.1%} away from the plain path")


def compare(fast: Callable[..., Tensor], plain: Callable[..., Tensor], *inputs: Tensor) -> None:
    """Require the output and the gradients that the plain function gives in float64."""
    given = [x.detach().requires_grad_() for x in inputs]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    require_close(with_gradients(fast(*given), given), with_gradients(plain(*exact), exact))
