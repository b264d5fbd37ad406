"""What the linear layers and attention gave in sampling, kept so that the update need not multiply again.

A product depends only on the adapter and on the tokens up to its own, so it is found by those.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from outfold.engine.attention import kept_as
from outfold.engine.forest import ROOT, Edge
from outfold.engine.linear import LoraLinear
from outfold.engine.reuse import KEEP, MISSING, RECALL, Keeper, Recaller


def widths_of(body: Any, dtype: torch.dtype) -> dict[Hashable, int]:
    """The numbers kept for a node, by what gave them."""
    attending = [layer.self_attn for layer in body.layers if hasattr(layer, "self_attn")]
    # The last MLP and the recurrent layers see only some of the nodes, or see them in another order.
    parts = attending + [layer.mlp for layer in body.layers[:-1]]
    linear = (each for part in parts for each in part.modules() if isinstance(each, LoraLinear))
    widths: dict[Hashable, int] = {layer: layer.out_features for layer in linear}
    if dtype == torch.float32:  # 16 bits are too few for the sums
        for part in attending:
            output, log_sums = kept_as(part.layer_idx)
            widths |= {output: part.o_proj.in_features, log_sums: body.config.num_attention_heads}
    return widths


class Products:
    """A table with a row for each node, in the order of computing. Nodes that come once it is full are not kept."""

    def __init__(self, body: Any, dtype: torch.dtype, most_bytes: int) -> None:
        widths = widths_of(body, dtype)
        self.capacity = most_bytes // (sum(widths.values()) * dtype.itemsize)
        self.table = torch.empty(self.capacity * sum(widths.values()), dtype=dtype)  # takes memory as it is written
        parts = self.table.split([self.capacity * width for width in widths.values()])
        self.columns = {key: part.view(self.capacity, widths[key]) for key, part in zip(widths, parts, strict=True)}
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
        with KEEP.set(Keeper(self.columns, first, last) if first < last else None):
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
        recaller = Recaller(self.columns, found[-count:])
        # Merging a few kept rows with many new ones costs more than it saves.
        with RECALL.set(recaller if 4 * len(recaller.missing) < 3 * count else None):
            yield
