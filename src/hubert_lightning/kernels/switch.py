"""The one switch between the fast kernels and the plain reference."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hubert_lightning.errors import UserError

VARIABLE = "HUBERT_KERNELS"

choice = os.environ.get(VARIABLE) or "fast"
if choice not in ("fast", "reference"):
    raise UserError(f"{VARIABLE} must be fast or reference, not {choice}.")


def is_gpu(device: torch.device) -> bool:
    """Whether work is queued for the device, so that the host should launch little and never wait."""
    return device.type != "cpu"


def is_plain() -> bool:
    return choice == "reference"


@contextmanager
def reference_kernels() -> Iterator[None]:
    """As HUBERT_KERNELS=reference, for a while."""
    global choice
    before, choice = choice, "reference"
    try:
        yield
    finally:
        choice = before
