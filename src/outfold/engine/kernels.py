"""Which of PyTorch's kernels a GPU runs."""

from typing import Any

import torch
from torch import nn


def avoid_cudnn_attention() -> None:
    """It builds a plan for every new shape, and hardly two of our passes have the same."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def fuse_norms(body: Any) -> None:
    """One kernel in place of eight, for Llama's norm and its copies. Gemma's differs, and names its epsilon `eps`."""
    for name, norm in list(body.named_modules()):
        if type(norm).__name__.endswith("RMSNorm") and hasattr(norm, "variance_epsilon"):
            fused = nn.RMSNorm(norm.weight.shape, norm.variance_epsilon)
            fused.weight = norm.weight
            body.set_submodule(name, fused)
