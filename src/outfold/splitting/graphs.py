"""Pairs of numbered things, as arrays and as graphs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array
from scipy.sparse.csgraph import connected_components

Array = NDArray[Any]


def pairs_of(pairs: Iterable[tuple[int, int]]) -> Array:
    """An array of shape (pairs, 2)."""
    return np.fromiter(pairs, dtype=np.dtype((np.int64, 2)))


def distinct_pairs(size: int, pairs: Array) -> Array:
    """Each pair of two different nodes once, the lower first, in order."""
    low, high = pairs.min(axis=1).astype(np.int64), pairs.max(axis=1)
    return np.column_stack(np.divmod(np.unique((low * size + high)[low != high]), size))


def graph_of(size: int, pairs: Array) -> csr_array:
    """A symmetric graph without loops. An edge weighs as much as the number of pairs that give it."""
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    one_way = coo_array((np.ones(len(pairs), np.int64), (pairs[:, 0], pairs[:, 1])), shape=(size, size)).tocsr()
    return one_way + one_way.T


def components(size: int, pairs: Array) -> Array:
    """For each node, the number of its connected component."""
    return connected_components(graph_of(size, pairs), directed=False)[1]
