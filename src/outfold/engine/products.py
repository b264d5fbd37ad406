"""What the linear layers gave in sampling, kept so that the update on those episodes need not multiply again.

A product depends only on the adapter and on the tokens up to its own, so it is found by those.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from outfold.engine.forest import ROOT, Edge
from outfold.engine.linear import KEEP, RECALL, LoraLinear, Multiply

MISSING = -2


class Products:
    """A table with a row for each node, in the order of computing. Nodes that come once it is full are not kept."""

    def __init__(self, body: Any, dtype: torch.dtype, most_bytes: int) -> None:
        # The last MLP and the recurrent layers see only some of the nodes, or see them in another order.
        parts = [getattr(layer, "self_attn", None) for layer in body.layers] + [layer.mlp for layer in body.layers[:-1]]
        layers = [each for part in filter(None, parts) for each in part.modules() if isinstance(each, LoraLinear)]
        widths = [layer.out_features for layer in layers]
        self.capacity = most_bytes // (sum(widths) * dtype.itemsize)
        self.table = torch.empty(self.capacity, sum(widths), dtype=dtype)  # takes memory only as it is written
        self.columns = dict(zip(layers, self.table.split(widths, dim=1), strict=True))
        self.clear(torch.zeros(0))

    def clear(self, weights: Tensor) -> None:
        """Start anew, for an adapter with these weights. The table stays, as fresh pages are slow to write."""
        self.weights = weights.clone()
        self.rows: dict[Edge, int] = {}  # by the parent's row and the token
        self.used = 0

    def are_of(self, weights: Tensor) -> bool:
        return torch.equal(self.weights, weights)

    @contextmanager
    def keeping(self, start: int, end: int) -> Iterator[None]:
        """Around a pass over this range of the nodes that will next be entered."""
        first, last = self.used + start, min(self.used + end, self.capacity)

        def keep(layer: LoraLinear, outputs: Tensor) -> None:
            if layer in self.columns:
                self.columns[layer][first:last] = outputs[0, : last - first]

        with KEEP.set(keep if first < last else None):
            yield

    def enter(self, edges: Sequence[Edge], rows: list[int]) -> None:
        """Make a forest's newest nodes findable. `rows` has those of its earlier nodes, and is extended."""
        for parent, token in edges[len(rows) : len(rows) + self.capacity - self.used]:
            rows.append(self.rows.setdefault((ROOT if parent == ROOT else rows[parent], token), self.used))
            self.used += 1

    @contextmanager
    def recalling(self, edges: Sequence[Edge], count: int) -> Iterator[None]:
        """Around a pass with gradient over the last `count` nodes of a forest."""
        found: list[int] = []
        for parent, token in edges:
            found.append(self.rows.get((ROOT if parent == ROOT else found[parent], token), MISSING))
        rows = torch.tensor(found[-count:])
        missing, rows = (rows == MISSING).nonzero()[:, 0], rows.clamp(min=0)

        def recall(layer: LoraLinear, multiply: Multiply) -> Tensor:
            if layer not in self.columns:
                return multiply(slice(None))
            outputs = self.columns[layer].index_select(0, rows)
            return outputs.index_copy_(0, missing, multiply(missing)) if len(missing) else outputs

        # Merging a few kept rows with many new ones costs more than it saves.
        with RECALL.set(recall if 4 * len(missing) < 3 * count else None):
            yield
