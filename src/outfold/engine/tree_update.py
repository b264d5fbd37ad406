"""The forward passes of an update over a prefix tree, with gradient."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from outfold.engine.forest import Chunk, Forest
from outfold.engine.products import Products
from outfold.engine.recurrent import Scan, States
from outfold.engine.trace import Trace
from outfold.engine.tree import Pass, number_nodes


class Stem:
    """The tokens that all traces of an update begin with, such as the instructions.

    They are computed once. Micro-batches read `lent`, a copy of their keys and values, whose summed gradient is then
    passed on through `states`.
    """

    def __init__(self, body: nn.Module, device: torch.device, products: Products | None, ids: list[int]) -> None:
        self.ids = ids
        self.states: list[Tensor] = []  # by layer, [key or value, nodes, heads, size]
        if ids:
            forest = Forest([0])
            chunk, paths = forest.grow([(0, ids)])
            _run_whole(body, device, products, forest, chunk, paths, np.zeros(0, np.int64), self._keep)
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
    stem: Stem, products: Products | None, body: nn.Module, device: torch.device, groups: Sequence[Sequence[Trace]]
) -> tuple[Tensor, list[list[int]]]:
    """Final hidden states with gradient, and for each trace the state before each of its picks."""
    traces, skipped = [trace for group in groups for trace in group], len(stem.ids)
    forest = Forest([row for row, group in enumerate(groups) for _ in group])
    forest.grow([(at, stem.ids) for at in range(len(traces))])
    chunk, outputs = forest.grow(list(enumerate(trace.context[skipped:] for trace in traces)))
    picked = zip(traces, outputs, strict=True)
    wanted, states = number_nodes(
        [[nodes[pick.position - 1 - skipped] for pick in trace.picks] for trace, nodes in picked]
    )
    return _run_whole(body, device, products, forest, chunk, outputs, wanted, stem.before), states


def _run_whole(
    body: nn.Module,
    device: torch.device,
    products: Products | None,
    forest: Forest,
    chunk: Chunk,
    paths: list[list[int]],
    wanted: np.ndarray,
    of_all_nodes: Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]],
) -> Tensor:
    """A pass with no cache. Given a layer and the chunk's keys and values, `of_all_nodes` gives the forest's."""
    blocks = list(forest.blocks(chunk, device.type))
    forward = Pass(chunk, blocks, wanted, device)
    table = np.zeros((len(forest.row_nodes), forest.width), np.int64)
    for row, held in enumerate(forest.row_nodes):
        table[row, : len(held)] = held
    nodes = [
        table[block.rows, : block.width][:, slice(None) if block.columns is None else block.columns] for block in blocks
    ]
    gathered = forward.tensor(np.concatenate(nodes, axis=None))

    def gather(states: Tensor) -> Iterator[Tensor]:
        """For all blocks at once, since each one's own gradient would be as large as the forest's."""
        parts = states.index_select(0, gathered).split([some.size for some in nodes])
        return (part.unflatten(0, some.shape).transpose(1, 2) for part, some in zip(parts, nodes, strict=True))

    def source(layer: int, key: Tensor, value: Tensor) -> Iterator[tuple[Tensor, ...]]:
        return zip(*map(gather, of_all_nodes(layer, key, value)), strict=True)

    scan = cache(lambda: Scan.along(dict(enumerate(paths)), len(chunk.tokens), device))

    def recur(mixer: Any, hidden: Tensor) -> Tensor:
        return scan().run(States(len(paths)), mixer, hidden)

    with products.recalling(forest.edges, len(chunk.tokens)) if products else nullcontext():
        return forward.run(body, source, recur)
