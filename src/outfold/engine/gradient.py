"""The gradient of  -sum_i weight_i * mean(log p of the picks of trace i).

With advantages as weights this is the on-policy policy gradient; with equal weights, supervised learning.

A pick that another engine drew with probability q also gets the constant factor min(p / q, MOST_IMPORTANCE): truncated
importance sampling, token by token.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from outfold.engine.head import Head
from outfold.engine.trace import Choice, Trace, common_length

Weighted = tuple[Trace, float]
HiddenStates = Callable[[Sequence[Sequence[Trace]]], tuple[Tensor, list[list[int]]]]
HEAD_LOGITS = {"cpu": 8_000_000, "cuda": 64_000_000}  # held at once, whatever the vocabulary and an episode's length
MOST_IMPORTANCE = 2.0
OVERSIZE = 1.25  # of a lane's budget of tokens


class MicroBatch(NamedTuple):
    groups: list[list[Weighted]]
    tokens: int


def common_start(groups: Sequence[Sequence[Weighted]]) -> list[int]:
    """The ids that all traces with weight begin with, short of the first state that a pick is drawn from."""
    starts = [trace.ids[: trace.picks[0].position - 1] for group in groups for trace, _ in _live(group)] or [[]]
    return starts[0][: common_length(*starts)]


def micro_batches(groups: Sequence[Sequence[Weighted]], budget: int, shared: bool) -> Iterator[MicroBatch]:
    """Pack traces into passes of about `budget` computed tokens. A group is split only if it alone is larger."""
    batch: list[list[Weighted]] = []
    used = 0
    for group in groups:
        for part, size in _parts(group, budget, shared):
            # Such as the instructions, which a pass computes once.
            common = common_length(batch[0][0][0].context, part[0][0].context) if batch and shared else 0
            if batch and used + size - common > budget:
                yield MicroBatch(batch, used)
                batch, used, common = [], 0, 0
            batch.append(part)
            used += size - common
    if batch:
        yield MicroBatch(batch, used)


def pair_off(batches: list[MicroBatch], lanes: int, budget: int) -> tuple[list[MicroBatch], list[MicroBatch]]:
    """Those that run alone, being too large to share the memory or the odd one out, and those that fill the lanes."""
    ordered = sorted(batches, key=lambda batch: -batch.tokens)
    alone = sum(batch.tokens > OVERSIZE * budget for batch in ordered)
    alone += (len(ordered) - alone) % lanes
    return ordered[:alone], ordered[alone:]


def computed_tokens(group: Sequence[Weighted]) -> int:
    return sum(size for _, size in _parts(group, sys.maxsize, shared=True))


def _live(group: Sequence[Weighted]) -> list[Weighted]:
    return [(trace, weight) for trace, weight in group if weight and trace.picks]


def _parts(group: Sequence[Weighted], budget: int, shared: bool) -> Iterator[tuple[list[Weighted], int]]:
    part: list[Weighted] = []
    size, previous = 0, list[int]()
    for trace, weight in sorted(_live(group), key=lambda item: item[0].ids):
        ids = trace.context
        new = len(ids) - shared * common_length(previous, ids)
        if part and size + new > budget and 2 * new > len(ids):
            yield part, size
            part, size, new = [], 0, len(ids)
        part.append((trace, weight))
        size, previous = size + new, ids
    if part:
        yield part, size


def differentiate(hidden_states: HiddenStates, head: Head, batch: list[list[Weighted]]) -> tuple[float, Tensor, Tensor]:
    """One micro-batch's loss, the states that its picks were drawn from, and the loss's gradient at those."""
    hidden, states = hidden_states([[trace for trace, _ in group] for group in batch])
    targets: dict[tuple[int, Choice | None], list[tuple[int, float, float]]] = defaultdict(list)
    for (trace, weight), nodes in zip((item for group in batch for item in group), states, strict=True):
        for pick, node in zip(trace.picks, nodes, strict=True):
            drawn = pick.logprob if trace.sampled_elsewhere else math.nan  # NaN marks a pick that needs no correction
            targets[node, pick.choice].append((trace.ids[pick.position], weight / len(trace.picks), drawn))
    # Closed choices go together, as they need only a few rows of the head.
    keys = sorted(targets, key=lambda key: key[1] is None or key[1].prose)
    picked = hidden[[state for state, _ in keys]]
    step, loss, gradients = max(1, HEAD_LOGITS[hidden.device.type] // len(head.weight)), 0.0, []
    for start in range(0, len(keys), step):
        part, inputs = keys[start : start + step], picked[start : start + step].detach().requires_grad_()
        log_probs, tokens = head.log_probs(inputs, [choice for _, choice in part])
        rows, chosen, weights, theirs = zip(
            *((row, *target) for row, key in enumerate(part) for target in targets[key]), strict=True
        )
        ours = log_probs[list(rows), tokens.searchsorted(chosen).tolist()]
        importance = (ours.detach() - ours.new_tensor(theirs)).exp().clamp(max=MOST_IMPORTANCE).nan_to_num(1.0)
        part_loss = -ours @ (ours.new_tensor(weights) * importance)
        part_loss.backward()
        assert inputs.grad is not None
        gradients.append(inputs.grad)
        loss += part_loss.item()
    return loss, picked, torch.cat(gradients)
