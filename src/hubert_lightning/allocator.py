"""Keeping freed memory for the next step, when the model runs on a CPU."""

import ctypes
import platform

M_MXFAST, M_TRIM_THRESHOLD, M_MMAP_MAX = 1, -1, -4


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor back to the kernel, and the next step pays a fault for every page."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
        mallopt(M_MXFAST, 0)  # small free chunks that are never merged would keep large ones apart
