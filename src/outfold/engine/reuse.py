"""How the layers of one pass write to the table of `products`, or read from it."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar

import torch
from torch import Tensor

MISSING = -2  # the row of a node that was not kept
Multiply = Callable[[Tensor | slice], Tensor]  # gives a layer's outputs for some rows of its input

KEEP: ContextVar[Keeper | None] = ContextVar("keep", default=None)
RECALL: ContextVar[Recaller | None] = ContextVar("recall", default=None)


class Keeper:
    """Takes outputs [nodes, width], of which the first go to these rows."""

    def __init__(self, columns: dict[Hashable, Tensor], first: int, last: int) -> None:
        self.columns, self.first, self.count = columns, first, last - first

    def wants(self, key: Hashable) -> bool:
        return key in self.columns

    def keep(self, key: Hashable, outputs: Tensor, start: int = 0) -> None:
        """`start` is the place in the pass of the first of these outputs."""
        if (count := min(len(outputs), self.count - start)) > 0:
            fitting = outputs if count == len(outputs) else outputs[:count]
            self.columns[key].narrow(0, self.first + start, count).copy_(fitting)


class Recaller:
    """`found` has the row of each node of the pass."""

    def __init__(self, columns: dict[Hashable, Tensor], found: list[int]) -> None:
        self.columns, self.found, rows = columns, found, torch.tensor(found)
        self.missing, self.rows = (rows == MISSING).nonzero()[:, 0], rows.clamp(min=0)

    def product(self, key: Hashable, multiply: Multiply) -> Tensor:
        if key not in self.columns:
            return multiply(slice(None))
        outputs = self.columns[key].index_select(0, self.rows)
        return outputs.index_copy_(0, self.missing, multiply(self.missing)) if len(self.missing) else outputs

    def has(self, key: Hashable, nodes: slice) -> bool:
        return key in self.columns and MISSING not in self.found[nodes]

    def read(self, key: Hashable, nodes: slice) -> Tensor:
        return self.columns[key].index_select(0, self.rows[nodes])
