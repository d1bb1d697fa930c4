"""Choosing devices for work outside Lightning."""

import torch

from hubert_lightning.allocator import keep_freed_memory
from hubert_lightning.errors import UserError


def choose_devices(names: str) -> list[torch.device]:
    """`auto` is every GPU or else the CPU, `cuda` every GPU, and a list such as `cuda:0,cuda:2` just those."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    chosen = {"auto": gpus or ["cpu"], "cuda": gpus or ["cuda"]}.get(names, names.split(","))
    for name in chosen:
        if name not in ("cpu", *gpus):
            raise UserError(f"There is no device {name} here. Choose from: {', '.join(['auto', 'cpu', *gpus])}.")
    if "cpu" in chosen:
        keep_freed_memory()
    return [torch.device(name) for name in chosen]
