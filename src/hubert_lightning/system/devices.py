"""Choosing devices for work outside Lightning, and refusing GPUs that this torch cannot use."""

import re
from collections.abc import Iterable

import torch

from hubert_lightning.errors import UserError
from hubert_lightning.system.allocator import keep_freed_memory


def choose_devices(names: str) -> list[torch.device]:
    """`auto` is every GPU or else the CPU, `cuda` every GPU, and a list such as `cuda:0,cuda:2` just those."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    chosen = {"auto": gpus or ["cpu"], "cuda": gpus or ["cuda"]}.get(names, names.split(","))
    for name in chosen:
        if name not in ("cpu", *gpus):
            raise UserError(f"There is no device {name} here. Choose from: {', '.join(['auto', 'cpu', *gpus])}.")
    if "cpu" in chosen:
        keep_freed_memory()
    require_usable_gpus([torch.device(name).index for name in chosen if name != "cpu"])
    return [torch.device(name) for name in chosen]


def require_usable_gpus(indices: Iterable[int]) -> None:
    """Otherwise an old driver would mean training on the CPU in silence, and an old card a crash."""
    remedy = "Install torch's build for CUDA 12.6 (see the README), or for the CPU set CUDA_VISIBLE_DEVICES=''."
    for index in indices:
        try:
            major, minor = torch.cuda.get_device_capability(index)
        except RuntimeError as error:
            cause = " ".join(str(error).split()).partition(". ")[0]
            raise UserError(f"torch {torch.__version__} cannot use this machine's GPUs: {cause}. {remedy}") from None
        built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
        if 10 * major + minor < min(built_for, default=0):
            card = torch.cuda.get_device_name(index)
            raise UserError(f"torch {torch.__version__} has no kernels for a card as old as the {card}. {remedy}")
