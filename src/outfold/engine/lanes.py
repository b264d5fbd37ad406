"""Runs an update's micro-batches two at a time on a CPU, each on half of the threads.

A small model's operations are so short that threads which share one spend much of it waiting for each other.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from outfold.engine.gradient import MicroBatch

Result = TypeVar("Result")
OVERSIZE = 1.25  # a micro-batch that exceeds its budget by more runs alone, so that memory stays near that of one


def lane_count() -> int:
    return 1 if torch.get_num_threads() % 2 else 2


def in_lanes(
    work: Callable[[MicroBatch], Result], batches: Sequence[MicroBatch], lanes: int, budget: int
) -> Iterator[Result]:
    """The result of every batch, in an order that does not depend on timing."""
    if lanes == 1:
        yield from map(work, batches)
        return
    ordered = sorted(batches, key=lambda batch: -batch.tokens)
    alone = sum(batch.tokens > OVERSIZE * budget for batch in ordered)
    alone += (len(ordered) - alone) % lanes
    yield from map(work, ordered[:alone])
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(lanes, initializer=torch.set_num_threads, initargs=(threads // lanes,))
    try:
        torch.set_num_threads(1)  # this thread only adds up, and its team would spin on the lanes' cores
        yield from pool.map(work, ordered[alone:])
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
