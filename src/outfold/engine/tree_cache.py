"""The forward passes of sampling over a prefix tree, with a cache."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from math import ceil
from threading import Semaphore
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outfold.engine.forest import Block, Chunk, Forest
from outfold.engine.lanes import in_lanes
from outfold.engine.tree import Pass, number_nodes

LANE_TOKENS = 128  # a shorter pass mostly reads the weights, which every lane would do again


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
        wanted, states = number_nodes([nodes[-count:] for nodes, count in zip(outputs, keep, strict=True)])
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
        forward = Pass(self.forest, chunk, self.device)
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
