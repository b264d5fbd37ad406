"""Runs passes two at a time on a CPU, each on half of the threads.

A small model's operations are so short that threads which share one spend much of it waiting for each other.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch


def in_lanes[Item, Result](work: Callable[[Item], Result], items: Sequence[Item], lanes: int) -> Iterator[Result]:
    """Like `map`. Items start in their order."""
    if lanes == 1:
        yield from map(work, items)
        return
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(lanes, initializer=torch.set_num_threads, initargs=(threads // lanes,))
    try:
        torch.set_num_threads(1)  # this thread only collects results, and its team would spin on the lanes' cores
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
