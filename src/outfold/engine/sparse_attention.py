"""Attention that visits only the columns a query sees, for decoding episodes that share a row and have diverged."""

import warnings

import torch
from torch import Tensor
from torch.nn import functional

FEWEST_COLUMNS, MOST_QUERIES = 512, 16
MOST_SEEN = 0.35  # of the columns; past it, the dense kernel is faster

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta state")


def takes(dtype: torch.dtype, queries: int) -> bool:
    return dtype == torch.float32 and queries <= MOST_QUERIES


def suits(hidden: Tensor, key: Tensor) -> bool:
    """`hidden` is [rows, queries, columns]. The kernels are for a CPU and float32, and we use them for no gradient."""
    _, queries, width = hidden.shape
    if not key.is_cpu or not takes(key.dtype, queries) or torch.is_grad_enabled():
        return False
    if key.stride(2) != key.shape[3] or key.stride(0) != key.shape[1] * key.stride(1):  # not as the cache has them
        return False
    return width >= FEWEST_COLUMNS and _most_seen(hidden) < MOST_SEEN * width


def _most_seen(hidden: Tensor) -> int:
    return hidden.shape[2] - int(hidden.sum(2).min())


def _flat(states: Tensor) -> Tensor:
    """[rows, heads, columns, size] of the cache as one matrix, which takes in the spare columns between its parts."""
    rows, heads, width, size = states.shape
    capacity = states.stride(1) // size
    return states.as_strided(((rows * heads - 1) * capacity + width, size), (size, 1))


class SparseAttention:
    """It serves every layer whose keys are laid out like `key`. `shared` query heads read each key head."""

    def __init__(self, hidden: Tensor, key: Tensor, shared: int) -> None:
        rows, heads, _, size = key.shape
        # Hidden columns pad the lists to one length.
        columns = hidden.argsort(dim=2, stable=True)[..., : _most_seen(hidden)].sort().values
        mask = torch.zeros(columns.shape).masked_fill_(hidden.gather(2, columns), -torch.inf)
        firsts = torch.arange(rows * heads).view(rows, heads, 1, 1) * (key.stride(1) // size)
        self.seen = (firsts + columns.repeat_interleave(shared, dim=1)[:, None]).flatten(0, 2)
        self.mask = torch.sparse_csr_tensor(
            torch.arange(len(self.seen) + 1) * columns.shape[2],
            self.seen.flatten(),
            mask.repeat_interleave(shared, dim=1).repeat_interleave(heads, dim=0).flatten(),
            (len(self.seen), len(_flat(key))),
            check_invariants=False,
        )

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, with_log_sums: bool
    ) -> tuple[Tensor, ...]:
        """The output and, if asked for, the logarithm of each softmax's denominator."""
        scores = torch.sparse.sampled_addmm(self.mask, query.flatten(0, 2), _flat(key).T, alpha=scale).values()
        scores = scores.view_as(self.seen)
        weights = scores.softmax(1)
        output = functional.embedding_bag(self.seen, _flat(value), mode="sum", per_sample_weights=weights)
        if not with_log_sums:
            return (output.view(query.shape),)
        log_sums = scores.amax(1) - weights.amax(1).log()
        return output.view(query.shape), log_sums.view(*query.shape[:3], 1)
