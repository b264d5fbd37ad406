"""Keeps glibc from handing freed tensors back to the kernel, since every pass would pay to fault them in again."""

import ctypes
import platform
from time import monotonic

import psutil
import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

IS_GLIBC = platform.libc_ver()[0] == "glibc"
SPARE_BYTES = 2 * 2**30  # for the libraries and activations
CHECK_SECONDS = 0.05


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
        self.limit = self.usual = SPARE_BYTES + 4 * model_bytes  # the weights are held in several layouts
        self.in_use, self.next_check = 0, 0.0

    def set_aside(self, wanted_bytes: float) -> int:
        """Bytes that may be held until the next call: half of the machine's at most."""
        granted = int(min(wanted_bytes, psutil.virtual_memory().total / 2))
        self.limit = self.usual + granted
        return granted

    def tidy(self, *_: object) -> None:
        if not IS_GLIBC or monotonic() < self.next_check:
            return
        # A process that really holds that much would otherwise release and fault in pages at every pass.
        if _resident() > max(self.limit, self.in_use + self.limit / 8):
            ctypes.CDLL(None).malloc_trim(0)
            self.in_use = _resident()
        self.next_check = monotonic() + CHECK_SECONDS


def bound_heap(model: PreTrainedModel) -> Heap:
    """Check it before each layer, since one pass can add gigabytes beside what an earlier one freed."""
    heap = Heap(sum(weight.nbytes for weight in model.parameters()))
    # Most of transformers' layers have this base class. Other models are checked once a pass.
    layers: list[nn.Module] = [part for part in model.modules() if isinstance(part, GradientCheckpointingLayer)]
    for module in layers or [model.base_model]:
        module.register_forward_pre_hook(heap.tidy)
    return heap


def _resident() -> int:
    return psutil.Process().memory_info().rss


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
