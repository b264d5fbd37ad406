"""Attention for one block. Tensors are [rows, heads, queries or columns, size]."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# On a CPU in bfloat16, two products beat the fused kernel twofold. They keep every score, so only short rows use them.
UNFUSED_WIDTH = 768


def softmax_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    if query.is_cpu and query.dtype == torch.bfloat16 and key.shape[2] <= UNFUSED_WIDTH:
        return ((query * scale) @ key.mT).add_(mask).softmax(-1) @ value
    return functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale)


def with_log_sums(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """On a CPU, the output and the logarithm of each softmax's denominator: all that the gradient needs of a pass."""
    output, log_sums = torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask, scale=scale)
    return output, log_sums[..., None]


class Recalled(torch.autograd.Function):
    """Attention whose forward pass `with_log_sums` has already made."""

    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float, *known: Tensor
    ) -> Tensor:
        output, log_sums = known
        context.mask, context.scale = mask, scale
        context.save_for_backward(query, key, value, output, log_sums[..., 0])
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            gradient, *context.saved_tensors, 0.0, False, attn_mask=context.mask, scale=context.scale
        )
        return *gradients, None, None, None, None
