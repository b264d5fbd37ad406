"""Runs a transformers model over a prefix tree, through its pluggable attention function."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import pairwise
from math import ceil
from threading import Semaphore
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from outfold.engine.forest import Block, Chunk, Forest
from outfold.engine.lanes import in_lanes
from outfold.engine.trace import Trace

ATTENTION = "outfold_tree"
# Tokens of these architectures meet in attention only, so packing them is exact. Each is tested against the reference.
ARCHITECTURES = frozenset({"llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma3_text"})
CALL_COST = {"cpu": 3_000, "cuda": 300_000}
# On a CPU in bfloat16, two products beat the fused kernel twofold. They keep every score, so only short rows use them.
UNFUSED_WIDTH = 768
LANE_TOKENS = 128  # a shorter pass mostly reads the weights, which every lane would do again

# Given a layer and its new keys and values [nodes, heads, size], gives those of a block [rows, heads, width, size].
KeyValueSource = Callable[[int, Tensor, Tensor], Callable[[int, Block], tuple[Tensor, Tensor]]]

_PASS: ContextVar["_Pass"] = ContextVar("pass")  # the one that this thread is running


def prepare(body: Any) -> None:
    """Nodes whose final state is not wanted only lend keys and values, so they skip the last MLP."""

    def narrow(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].index_select(1, _PASS.get().wanted)

    def widen(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        current = _PASS.get()
        return output.new_zeros(1, len(current.chunk.tokens), output.shape[2]).index_copy(1, current.wanted, output)

    body.layers[-1].mlp.register_forward_pre_hook(narrow)
    body.layers[-1].mlp.register_forward_hook(widen)


class _Pass:
    """One forward pass over a chunk. Masks and indexes are built once and serve every layer."""

    def __init__(self, forest: Forest, chunk: Chunk, device: torch.device) -> None:
        self.chunk, self.device = chunk, device
        self.blocks = list(forest.blocks(chunk, CALL_COST[device.type]))
        self.padded = [self.tensor(block.padded.ravel() - block.nodes.start) for block in self.blocks]
        self.unpadded = [self.tensor(block.unpadded) for block in self.blocks]
        self.columns = [None if block.columns is None else self.tensor(block.columns) for block in self.blocks]
        self.masks: dict[tuple[int, int | None], Tensor] = {}

    def tensor(self, indexes: Any) -> Tensor:
        return torch.as_tensor(np.asarray(indexes), device=self.device)

    def run(self, body: Any, source: KeyValueSource, wanted: np.ndarray) -> Tensor:
        """The final states of the `wanted` nodes."""
        self.source, self.wanted = source, self.tensor(wanted)
        tokens, positions = self.tensor(self.chunk.tokens)[None], self.tensor(self.chunk.positions)[None]
        earlier = _PASS.set(self)
        try:
            hidden = body(input_ids=tokens, position_ids=positions, use_cache=False).last_hidden_state
        finally:
            _PASS.reset(earlier)
            del self.source  # it refers back to this pass, and the cycle would keep a finished session's cache alive
        return hidden[0].index_select(0, self.wanted)

    def mask(self, index: int, window: int | None, shared: int, dtype: torch.dtype) -> Tensor:
        if (index, window) not in self.masks:
            distance = self.blocks[index].distance
            hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
            mask = torch.zeros(hidden.shape, dtype=dtype, device=self.device)
            mask.masked_fill_(self.tensor(hidden), -torch.inf)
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


class Stem:
    """The tokens that all traces of an update begin with, such as the instructions.

    They are computed once. Micro-batches read `lent`, a copy of their keys and values, whose summed gradient is then
    passed on through `states`.
    """

    def __init__(self, body: nn.Module, device: torch.device, ids: list[int]) -> None:
        self.ids = ids
        self.states: list[Tensor] = []  # by layer, [key or value, nodes, heads, size]
        if ids:
            forest = Forest([0])
            chunk, _ = forest.grow([(0, ids)])
            _run_whole(body, device, forest, chunk, np.zeros(0, np.int64), self._keep)
        self.lent = [states.detach().requires_grad_() for states in self.states]

    def _keep(self, _layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        self.states.append(torch.stack([key, value]))
        return key, value

    def before(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if not self.ids:
            return key, value
        first_keys, first_values = self.lent[layer]
        return torch.cat([first_keys, key]), torch.cat([first_values, value])


def tree_hidden(
    stem: Stem, body: nn.Module, device: torch.device, groups: Sequence[Sequence[Trace]]
) -> tuple[Tensor, list[list[int]]]:
    """Final hidden states with gradient, and for each trace the state before each of its picks."""
    traces, skipped = [trace for group in groups for trace in group], len(stem.ids)
    forest = Forest([row for row, group in enumerate(groups) for _ in group])
    forest.grow([(at, stem.ids) for at in range(len(traces))])
    chunk, outputs = forest.grow(list(enumerate(trace.context[skipped:] for trace in traces)))
    picked = zip(traces, outputs, strict=True)
    wanted, states = _number([[nodes[pick.position - 1 - skipped] for pick in trace.picks] for trace, nodes in picked])
    return _run_whole(body, device, forest, chunk, wanted, stem.before), states


def _run_whole(
    body: nn.Module,
    device: torch.device,
    forest: Forest,
    chunk: Chunk,
    wanted: np.ndarray,
    of_all_nodes: Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]],
) -> Tensor:
    """A pass with no cache. Given a layer and the chunk's keys and values, `of_all_nodes` gives the forest's."""
    forward = _Pass(forest, chunk, device)
    table = np.zeros((len(forest.row_nodes), forest.width), np.int64)
    for row, held in enumerate(forest.row_nodes):
        table[row, : len(held)] = held
    nodes = [table[block.rows, : block.width] for block in forward.blocks]
    gathered = [
        forward.tensor((some if block.columns is None else some[:, block.columns]).ravel())
        for some, block in zip(nodes, forward.blocks, strict=True)
    ]

    def source(layer: int, key: Tensor, value: Tensor) -> Callable[[int, Block], tuple[Tensor, Tensor]]:
        key, value = of_all_nodes(layer, key, value)

        def gather(states: Tensor, index: int, block: Block) -> Tensor:
            return states.index_select(0, gathered[index]).unflatten(0, (len(block.padded), -1)).transpose(1, 2)

        return lambda index, block: (gather(key, index, block), gather(value, index, block))

    return forward.run(body, source, wanted)


def _number(nodes: list[list[int]]) -> tuple[np.ndarray, list[list[int]]]:
    """The distinct nodes in order, and the same lists as places among them."""
    place = {node: at for at, node in enumerate(sorted({node for some in nodes for node in some}))}
    return np.array(list(place)), [[place[node] for node in some] for some in nodes]


class TreeCache:
    """Keys and values of a batch of episodes. It lives across their turns, and ends with them."""

    takes_chunks = True

    def __init__(self, body: Any, device: torch.device, rows: Sequence[int], chunk_tokens: int, lanes: int) -> None:
        self.body, self.device, self.chunk_tokens, self.lanes = body, device, chunk_tokens, lanes
        self.forest = Forest(rows)
        self.layers: dict[int, Tensor] = {}  # [key or value, rows, heads, capacity, size]

    def feed(self, sequences: Sequence[tuple[int, list[int]]], keep: Sequence[int]) -> tuple[Tensor, list[list[int]]]:
        """Compute what is new in each sequence. Returns hidden states, and which belong to its last `keep` tokens."""
        feeds = [(index, ids[len(self.forest.paths[index]) :]) for index, ids in sequences]
        chunk, outputs = self.forest.grow(feeds)
        wanted, states = _number([nodes[-count:] for nodes, count in zip(outputs, keep, strict=True)])
        size = len(chunk.tokens)
        lanes = self.lanes if min(size, self.chunk_tokens) >= self.lanes * LANE_TOKENS else 1
        passes = lanes * ceil(size / self.chunk_tokens)
        bounds = list(pairwise(size * at // passes for at in range(passes + 1)))
        # A pass reads the keys of those before it, so it enters a layer only when the last has stored its own there.
        layers = len(self.body.layers)
        stored = [Semaphore(layers), *(Semaphore(0) for _ in bounds)]

        @torch.no_grad()
        def run(at: int) -> Tensor:
            start, end = bounds[at]
            try:
                some = wanted[(start <= wanted) & (wanted < end)] - start
                return self._run(chunk.part(start, end), some, stored[at], stored[at + 1])
            finally:
                stored[at + 1].release(layers)  # so that a failure leaves none waiting

        return torch.cat(list(in_lanes(run, range(passes), lanes))), states

    def rewind(self, sequence: int, length: int) -> None:
        self.forest.rewind(sequence, length)

    def _run(self, chunk: Chunk, wanted: np.ndarray, before: Semaphore, after: Semaphore) -> Tensor:
        forward = _Pass(self.forest, chunk, self.device)
        rows, columns, copies = forward.tensor(chunk.rows), forward.tensor(chunk.columns), forward.tensor(chunk.copies)
        width = self.forest.width

        def source(layer: int, key: Tensor, value: Tensor) -> Callable[[int, Block], tuple[Tensor, Tensor]]:
            before.acquire()
            store = self._store(layer, key, width)
            keys, values = store
            keys[rows, :, columns], values[rows, :, columns] = key, value
            if chunk.copies:
                _, to_row, to_column, from_row, from_column = copies.T
                store[:, to_row, :, to_column] = store[:, from_row, :, from_column]
            after.release()

            def read(index: int, block: Block) -> tuple[Tensor, Tensor]:
                both, seen = store[:, block.rows, :, : block.width], forward.columns[index]
                both = both if seen is None else both.index_select(3, seen)
                return both[0], both[1]

            return read

        return forward.run(self.body, source, wanted)

    def _store(self, layer: int, key: Tensor, width: int) -> Tensor:
        old = self.layers.get(layer)
        if old is not None and old.shape[3] >= width:
            return old
        store = key.new_zeros(2, len(self.forest.row_nodes), key.shape[1], width + width // 8 + 32, key.shape[2])
        if old is not None:
            store[:, :, :, : old.shape[3]] = old
        self.layers[layer] = store
        return store
