"""Samples the turns of a batch of episodes from one adapter."""

from collections.abc import Callable, Mapping, Sequence
from random import Random

import torch
from torch import Tensor

from outfold.engine.head import Head
from outfold.engine.memory import is_out_of_memory
from outfold.engine.plain import PlainCache
from outfold.engine.trace import Choice, Guide, Trace, forced_token, record
from outfold.engine.tree_cache import TreeCache
from outfold.errors import Outage, ShortOfMemory


class Session:
    """Each episode draws from its own seed, so what it samples does not depend on the rest of the batch.

    Drafts keep sampling exact: every token is drawn from the model's own distribution, and a draft only means that
    the states after it were computed ahead, in the same pass.
    """

    def __init__(
        self,
        cache: TreeCache | PlainCache,
        head: Head,
        traces: Sequence[Trace],
        seeds: Sequence[int] | None,
        use_adapter: Callable[[], None],
    ) -> None:
        self.cache, self.head, self.traces, self.use_adapter = cache, head, traces, use_adapter
        self.randoms = None if seeds is None else [Random(seed) for seed in seeds]

    def generate(self, guides: Mapping[int, Guide]) -> None:
        """Extend the traces at these indexes until their guides are done."""
        try:
            self._generate(guides)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise ShortOfMemory(
                "Out of memory sampling one question at a time. "
                "Lower engine.micro_batch_tokens or agent.response_tokens, or use a smaller model."
            ) from error

    @torch.no_grad()
    def _generate(self, guides: Mapping[int, Guide]) -> None:
        self.use_adapter()
        active = sorted(guides)
        while active := [index for index in active if not self._finish_forced(index, guides[index])]:
            drafts = [self._draft(guides[index]) for index in active]
            sequences = [(index, self.traces[index].ids + draft) for index, draft in zip(active, drafts, strict=True)]
            hidden, states = self.cache.feed(sequences, [len(draft) + 1 for draft in drafts])
            on_draft, offset = list(range(len(active))), 0
            while on_draft:
                self._draw(hidden, [(active[at], states[at][offset], guides[active[at]]) for at in on_draft])
                on_draft = [
                    at
                    for at in on_draft
                    if drafts[at][offset : offset + 1] == self.traces[active[at]].ids[-1:]
                    and not guides[active[at]].done
                ]
                offset += 1
            for index in active:
                self.cache.rewind(index, len(self.traces[index].ids) - 1)

    def _draft(self, guide: Guide) -> list[int]:
        """A pass with a draft cannot be replayed. That costs more than free text's short drafts save."""
        return guide.draft() if self.cache.takes_drafts and not (self.cache.replays and guide.choice is None) else []

    def _finish_forced(self, index: int, guide: Guide) -> bool:
        """Write the tokens that need no model, to be fed in one chunk. Returns whether the turn is over."""
        while self.cache.takes_chunks and not guide.done and (token := forced_token(guide.choice)) is not None:
            record(self.traces[index], guide, token)
        return guide.done

    def _draw(self, hidden: Tensor, requests: list[tuple[int, int, Guide]]) -> None:
        distinct: dict[tuple[int, Choice | None], int] = {}
        rows = [distinct.setdefault((state, guide.choice), len(distinct)) for _, state, guide in requests]
        log_probs, tokens = self.head.log_probs(hidden[[state for state, _ in distinct]], [key[1] for key in distinct])
        if self.randoms is None:
            columns = log_probs.argmax(-1)[rows]
        else:
            totals = log_probs.exp().cumsum(-1)
            totals = totals if len(distinct) == len(rows) else totals[rows]
            # In (0, 1], so the first total that reaches the draw is never that of a banned token.
            draws = [
                1.0 if forced_token(guide.choice) is not None else 1.0 - self.randoms[index].random()
                for index, _, guide in requests
            ]
            targets = totals.new_tensor(draws)[:, None] * totals[:, -1:]
            columns = torch.searchsorted(totals, targets)[:, 0].clamp(max=len(tokens) - 1)
        chosen = log_probs[rows, columns]
        if not chosen.isfinite().all():
            raise Outage("The model's output is not finite. Lower the learning rate, or set engine.dtype=float32.")
        for (index, _, guide), column, logprob in zip(requests, columns.tolist(), chosen.tolist(), strict=True):
            record(self.traces[index], guide, int(tokens[column]), logprob)
