"""Training in several processes, as started by torchrun.

The first rank runs the loop and alone writes the run. For each batch it sends out the adapter and a share of the
groups, which stay whole, and gets back episodes or the sum of the gradients. The others keep no state, so a run can be
resumed with any number of them. With vLLM, the first rank has the servers sample, and shares out only the updates.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from outfold.agents.episode import Episode, Task
from outfold.agents.rollout import Agent
from outfold.engine.adapter import Adapter
from outfold.engine.gradient import Weighted, computed_tokens
from outfold.errors import Outage, UserError

PATIENCE = timedelta(days=1)  # the others wait while the first indexes; a rank that dies is noticed at once


def is_shared() -> bool:
    """Whether torchrun started this process as one of several."""
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


def rank() -> int:
    return int(os.environ["RANK"]) if is_shared() else 0


@contextmanager
def joined() -> Iterator[None]:
    """Join the job, if this process is part of one. Only adapters and tokens travel, so gloo serves GPUs too."""
    if not is_shared():
        yield
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    dist.init_process_group("gloo", timeout=PATIENCE)
    try:
        yield
    except UserError, Outage:
        _dismiss()
        raise
    else:
        _dismiss()
    finally:
        dist.destroy_process_group()


def _dismiss() -> None:
    if rank() == 0:
        _scatter([None] * dist.get_world_size())


def _scatter(orders: list[Any] | None) -> Any:
    received = [None]
    dist.scatter_object_list(received, orders)
    return received[0]


class Leader(Agent):
    """The first rank's agent, which shares its work out."""

    def __init__(self, agent: Agent, description: Any) -> None:
        """`description` is what `follow` builds the other ranks' agents from."""
        super().__init__(agent.engine, agent.retriever, agent.settings, agent.proposer)
        self.size, self._worker = dist.get_world_size(), _Worker(agent)
        _scatter([description] * self.size)

    def run(
        self,
        adapter: Adapter | None,
        tasks: Sequence[Task],
        *,
        rollouts: int = 1,
        seeds: Sequence[int] | None = None,
        advance: Callable[[int], None] = lambda _: None,
    ) -> list[list[Episode]]:
        if self.sampler is not self.engine:
            return super().run(adapter, tasks, rollouts=rollouts, seeds=seeds, advance=advance)
        common = rollouts, self.engine.samples_for_update
        shares = [(tasks[at :: self.size], seeds and seeds[at :: self.size], *common) for at in range(self.size)]
        found = self._order("sample", adapter, shares)
        advance(len(tasks))
        return [found[at % self.size][at // self.size] for at in range(len(tasks))]

    def gradient(self, adapter: Adapter, groups: Sequence[Sequence[Weighted]]) -> tuple[float, Tensor] | None:
        shares: list[list[Sequence[Weighted]]] = [[] for _ in range(self.size)]
        loads = [0] * self.size
        for tokens, group in sorted(((computed_tokens(group), group) for group in groups), key=lambda pair: -pair[0]):
            shares[lightest := loads.index(min(loads))].append(group)
            loads[lightest] += tokens
        # Even with nothing to learn, as each engine holds memory for the update until it has been asked for.
        losses = self._order("learn", adapter, [(share,) for share in shares])
        return (sum(losses), self._worker.total.to(adapter.weights.device)) if any(loads) else None

    def _order(self, work: str, adapter: Adapter | None, shares: Sequence[tuple[Any, ...]]) -> list[Any]:
        if adapter is not None:
            self._worker.adapter.weights.copy_(adapter.weights)
        results = self._worker.obey(*_scatter([(work, adapter is not None, share) for share in shares]))
        if failure := next((result for result in results if isinstance(result, Exception)), None):
            raise failure
        return results


def follow(build: Callable[[Any], Agent]) -> None:
    """The life of every rank but the first."""
    if (description := _scatter(None)) is None:
        return
    worker = _Worker(build(description))
    while (order := _scatter(None)) is not None:
        worker.obey(*order)


class _Worker:
    def __init__(self, agent: Agent) -> None:
        self.agent, self.adapter = agent, agent.engine.new_adapter()
        self.total = torch.zeros(len(self.adapter.weights))

    def obey(self, work: str, adapted: bool, share: tuple[Any, ...]) -> list[Any]:
        """Every rank makes the same collective calls, whether its share is empty, or fails."""
        if adapted:
            dist.broadcast(weights := self.adapter.weights.cpu(), 0)
            self.adapter.weights.copy_(weights)
        result: Any
        try:
            result = self._learn(*share) if work == "learn" else self._sample(self.adapter if adapted else None, *share)
        except (UserError, Outage) as error:
            result = error
        if work == "learn":
            dist.reduce(self.total, 0)
        results = [None] * dist.get_world_size()
        dist.gather_object(result, results if rank() == 0 else None)
        return results

    def _sample(
        self, adapter: Adapter | None, tasks: Sequence[Task], seeds: Sequence[int] | None, rollouts: int, learns: bool
    ) -> list[list[Episode]]:
        # The first rank's engine has been told. It alone keeps products, or a host's ranks could fill its memory.
        with self.agent.engine.before_update(self.adapter, reuse=False) if learns and rank() else nullcontext():
            groups = self.agent.run(adapter, tasks, rollouts=rollouts, seeds=seeds)
        for episode in (episode for group in groups for episode in group):
            episode.rank = rank()
        return groups

    def _learn(self, groups: Sequence[Sequence[Weighted]]) -> float:
        loss, gradient = self.agent.gradient(self.adapter, groups) or (0.0, torch.zeros_like(self.total))
        self.total = gradient.cpu()
        return loss
