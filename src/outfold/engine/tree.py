"""Runs a transformers model over a prefix tree, through its pluggable attention function."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from outfold.engine import recurrent
from outfold.engine.forest import Block, Chunk

ATTENTION = "outfold_tree"
# Their tokens meet only in attention and in the layers that `recurrent` runs. Each is tested against the reference.
ARCHITECTURES = frozenset({"llama", "mistral", "qwen2", "qwen3", "qwen3_5_text", "smollm3", "gemma3_text"})
# On a CPU in bfloat16, two products beat the fused kernel twofold. They keep every score, so only short rows use them.
UNFUSED_WIDTH = 768

# Given a layer and its new keys and values [nodes, heads, size], gives those of a block [rows, heads, width, size].
KeyValueSource = Callable[[int, Tensor, Tensor], Callable[[int, Block], tuple[Tensor, Tensor]]]
# Given a recurrent layer and its input [1, nodes, size], gives its output.
Recurrence = Callable[[Any, Tensor], Tensor]

_PASS: ContextVar[Pass] = ContextVar("pass")  # the one that this thread is running


def prepare(body: Any) -> None:
    """Call this once the body's layers are those that will run."""

    def mix(mixer: Any, hidden_states: Tensor, **_: Any) -> Tensor:
        return _PASS.get().recur(mixer, hidden_states)

    def narrow(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].index_select(1, _PASS.get().wanted)

    def widen(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        current = _PASS.get()
        return output.new_zeros(1, current.nodes.shape[1], output.shape[2]).index_copy(1, current.wanted, output)

    for mixer in recurrent.mixers(body):
        recurrent.close_gates_on_padding(mixer)
        mixer.forward = partial(mix, mixer)
    # Nodes whose final state is not wanted only lend keys and values, so they skip the last MLP.
    body.layers[-1].mlp.register_forward_pre_hook(narrow)
    body.layers[-1].mlp.register_forward_hook(widen)


class Pass:
    """One forward pass over a chunk, which gives the final states of the `wanted` nodes.

    Masks and indexes are built once and serve every layer.
    """

    def __init__(self, chunk: Chunk, blocks: Iterable[Block], wanted: np.ndarray, device: torch.device) -> None:
        self.blocks, self.device, self.wanted = list(blocks), device, torch.as_tensor(wanted, device=device)
        self.nodes = self.tensor([chunk.tokens, chunk.positions, chunk.rows, chunk.columns])
        self.copies = self.tensor(chunk.copies)
        self.padded = [self.tensor(block.padded.ravel() - block.nodes.start) for block in self.blocks]
        self.unpadded = [self.tensor(block.unpadded) for block in self.blocks]
        self.columns = [None if block.columns is None else self.tensor(block.columns) for block in self.blocks]
        self.distances = [self.tensor(block.distance) for block in self.blocks]
        self.masks: dict[tuple[int, int | None], Tensor] = {}

    def tensor(self, indexes: Any) -> Tensor:
        return torch.as_tensor(np.asarray(indexes), device=self.device)

    def run(self, body: Any, source: KeyValueSource, recur: Recurrence) -> Tensor:
        self.source, self.recur, self.masks = source, recur, {}
        try:
            with _PASS.set(self):
                hidden = body(input_ids=self.nodes[:1], position_ids=self.nodes[1:2], use_cache=False).last_hidden_state
        finally:
            del self.source, self.recur  # they refer back to this pass, and would keep a finished session's cache alive
        return hidden[0].index_select(0, self.wanted)

    def mask(self, index: int, window: int | None, shared: int, dtype: torch.dtype) -> Tensor:
        if (index, window) not in self.masks:
            distance = self.distances[index]
            hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
            self.masks[index, window] = mask.repeat_interleave(shared, dim=1)[:, None]
        return self.masks[index, window]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        heads, key_heads, size = query.shape[1], key.shape[1], query.shape[2]
        shared = heads // key_heads
        read = self.source(layer, key, value)
        outputs = []
        # One split, since the gradient of each separate slice would be as large as the whole.
        parts = query.split([len(block.unpadded) for block in self.blocks])
        for index, (block, part) in enumerate(zip(self.blocks, parts, strict=True)):
            rows, queries = block.padded.shape
            dense = rows * queries == len(block.unpadded)
            part = part if dense else part.index_select(0, self.padded[index])
            # Heads that share a key head become extra queries of it, so its keys are read once.
            part = part.reshape(rows, queries, key_heads, shared, size).transpose(1, 2).flatten(2, 3)
            mask = self.mask(index, window, shared, query.dtype)
            output = _softmax_attention(part, *read(index, block), mask, scale)
            output = output.unflatten(2, (queries, shared)).transpose(1, 2).reshape(rows * queries, heads, size)
            outputs.append(output if dense else output.index_select(0, self.unpadded[index]))
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None]


def _softmax_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    if query.is_cpu and query.dtype == torch.bfloat16 and key.shape[2] <= UNFUSED_WIDTH:
        return ((query * scale) @ key.mT).add_(mask).softmax(-1) @ value
    return functional.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    return _PASS.get().attend(module.layer_idx, query, key, value, scaling, options.get("sliding_window")), None


AttentionInterface.register(ATTENTION, _attention)


def number_nodes(nodes: list[list[int]]) -> tuple[np.ndarray, list[list[int]]]:
    """The distinct nodes in order, and the same lists as places among them."""
    place = {node: at for at, node in enumerate(sorted({node for some in nodes for node in some}))}
    return np.array(list(place)), [[place[node] for node in some] for some in nodes]
