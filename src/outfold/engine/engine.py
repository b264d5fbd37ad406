"""One model, sampled from and trained through any number of adapters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from outfold.config import EngineSettings
from outfold.engine import recurrent, tree
from outfold.engine.adapter import Adapter
from outfold.engine.conformance import check_plain_path
from outfold.engine.gradient import MicroBatch, Weighted, common_start, differentiate, micro_batches, pair_off
from outfold.engine.graphs import Recorder
from outfold.engine.head import Head
from outfold.engine.lanes import in_lanes
from outfold.engine.loading import fingerprint, load_model
from outfold.engine.lora import LoraTuning
from outfold.engine.memory import bound_heap, is_out_of_memory
from outfold.engine.plain import PlainCache, plain_hidden
from outfold.engine.products import Products
from outfold.engine.session import Session
from outfold.engine.trace import Pick, Trace
from outfold.engine.tree_cache import TreeCache
from outfold.engine.tree_update import Stem, tree_hidden
from outfold.errors import UserError

if TYPE_CHECKING:
    from outfold.engine.full import FullTuning

FEWEST_TOKENS = 64  # that passes are halved to
IDLE_BATCH = MicroBatch([[(Trace([0, 0], [Pick(1, None, 0.0)]), 0.0)]], 1)


@dataclass(frozen=True, slots=True)
class Update:
    """What a step did. It is not `applied` if no trace had weight, or if the gradient was not finite."""

    applied: bool
    loss: float | None = None
    gradient_norm: float | None = None
    dropped: bool = False


def apply(adapter: Adapter, result: tuple[float, Tensor] | None, learning_rate: float, clip: float) -> Update:
    """Step along what `Engine.gradient` gave."""
    if result is None:
        return Update(applied=False)
    norm = adapter.step(result[1], learning_rate, clip)
    return Update(True, result[0], norm) if norm < torch.inf else Update(applied=False, dropped=True)


def _add(sums: list[Tensor], gradients: Sequence[Tensor | None]) -> None:
    for total, gradient in zip(sums, gradients, strict=True):
        if gradient is not None:  # an expert that no token was routed to has none
            total += gradient


class Engine:
    def __init__(self, model_name: str, settings: EngineSettings) -> None:
        self.settings = settings
        model, self.tokenizer = load_model(model_name, settings)
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.shares_prefixes: bool = model.config._attn_implementation == tree.ATTENTION
        self.context_tokens: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        ends = model.generation_config.eos_token_id
        self.end_tokens = frozenset([*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id]) - {
            None
        }
        self.fingerprint = fingerprint(model)
        self.heap = bound_heap(model)
        self.body = model.base_model
        self.tuning: LoraTuning | FullTuning
        if settings.tuning == "full":
            from outfold.engine import full  # FSDP2 is slow to import

            self.tuning = full.FullTuning(model)
        else:
            self.tuning = LoraTuning(model, settings.lora_rank, self.heap)
        self.head = Head(model, self.tokenizer)
        if self.shares_prefixes:
            tree.prepare(self.body)
        else:
            check_plain_path(model_name, model, self.tokenizer, self.head)
        self.micro_batch_tokens = settings.micro_batch_tokens
        self._joins_episodes = self.shares_prefixes  # those that share most of their tokens, even past that budget
        self.recorder = Recorder() if self.device.type == "cuda" else None
        self.products: Products | None = None
        self.samples_for_update = self._update_follows = False

    @property
    def _lanes(self) -> int:
        """Only the tree's architectures are known to keep no state of their own in a pass."""
        return 2 if self.shares_prefixes and self.tuning.takes_lanes and torch.get_num_threads() % 2 == 0 else 1

    def new_adapter(self, seed: int = 0) -> Adapter:
        return self.tuning.new_adapter(seed)

    @contextmanager
    def before_update(self, adapter: Adapter, *, reuse: bool = True) -> Iterator[None]:
        """Around sampling that `adapter` will next be trained on, so that the update can reuse its products."""
        reuse = reuse and self.settings.reuse_gib > 0
        # Only where they outweigh Python's part, and on a CPU: a replayed pass runs nothing that could keep them.
        if reuse and self.shares_prefixes and self.tuning.takes_lanes and not self.recorder:
            most_bytes = self.heap.set_aside(self.settings.reuse_gib * 2**30)
            self.products = self.products or Products(self.body, self.dtype, most_bytes)
            self.products.clear(adapter.weights)
        self.samples_for_update = self._update_follows = True
        try:
            yield
        finally:
            self.samples_for_update = False

    def _products_of(self, adapter: Adapter | None) -> Products | None:
        return self.products if adapter and self.products and self.products.are_of(adapter.weights) else None

    def session(
        self, adapter: Adapter | None, groups: Sequence[Sequence[Trace]], seeds: Sequence[int] | None
    ) -> Session:
        """Start sampling these traces, greedily if there are no seeds. Those of a group share their cache.

        The session holds a copy of the adapter as it is now, so a cache never mixes versions.
        """
        if not self._update_follows:  # so the cache gets the room of what only training needs
            self.products = None
            self.heap.set_aside(0)
            self.tuning.rest()
        cache: TreeCache | PlainCache
        if self.shares_prefixes:
            rows = [row for row, group in enumerate(groups) for _ in group]
            kept = self._products_of(adapter) if self.samples_for_update else None
            cache = TreeCache(
                self.body, self.heap, self.device, rows, self.micro_batch_tokens, self._lanes, self.recorder, kept
            )
        else:
            cache = PlainCache(self.body, self.device, self.micro_batch_tokens)
        traces = [trace for group in groups for trace in group]
        return Session(cache, self.head, traces, seeds, self.tuning.for_sampling(adapter))

    def gradient(self, adapter: Adapter, groups: Sequence[Sequence[Weighted]]) -> tuple[float, Tensor] | None:
        """The loss and its flat gradient, or None if no trace has weight. Short of memory, it halves its passes."""
        while True:
            try:
                result = self._gradient(adapter, groups)
            except RuntimeError as error:
                if not is_out_of_memory(error) or self.tuning.in_lockstep:
                    raise
                if self.micro_batch_tokens > FEWEST_TOKENS:
                    self.micro_batch_tokens //= 2
                elif self._joins_episodes:
                    self._joins_episodes = False
                else:
                    raise UserError(
                        "Out of memory training on one episode at a time. "
                        "Lower agent.response_tokens or agent.top_k, or use a smaller model."
                    ) from error
            else:
                self._update_follows = False
                return result

    def update(
        self, adapter: Adapter, groups: Sequence[Sequence[Weighted]], learning_rate: float, clip: float
    ) -> Update:
        return apply(adapter, self.gradient(adapter, groups), learning_rate, clip)

    def _gradient(self, adapter: Adapter, groups: Sequence[Sequence[Weighted]]) -> tuple[float, Tensor] | None:
        lanes = self._lanes
        has_stem = self.shares_prefixes and not (self.tuning.in_lockstep or recurrent.mixers(self.body))
        start = common_start(groups) if has_stem else []
        budget = self.micro_batch_tokens // lanes + len(start)
        batches = list(micro_batches(groups, budget, self._joins_episodes))
        if self.tuning.in_lockstep:  # a sharded model needs every process in every pass
            dist.all_reduce(most := torch.tensor(len(batches)), dist.ReduceOp.MAX)
            batches += [IDLE_BATCH] * (int(most) - len(batches))
        if not batches:
            return None
        weights, body = self.tuning.for_training(adapter), self.tuning.learner.base_model
        products = self._products_of(adapter)
        stem = Stem(body, self.device, products, start if len(batches) > 1 else [])
        states = partial(tree_hidden, stem, products) if self.shares_prefixes else plain_hidden
        hidden_states, leaves = partial(states, body, self.device), weights + stem.lent

        def learn(batch: MicroBatch) -> tuple[float, Sequence[Tensor | None]]:
            loss, picked, gradient = differentiate(hidden_states, self._learning_head, batch.groups)
            return loss, self.tuning.backward([picked], [gradient], leaves)

        # Summed in float32, whatever the model's precision, and in a fixed order.
        loss, sums = 0.0, [torch.zeros_like(leaf, dtype=torch.float32) for leaf in leaves]
        alone, paired = pair_off(batches, lanes, budget)
        for some_loss, gradients in chain(map(learn, alone), in_lanes(learn, paired, lanes)):
            loss += some_loss
            _add(sums, gradients)
        sums, at_stem = sums[: len(weights)], sums[len(weights) :]
        if at_stem:
            _add(sums, self.tuning.backward(stem.states, at_stem, weights))
        return loss, self.tuning.flat_gradient(adapter, sums)

    @cached_property
    def _learning_head(self) -> Head:
        return Head(self.tuning.learner, self.tokenizer) if self.tuning.in_lockstep else self.head
