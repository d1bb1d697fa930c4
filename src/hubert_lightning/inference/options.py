"""Checks that the commands which apply a model share."""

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
