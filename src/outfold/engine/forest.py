"""Lays sequences out as a prefix tree, so that a token shared by several of them is computed once.

Each distinct (prefix, token) is a node, and the model sees nodes packed end to end with no padding. For attention,
the sequences of a group share a row of key and value columns, and a mask shows each node its ancestors only. A node
that several rows need, such as one of the system prompt, is computed in its home row and copied to the others.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import isqrt

import numpy as np

ROOT = -1  # the parent of a first token
Edge = tuple[int, int]  # a node's parent, and its token
UNSEEN = np.iinfo(np.int32).max
CALL_COST = {"cpu": 3_000, "cuda": 300_000}  # of one more attention call, in query-key pairs


@dataclass(slots=True)
class Chunk:
    """The new nodes of one forward pass, in row order."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    sequences: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    columns: list[int] = field(default_factory=list)
    # The last node before the copy, then: to row, to column, from row, from column.
    copies: list[tuple[int, int, int, int, int]] = field(default_factory=list)

    def part(self, start: int, end: int) -> Chunk:
        """Some of the nodes, as a pass of their own. It needs the keys and values of those before it."""
        lists = (self.tokens, self.positions, self.sequences, self.rows, self.columns)
        tokens, positions, sequences, rows, columns = (each[start:end] for each in lists)
        copies = [copy for copy in self.copies if start <= copy[0] < end]
        return Chunk(tokens, positions, sequences, rows, columns, copies)


@dataclass(slots=True)
class Block:
    """Neighbouring rows whose attention is one call, padded to the same number of queries."""

    rows: slice
    nodes: slice
    width: int  # columns in use
    padded: np.ndarray  # [rows, queries]: the node in each query slot
    unpadded: np.ndarray  # [nodes]: the flat query slot of each node
    columns: np.ndarray | None  # those that some query sees, if many are seen by none
    distance: np.ndarray  # [rows, queries, columns]: how far back each column lies; negative if it is no ancestor


