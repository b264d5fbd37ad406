"""The forward passes of sampling over a prefix tree, with a cache."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from math import ceil
from threading import Semaphore
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outfold.engine import sparse_attention
from outfold.engine.attention import BlockAttention
from outfold.engine.forest import Chunk, Forest
from outfold.engine.graphs import Recorder, Recording
from outfold.engine.lanes import in_lanes
from outfold.engine.memory import Heap
from outfold.engine.products import Products
from outfold.engine.recurrent import Scan, States, mixers
from outfold.engine.tree import Pass, number_nodes

LANE_TOKENS = 128  # a shorter pass mostly reads the weights, which every lane would do again
STEPS_BEFORE_RECORDING = 3  # a recording costs two passes, which a turn that is about to end would not repay
RECORDED_STEPS = 96  # the fewest that fit before the cache grows, and is recorded anew
ALIGNMENT = 16  # CUDA's attention copies a mask whose rows are not aligned
RECORDED_ROWS = 8  # the fewest that a recurrent layer is recorded with
FEEDS_BEFORE_SEPARATING = 64  # it copies the cache, which only long decoding repays
Hook = Callable[[], object]


class TreeCache:
    """Keys, values and recurrent states of a batch of episodes. It lives across their turns, and ends with them."""

    takes_chunks = True

    def __init__(
        self,
        body: Any,
        heap: Heap,
        device: torch.device,
        rows: Sequence[int],
        chunk_tokens: int,
        lanes: int,
        recorder: Recorder | None,
        products: Products | None,
    ) -> None:
        self.body, self.heap, self.device, self.chunk_tokens, self.lanes = body, heap, device, chunk_tokens, lanes
        self.forest, self.group_size = Forest(rows), max(Counter(rows).values())
        self.layers: dict[int, Tensor] = {}  # [key or value, rows, heads, capacity, size]
        self.states = States(len(rows)) if mixers(body) else None
        self.takes_drafts = self.states is None  # a recurrent state cannot be rewound
        self.capacity, self.single_steps, self.recorded_rows, self.feeds = 0, 0, 0, 0
        self.recorder, self.replays = recorder, recorder is not None
        # On a GPU, memory is dearer than the masked columns. Sparse attention skips them where it applies.
        self.separates = recorder is None and not sparse_attention.takes(body.dtype, self.group_size)
        self.recording: Recording | None = None
        self.products, self.product_rows = products, list[int]()

    @torch.inference_mode()
    def feed(self, sequences: Sequence[tuple[int, list[int]]], keep: Sequence[int]) -> tuple[Tensor, list[list[int]]]:
        """Compute what is new in each sequence. Returns hidden states, and which belong to its last `keep` tokens."""
        self.feeds += 1
        if self.separates and self.feeds > FEEDS_BEFORE_SEPARATING and self.forest.has_diverged:
            self._separate()
        feeds = [(index, ids[len(self.forest.paths[index]) :]) for index, ids in sequences]
        chunk, outputs = self.forest.grow(feeds)
        wanted, states = number_nodes([nodes[-count:] for nodes, count in zip(outputs, keep, strict=True)])
        if (width := self.forest.width) >= self.capacity:  # one column is kept spare
            self._move(width + self.capacity // 8, lambda store: store)
        single = bool(self.layers) and not chunk.copies and all(len(tokens) == 1 for _, tokens in feeds)
        self.single_steps = single * (self.single_steps + 1)
        paths = {index: nodes for (index, _), nodes in zip(feeds, outputs, strict=True)}
        if self.recorder and single and (self.recording or self.single_steps >= STEPS_BEFORE_RECORDING):
            return self._replay(chunk, paths, wanted, self.recorder), states
        hidden = self._in_passes(chunk, paths, wanted)
        if self.products:
            self.products.enter(self.forest.edges, self.product_rows)
        return hidden, states

    def _separate(self) -> None:
        rows, columns = map(torch.as_tensor, self.forest.separate())
        self._move(self.forest.width, lambda store: store[:, rows, :, columns].permute(2, 0, 3, 1, 4))

    def _move(self, width: int, part: Callable[[Tensor], Tensor]) -> None:
        """Move a part of each store to a new one. In a pass, one lane would clear the pages while the others waited."""
        room = RECORDED_STEPS * self.group_size if self.replays else 32
        self.capacity, self.recording = ALIGNMENT * ceil((width + room) / ALIGNMENT), None
        for layer, store in self.layers.items():
            self.heap.tidy()
            self.layers[layer], held = self._new_store(store[0, 0, :, 0]), part(store)
            self.layers[layer][:, :, :, : held.shape[3]] = held

    def _in_passes(self, chunk: Chunk, paths: Mapping[int, list[int]], wanted: np.ndarray) -> Tensor:
        size = len(chunk.tokens)
        lanes = self.lanes if min(size, self.chunk_tokens) >= self.lanes * LANE_TOKENS else 1
        passes = lanes * ceil(size / self.chunk_tokens)
        bounds = list(pairwise(size * at // passes for at in range(passes + 1)))
        # A pass reads the keys of those before it, so it enters a layer only when the last has stored its own there.
        layers = len(self.body.layers)
        stored = [Semaphore(layers), *(Semaphore(0) for _ in bounds)]

        @torch.inference_mode()  # each lane has a mode of its own
        def run(at: int) -> Tensor:
            start, end = bounds[at]
            try:
                part, some = chunk.part(start, end), wanted[(start <= wanted) & (wanted < end)] - start
                forward = Pass(part, self.forest.blocks(part, self.device.type), some, self.device)
                scan = Scan.along(_between(paths, start, end), end - start, self.device) if self.states else None
                with self.products.keeping(start, end) if self.products else nullcontext():
                    return self._run(forward, scan, stored[at].acquire, stored[at + 1].release)
            finally:
                stored[at + 1].release(layers)  # so that a failure leaves none waiting

        return torch.cat(list(in_lanes(run, range(passes), lanes)))

    def rewind(self, sequence: int, length: int) -> None:
        self.forest.rewind(sequence, length)

    def _replay(self, chunk: Chunk, paths: Mapping[int, list[int]], wanted: np.ndarray, recorder: Recorder) -> Tensor:
        """A pass of one token a sequence. All have one shape until the cache grows, and so one recording serves."""
        grid, block, slots = self.forest.grid(chunk, self.group_size, self.capacity)
        forward = Pass(grid, [block], block.unpadded, self.device)
        # Recurrent states are large, so their rows are recorded anew whenever half of them have finished.
        rows = min(len(self.forest.rows), max(RECORDED_ROWS, 1 << (len(paths) - 1).bit_length())) if self.states else 0

        def scan(moving: Mapping[int, int]) -> Scan | None:
            return Scan.fixed(moving, rows, len(grid.tokens), self.states, self.device) if self.states else None

        def inputs(scan: Scan | None) -> list[Tensor]:
            return [forward.nodes, forward.wanted, forward.attentions[0].distance, *(scan.inputs if scan else ())]

        if self.recording is None or rows != self.recorded_rows:
            idle = scan({})  # recording runs the pass, which must move no state on
            self.recording = recorder.record(partial(self._run, forward, idle), inputs(idle))
            self.recorded_rows = rows
        hidden = self.recording(inputs(scan({index: slots[node] for index, (node,) in paths.items()})))
        return hidden.index_select(0, forward.tensor(slots[wanted]))

    def _run(self, forward: Pass, scan: Scan | None, before: Hook = lambda: None, after: Hook = lambda: None) -> Tensor:
        """`before` and `after` are called around each layer's write."""
        rows, columns = forward.nodes[2:]

        def source(layer: int, key: Tensor, value: Tensor) -> Iterator[Tensor]:
            before()
            if layer not in self.layers:
                self.layers[layer] = self._new_store(key[0])
            keys, values = store = self.layers[layer]
            keys[rows, :, columns], values[rows, :, columns] = key, value
            if len(forward.copies):
                _, to_row, to_column, from_row, from_column = forward.copies.T
                store[:, to_row, :, to_column] = store[:, from_row, :, from_column]
            after()
            return (_seen_by(attention, store) for attention in forward.attentions)

        def recur(mixer: Any, hidden: Tensor) -> Tensor:
            assert scan and self.states
            before()
            output = scan.run(self.states, mixer, hidden)
            after()
            return output

        return forward.run(self.body, source, recur)

    def _new_store(self, key: Tensor) -> Tensor:
        """For keys like this one, at the present capacity."""
        return key.new_zeros(2, len(self.forest.row_nodes), key.shape[0], self.capacity, key.shape[1])


def _seen_by(attention: BlockAttention, store: Tensor) -> Tensor:
    both = store[:, attention.block.rows, :, : attention.block.width]
    return both if attention.columns is None else both.index_select(3, attention.columns)


def _between(paths: Mapping[int, list[int]], start: int, end: int) -> dict[int, list[int]]:
    """The parts of the paths that lie in this range of nodes, numbered from its start."""
    return {
        index: [node - start for node in nodes[bisect_left(nodes, start) : bisect_left(nodes, end)]]
        for index, nodes in paths.items()
    }
