"""Sparing page faults, in a process that computes on the CPU."""

import ctypes
import os
import platform

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX = 1, -1, -4


def use_huge_pages() -> None:
    """Large tensors then cost fewer faults and address translations. It must come before the first tensor."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the kernel, and the next step pays a fault for every page."""
    # Each shape that oneDNN remembers pins small blocks all over the heap, which then grows for ever.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "384")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
        mallopt(M_MXFAST, 0)  # small free chunks that are never merged would keep large ones apart