class Forest:
    def __init__(self, rows: Sequence[int]) -> None:
        """`rows` gives the row of each sequence, counting up from 0."""
        self.rows = rows
        self.homes: list[tuple[int, int]] = []  # by node; read only in the pass that makes it
        self.edges: list[Edge] = []  # by node
        self.row_nodes: list[list[int]] = [[] for _ in range(rows[-1] + 1)]  # by row and column
        self.paths: list[list[int]] = [[] for _ in rows]  # the columns of each sequence
        self.depths = np.full((len(rows), 0), UNSEEN, np.int32)  # the position of a column within a sequence

    @property
    def width(self) -> int:
        return max(map(len, self.row_nodes))

    def grow(self, feeds: Sequence[tuple[int, list[int]]]) -> tuple[Chunk, list[list[int]]]:
        """Extend sequences, given in order, by their tokens.

        Returns the new nodes and, for each token fed, the index of its node among them.
        """
        first_node = len(self.homes)
        children: dict[Edge, int] = {}
        placed: dict[tuple[int, int], int] = {}
        chunk, outputs = Chunk(), []
        for sequence, tokens in feeds:
            row, path = self.rows[sequence], self.paths[sequence]
            row_nodes = self.row_nodes[row]
            node = row_nodes[path[-1]] if path else ROOT
            nodes = []
            for token in tokens:
                node = children.setdefault(edge := (node, token), len(self.homes))
                column = placed.setdefault((row, node), len(row_nodes))
                if node == len(self.homes):
                    self.homes.append((row, column))
                    self.edges.append(edge)
                    chunk.tokens.append(token)
                    chunk.positions.append(len(path))
                    chunk.sequences.append(sequence)
                    chunk.rows.append(row)
                    chunk.columns.append(column)
                elif column == len(row_nodes):
                    chunk.copies.append((len(chunk.tokens) - 1, row, column, *self.homes[node]))
                if column == len(row_nodes):
                    row_nodes.append(node)
                path.append(column)
                nodes.append(node - first_node)
            outputs.append(nodes)
        if (missing := self.width - self.depths.shape[1]) > 0:
            self.depths = np.pad(self.depths, ((0, 0), (0, missing + 64)), constant_values=UNSEEN)
        for sequence, tokens in feeds:
            path = self.paths[sequence]
            start = len(path) - len(tokens)
            self.depths[sequence, path[start:]] = range(start, len(path))
        return chunk, outputs

    def rewind(self, sequence: int, length: int) -> None:
        """Forget a sequence's tokens past `length`."""
        path = self.paths[sequence]
        if length < len(path):
            self.depths[sequence, path[length:]] = UNSEEN
            del path[length:]

    @property
    def has_diverged(self) -> bool:
        """Whether sequences see under 40% of their rows, and `separate` would not double the columns."""
        growth = min(2, 0.4 * len(self.rows) / len(self.row_nodes))
        return sum(map(len, self.paths)) < growth * sum(map(len, self.row_nodes))

    def separate(self) -> tuple[np.ndarray, np.ndarray]:
        """Give each sequence a row of its own. Returns the old row and column of each new one, padded with any."""
        rows, paths = self.rows, self.paths
        self.row_nodes = [[self.row_nodes[row][at] for at in path] for row, path in zip(rows, paths, strict=True)]
        self.rows, self.paths = range(len(rows)), [list(range(len(path))) for path in paths]
        columns, self.depths = np.zeros((len(rows), self.width), np.int64), np.full_like(self.depths, UNSEEN)
        for sequence, path in enumerate(paths):
            columns[sequence, : len(path)], self.depths[sequence, : len(path)] = path, self.paths[sequence]
        return np.array(rows)[:, None], columns

    def blocks(self, chunk: Chunk, device: str) -> Iterator[Block]:
        """Split a pass into attention calls.

        A long row goes in pieces, each of which skips the later columns and those of other branches.
        """
        call_cost = CALL_COST[device]
        _, firsts, sizes = np.unique(chunk.rows, return_index=True, return_counts=True)
        pieces = np.maximum(sizes // (2 * isqrt(call_cost)), 1)
        starts = np.array(
            [first + size * at // n for first, size, n in zip(firsts, sizes, pieces, strict=True) for at in range(n)]
        )
        rows, counts = np.array(chunk.rows)[starts], np.diff(starts, append=len(chunk.rows))
        widths = np.maximum.reduceat(chunk.columns, starts) + 1
        sequences, positions = np.array(chunk.sequences), np.array(chunk.positions, np.int32)
        for first, last in _runs(rows.tolist(), counts.tolist(), widths.tolist(), call_cost):
            part = slice(first, last + 1)
            queries, width = int(counts[part].max()), int(widths[part].max())
            nodes = slice(int(starts[first]), int(starts[last] + counts[last]))
            offsets = (rows[part] - rows[first]) * queries - starts[part]
            unpadded = np.arange(nodes.start, nodes.stop) + np.repeat(offsets, counts[part])
            # Spare slots repeat a real query, so that no mask row is empty. Their output is dropped.
            padded = np.full((rows[last] - rows[first] + 1, queries), nodes.start)
            padded.flat[unpadded] = np.arange(nodes.start, nodes.stop)
            distance = positions[padded][..., None] - self.depths[sequences[padded], :width]
            seen = np.flatnonzero((distance >= 0).any(axis=(0, 1))) if first == last and queries > 16 else None
            columns = seen if seen is not None and len(seen) < 0.85 * width else None
            distance = distance if columns is None else distance[..., columns]
            yield Block(slice(int(rows[first]), int(rows[last]) + 1), nodes, width, padded, unpadded, columns, distance)

    def grid(self, chunk: Chunk, queries: int, width: int) -> tuple[Chunk, Block, np.ndarray]:
        """The chunk in a shape that does not depend on it, with `queries` slots in every row, and each node's slot.

        A spare slot sees the first column, and writes to the last, which must be unused.
        """
        rows, used = np.array(chunk.rows), self.width
        slots = rows * queries + np.arange(len(rows)) - rows.searchsorted(rows)
        every = np.arange(len(self.row_nodes) * queries)
        nodes = np.zeros((5, len(every)), np.int64)
        nodes[3], nodes[4] = every // queries, width - 1
        nodes[:, slots] = [chunk.tokens, chunk.positions, chunk.sequences, chunk.rows, chunk.columns]
        distance = np.full((len(every), width), -1, np.int32)
        distance[:, 0] = 0
        distance[slots, :used] = np.array(chunk.positions, np.int32)[:, None] - self.depths[chunk.sequences, :used]
        padded, by_row = every.reshape(-1, queries), distance.reshape(-1, queries, width)
        block = Block(slice(len(padded)), slice(0, len(every)), width, padded, every, None, by_row)
        tokens, positions, sequences, slot_rows, columns = nodes.tolist()
        return Chunk(tokens, positions, sequences, slot_rows, columns), block, slots


def _runs(rows: list[int], queries: list[int], widths: list[int], call_cost: int) -> Iterator[tuple[int, int]]:
    """Greedily join neighbouring rows while their padding costs less than another call."""

    def cost(row_count: int, query_count: int, width: int) -> int:
        return row_count * (query_count + 4) * width  # reading a key costs about as much as four queries of it

    first, most, widest = 0, queries[0], widths[0]
    for index in range(1, len(rows)):
        apart = cost(rows[index - 1] - rows[first] + 1, most, widest) + cost(1, queries[index], widths[index])
        most, widest = max(most, queries[index]), max(widest, widths[index])
        if rows[index] == rows[index - 1] or cost(rows[index] - rows[first] + 1, most, widest) > apart + call_cost:
            yield first, index - 1
            first, most, widest = index, queries[index], widths[index]
    yield first, len(rows) - 1
