"""Runs a transformers model over a prefix tree, through its pluggable attention function."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from outfold.engine import lean, recurrent
from outfold.engine.attention import BlockAttention
from outfold.engine.forest import Block, Chunk

ATTENTION = "outfold_tree"
# Their tokens meet only in attention and in the layers that `recurrent` runs. Each is tested against the reference.
ARCHITECTURES = lean.LLAMA_LIKE | {"qwen3_5_text"}

# Given a layer and its new keys and values [nodes, heads, size], gives each block's [rows, heads, width, size].
KeyValueSource = Callable[[int, Tensor, Tensor], Iterable[Iterable[Tensor]]]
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

    lean.replace_attention(body, lambda *given: _PASS.get().attend(*given))
    lean.replace_norms(body)
    for mixer in recurrent.mixers(body):
        recurrent.close_gates_on_padding(mixer)
        lean.replace_forward(mixer, mix)
    # Nodes whose final state is not wanted only lend keys and values, so they skip the last MLP.
    body.layers[-1].mlp.register_forward_pre_hook(narrow)
    body.layers[-1].mlp.register_forward_hook(widen)


class Pass:
    """One forward pass over a chunk, which gives the final states of the `wanted` nodes."""

    def __init__(self, chunk: Chunk, blocks: Iterable[Block], wanted: np.ndarray, device: torch.device) -> None:
        self.device, self.wanted = device, torch.as_tensor(wanted, device=device)
        self.nodes = self.tensor([chunk.tokens, chunk.positions, chunk.rows, chunk.columns])
        self.copies = self.tensor(chunk.copies)
        self.attentions = [BlockAttention(block, device) for block in blocks]

    def tensor(self, indexes: Any) -> Tensor:
        return torch.as_tensor(np.asarray(indexes), device=self.device)

    def run(self, body: Any, source: KeyValueSource, recur: Recurrence) -> Tensor:
        self.source, self.recur = source, recur
        for attention in self.attentions:
            attention.masks.clear()  # a recording must hold the making of them
        try:
            with _PASS.set(self):
                hidden = body(input_ids=self.nodes[:1], position_ids=self.nodes[1:2], use_cache=False).last_hidden_state
        finally:
            del self.source, self.recur  # they refer back to this pass, and would keep a finished session's cache alive
        return hidden[0].index_select(0, self.wanted)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """It takes and gives [nodes, heads, size]."""
        # One split, since the gradient of each separate slice would be as large as the whole.
        parts = query.split([len(attention.unpadded) for attention in self.attentions])
        blocks = zip(self.attentions, parts, self.source(layer, key, value), strict=True)
        found = [attention(layer, part, keys, values, scale, window) for attention, part, (keys, values) in blocks]
        return torch.cat(found) if len(found) > 1 else found[0]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return _PASS.get().attend(module.layer_idx, query, key, value, scaling, options.get("sliding_window"))[None], None


AttentionInterface.register(ATTENTION, _attention)


def number_nodes(nodes: list[list[int]]) -> tuple[np.ndarray, list[list[int]]]:
    """The distinct nodes in order, and the same lists as places among them."""
    place = {node: at for at, node in enumerate(sorted({node for some in nodes for node in some}))}
    return np.array(list(place)), [[place[node] for node in some] for some in nodes]
