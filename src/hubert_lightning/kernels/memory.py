"""Measuring a GPU's memory."""

import gc
from collections.abc import Callable

import torch


def total_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1]


def free_bytes(device: torch.device) -> int:
    """What neither this process nor another holds, once torch has given back what it keeps for later."""
    gc.collect()
    torch.cuda.empty_cache()
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total_bytes(device)
    return int(min(torch.cuda.mem_get_info(device)[0], allowed - torch.cuda.memory_reserved(device)))


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most that some work holds at once, beyond what was held before."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    work()
    return torch.cuda.max_memory_allocated(device) - before
