"""Runs passes two at a time on a CPU, each on half of the threads.

A small model's operations are so short that threads which share one spend much of it waiting for each other.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch


def in_lanes[Item, Result](work: Callable[[Item], Result], items: Sequence[Item], lanes: int) -> Iterator[Result]:
    """Like `map`. An item may wait for the one before it, so only a few are queued, and none is ever cancelled."""
    if lanes == 1:
        yield from map(work, items)
        return
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(lanes, initializer=torch.set_num_threads, initargs=(threads // lanes,))
    queued: deque[Future[Result]] = deque()
    try:
        torch.set_num_threads(1)  # this thread only collects results, and its team would spin on the lanes' cores
        for item in items:
            queued.append(pool.submit(work, item))
            if len(queued) == 2 * lanes:
                yield queued.popleft().result()
        while queued:
            yield queued.popleft().result()
    finally:
        pool.shutdown()
        torch.set_num_threads(threads)
