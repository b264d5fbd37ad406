"""Deal weighted nodes into folds: balanced first, and then with as few edges cut as can be found.

Connected components are dealt whole if that balances. Otherwise METIS cuts the graph, and single moves mend the
balance, which METIS does not guarantee.
"""

import heapq
from random import Random

import numpy as np
import pymetis
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from outfold.seeds import derive_seed
from outfold.splitting.graphs import Array

TOLERANCE = 0.1  # how far a fold may be from an even share
MOST_TRIES = 12
EFFORT = 200_000  # tries times the size of the graph
SWEEPS = 4


def partition(weights: Array, graph: csr_array, count: int, seed: int) -> Array:
    """The fold of each node. There must be at least `count` nodes, and then no fold is empty."""
    random = Random(derive_seed(seed, "partition"))
    weights = _capped(weights, count)
    share = weights.sum() / count
    tries = int(np.clip(EFFORT // (len(weights) + graph.nnz), 1, MOST_TRIES))
    edges = graph.tocoo()

    def faults(folds: Array) -> tuple[int, float, int]:
        loads = np.bincount(folds, weights, count)
        cut = edges.data[folds[edges.row] != folds[edges.col]].sum()
        return int((loads == 0).sum()), round(sum(_excess(load, share) for load in loads), 6), int(cut)

    component = connected_components(graph, directed=False)[1]
    found = []
    # Dealing strictly by weight balances best, but would give every seed the same split.
    for noise in [0.5] * tries + [1e-9]:
        found.append(_deal(np.bincount(component, weights), count, noise, random)[component])
        if not any(faults(found[-1])):
            return found[-1]
    starts = [_deal(weights, count, 1e-9, random)]
    if graph.nnz:
        starts += [_cut(weights, graph, count, random) for _ in range(tries)]
    return min(found + [_improve(folds, weights, graph, count) for folds in starts], key=faults)


def _capped(weights: Array, count: int) -> Array:
    """A node heavier than a fold counts as one full fold, so that the other folds share the rest evenly."""
    rest = int(weights.sum())
    for heaviest in np.sort(weights)[::-1][: count - 1].tolist():
        if heaviest * count <= rest:
            break
        rest, count = rest - heaviest, count - 1
    return np.minimum(weights, -(-rest // count))


def _excess(load: float, share: float) -> float:
    return max(abs(load - share) - TOLERANCE * share, 0.0)


def _deal(weights: Array, count: int, noise: float, random: Random) -> Array:
    """Each node to the lightest fold, roughly the heaviest first."""
    blurred = weights * np.array([1 + noise * (2 * random.random() - 1) for _ in weights])
    folds = np.empty(len(weights), np.int64)
    loads = [(0, fold) for fold in range(count)]
    for node in np.argsort(-blurred, kind="stable").tolist():
        load, folds[node] = loads[0]
        heapq.heapreplace(loads, (load + int(weights[node]), loads[0][1]))
    return folds


def _cut(weights: Array, graph: csr_array, count: int, random: Random) -> Array:
    """Halve again and again. Asked for more parts at once, METIS prints to stdout whenever one comes out empty."""
    folds = np.zeros(len(weights), np.int64)
    slack = int(950 * TOLERANCE / (count - 1).bit_length())  # in thousandths, for each halving
    pending = [(np.array(random.sample(range(len(weights)), len(weights))), 0, count)]
    while pending:
        nodes, first, parts = pending.pop()
        if parts == 1 or len(nodes) <= parts:
            folds[nodes] = first + np.arange(len(nodes)) % parts
            continue
        left, within = parts // 2, graph[nodes][:, nodes]
        _, sides = pymetis.part_graph(
            2,
            pymetis.CSRAdjacency(within.indptr.astype(np.int64), within.indices.astype(np.int64)),
            vweights=weights[nodes],
            eweights=within.data if within.nnz else None,
            tpwgts=[left / parts, 1 - left / parts],
            recursive=True,
            options=pymetis.Options(seed=random.randrange(2**31), ufactor=slack),
        )
        right = np.asarray(sides, bool)
        pending += [(nodes[~right], first, left), (nodes[right], first + left, parts - left)]
    return folds


def _improve(folds: Array, weights: Array, graph: csr_array, count: int) -> Array:
    """Move single nodes, the most promising first, where that mends the balance, or keeps it and cuts less."""
    share = weights.sum() / count
    loads = np.bincount(folds, weights, count).tolist()
    for _ in range(SWEEPS):
        pulls = graph @ np.eye(count)[folds]  # (nodes, folds): the weight of a node's edges into each fold
        at_home = np.arange(len(folds)), folds
        gains = -pulls[at_home]
        pulls[at_home] = 0
        gains += pulls.max(axis=1)
        moved = False
        for node in np.argsort(-gains / weights, kind="stable").tolist():
            if gains[node] <= 0 and not any(_excess(load, share) for load in loads):
                break
            home, weight = int(folds[node]), int(weights[node])
            if loads[home] == weight:
                continue
            row = slice(graph.indptr[node], graph.indptr[node + 1])
            pull = np.bincount(folds[graph.indices[row]], graph.data[row], count).tolist()
            leaving = _excess(loads[home], share) - _excess(loads[home] - weight, share)
            mended, gain, fold = max(
                (round(leaving + _excess(load, share) - _excess(load + weight, share), 6), pull[to] - pull[home], to)
                for to, load in enumerate(loads)
                if to != home
            )
            if (mended, gain) > (0, 0):
                folds[node], moved = fold, True
                loads[home] -= weight
                loads[fold] += weight
        if not moved:
            break
    return folds
