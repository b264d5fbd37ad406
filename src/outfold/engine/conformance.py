"""Refuses a model that the plain path would run wrongly. Some ignore given positions, or have more in their head."""

from typing import Any

import torch

from outfold.engine.head import Head
from outfold.engine.plain import PlainCache
from outfold.errors import UserError

TEXT = "The ferry leaves the harbour at seven each morning, and it returns with the post and the milk before noon."
STEPS = 3
TOLERANCES = {torch.float32: 0.01, torch.bfloat16: 0.25}  # as a share of the spread of the log-probabilities


def check_plain_path(name: str, model: Any, tokenizer: Any, head: Head) -> None:
    refusal = f"outfold cannot run {name!r}, a {model.config.model_type} model, in cached and padded batches"
    try:
        error = sampling_error(model, tokenizer.encode(TEXT), head)
    except (AttributeError, IndexError, TypeError, ValueError, RuntimeError) as failure:
        raise UserError(f"{refusal}: {failure}") from failure
    if not error < TOLERANCES[model.dtype]:
        raise UserError(f"{refusal}: its probabilities there differ from its own. Choose another model.")


@torch.no_grad()
def sampling_error(model: Any, ids: list[int], head: Head) -> float:
    """How far decoding a long row and two equal short ones together strays from the model's own pass over each."""
    short = ids[: len(ids) // 3 + STEPS]
    rows, cache, found = [ids, short, short], PlainCache(model.base_model, model.device, len(ids)), []
    for left in reversed(range(STEPS)):
        hidden, states = cache.feed([(at, row[: len(row) - left]) for at, row in enumerate(rows)], [1] * len(rows))
        found.append(head.log_probs(hidden[[state for (state,) in states]], [None] * len(rows))[0])
    own = [model(torch.tensor([row], device=model.device), use_cache=False).logits[0, -STEPS:] for row in rows]
    expected = torch.stack(own, dim=1).float()
    return float(((torch.stack(found) - expected).std(-1) / expected.std(-1)).mean())
