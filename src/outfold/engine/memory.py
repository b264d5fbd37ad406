"""Keeps glibc from handing freed tensors back to the kernel, since every pass would pay to fault them in again."""

import ctypes
import platform

import psutil
import torch

IS_GLIBC = platform.libc_ver()[0] == "glibc"


def keep_freed_memory() -> None:
    if IS_GLIBC:
        trim_threshold, most_mappings, most_arenas = -1, -4, -8
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, -1)  # never
        mallopt(most_mappings, 0)  # so that the largest tensors come from the heap too
        mallopt(most_arenas, 1)  # a thread's own arena would be unmapped whenever it fell empty


class Heap:
    """Passes of differing sizes fragment the heap, so it is released when it outgrows what they need."""

    def __init__(self, model_bytes: int) -> None:
        self.limit = 2 * 2**30 + 4 * model_bytes  # the libraries, the weights in two layouts, and activations
        self.in_use = 0

    def tidy(self, share: float = 1.0) -> None:
        """Called before a pass, which is this `share` of those that run at once."""
        # A process that really holds that much would otherwise release and fault in pages at every pass.
        if IS_GLIBC and _resident() > max(self.limit, self.in_use + share * self.limit / 3):
            ctypes.CDLL(None).malloc_trim(0)
            self.in_use = _resident()


def _resident() -> int:
    return psutil.Process().memory_info().rss


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
