"""CUDA graphs. A decoding pass is thousands of tiny kernels, which Python launches far slower than a GPU runs them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Recording:
    """Repeats recorded work on new inputs of the same shapes. Its output holds until any recording is next called."""

    def __init__(self, replay: Callable[[], None], inputs: Sequence[Tensor], output: Tensor) -> None:
        self.replay, self.inputs, self.output = replay, inputs, output

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        for held, new in zip(self.inputs, inputs, strict=True):
            held.copy_(new)
        self.replay()
        return self.output


class Recorder:
    """Its graphs share one pool of memory, which would otherwise be allocated anew for each."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()
        self.last: torch.cuda.CUDAGraph | None = None  # keeps the pool alive

    def record(self, work: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Recording:
        """`work` must be safe to run twice, and the caller keeps alive all else that it reads or writes."""
        graph = torch.cuda.CUDAGraph()
        self.stream.wait_stream(torch.cuda.current_stream())
        # Not `torch.cuda.graph`, which empties the allocator's cache each time.
        with torch.cuda.stream(self.stream):
            work()  # libraries set themselves up on first use, which cannot be recorded
            graph.capture_begin(self.last.pool() if self.last else None, capture_error_mode="thread_local")
            try:
                output = work()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self.stream)
        self.last = graph
        return Recording(graph.replay, inputs, output)
