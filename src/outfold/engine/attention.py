"""Attention over one block of a pass. The kernels take [rows, key heads, queries or columns, size]."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from outfold.engine import sparse_attention
from outfold.engine.forest import Block
from outfold.engine.reuse import KEEP, RECALL
from outfold.engine.sparse_attention import SparseAttention

# On a CPU in bfloat16, two products beat the fused kernel twofold. They keep every score, so only short rows use them.
UNFUSED_WIDTH = 768


def kept_as(layer: int) -> tuple[Hashable, Hashable]:
    """The keys, among the products, of a layer's output and of the logarithms of its softmaxes' denominators."""
    return (layer, "output"), (layer, "log_sums")


class BlockAttention:
    """Its masks and indexes are built once and serve every layer."""

    def __init__(self, block: Block, device: torch.device) -> None:
        self.block, self.is_dense = block, block.padded.size == len(block.unpadded)
        self.padded = torch.as_tensor(block.padded.ravel() - block.nodes.start, device=device)
        self.unpadded = torch.as_tensor(block.unpadded, device=device)
        self.columns = None if block.columns is None else torch.as_tensor(block.columns, device=device)
        self.distance = torch.as_tensor(block.distance, device=device)
        self.masks: dict[int | None, Tensor | SparseAttention] = {}  # by window

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """`query` and the output are [nodes, heads, size]."""
        heads, key_heads, names = query.shape[1], key.shape[1], kept_as(layer)
        if window not in self.masks:
            self.masks[window] = self._mask(key, heads // key_heads, window)
        mask, query = self.masks[window], self._by_row(query, key_heads)
        keeper, recaller = KEEP.get(), RECALL.get()
        keeps = keeper is not None and keeper.wants(names[0])
        if isinstance(mask, SparseAttention):
            found = mask(query, key, value, scale, with_log_sums=keeps)
        elif keeps:
            found = _with_log_sums(query, key, value, mask, scale)
        elif recaller and self.is_dense and recaller.has(names[0], self.block.nodes):  # a spare slot has no kept sum
            kept = (recaller.read(name, self.block.nodes).unflatten(1, (heads, -1)) for name in names)
            found = (_Recalled.apply(query, key, value, mask, scale, *(self._by_row(k, key_heads) for k in kept)),)
        else:
            found = (_softmax_attention(query, key, value, mask, scale),)
        by_node = [self._by_node(states) for states in found]
        if keeper and keeps:
            for name, states in zip(names, by_node, strict=True):
                keeper.keep(name, states.flatten(1), self.block.nodes.start)
        return by_node[0]

    def _mask(self, key: Tensor, shared: int, window: int | None) -> Tensor | SparseAttention:
        hidden = self.distance < 0 if window is None else (self.distance < 0) | (self.distance >= window)
        if sparse_attention.suits(hidden, key):
            return SparseAttention(hidden, key, shared)
        mask = torch.zeros_like(hidden, dtype=key.dtype).masked_fill_(hidden, -torch.inf)
        return mask.repeat_interleave(shared, dim=1)[:, None]

    def _by_row(self, states: Tensor, key_heads: int) -> Tensor:
        """Heads that share a key head become extra queries of it, so that its keys are read once."""
        states = states if self.is_dense else states.index_select(0, self.padded)
        return states.reshape(*self.block.padded.shape, key_heads, -1, states.shape[2]).transpose(1, 2).flatten(2, 3)

    def _by_node(self, states: Tensor) -> Tensor:
        rows, queries = self.block.padded.shape
        states = states.unflatten(2, (queries, -1)).transpose(1, 2).reshape(rows * queries, -1, states.shape[3])
        return states if self.is_dense else states.index_select(0, self.unpadded)


def _softmax_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    if query.is_cpu and query.dtype == torch.bfloat16 and key.shape[2] <= UNFUSED_WIDTH:
        return ((query * scale) @ key.mT).add_(mask).softmax(-1) @ value
    return functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale)


def _with_log_sums(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    output, log_sums = torch._scaled_dot_product_flash_attention_for_cpu(query, key, value, attn_mask=mask, scale=scale)
    return output, log_sums[..., None]


class _Recalled(torch.autograd.Function):
    """Attention whose output and log sums are known, which is all that its gradient needs of the forward pass."""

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
