"""Checks that the commands which apply a model share."""

import os
import sys
from pathlib import Path

import torch

from hubert_lightning.errors import UserError
from hubert_lightning.system.devices import choose_devices


def one_device(name: str) -> torch.device:
    if "," in name:
        raise UserError(f"This command uses one device. Give --device {name.partition(',')[0]}.")
    return choose_devices(name)[0]


def require_positive(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not value > 0:
            raise UserError(f"--{name.replace('_', '-')} is {value}. Give a number above 0.")


def require_new(path: Path) -> None:
    """Before the work begins, so that none is lost for want of a place to write."""
    if path.exists():
        raise UserError(f"{path} exists already. Delete it, or choose another name.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UserError(f"{path} cannot be written, as {folder} is not a folder that you may write to. Choose another.")


def title_unless_printing(title: str) -> str | None:
    """For a progress bar. Results that appear on a terminal as they come are progress enough, and would tear it."""
    return None if sys.stdout.isatty() else title
