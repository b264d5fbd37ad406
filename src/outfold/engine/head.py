"""The output head, run only where a token is chosen and only over the tokens that may be."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from outfold.engine.matrices import Matrix
from outfold.engine.trace import Choice


class Head:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        layer, config = model.get_output_embeddings(), model.config.get_text_config()
        self.weight: Tensor = layer.weight
        self.bias: Tensor | None = layer.bias
        self.scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.cap = getattr(config, "final_logit_softcapping", None)
        self._tokenizer = tokenizer

    @cached_property
    def _matrix(self) -> Matrix:
        return Matrix(self.weight, self.bias)

    @cached_property
    def _not_prose(self) -> np.ndarray:
        banned, added = np.ones(len(self.weight), bool), self._tokenizer.added_tokens_decoder
        pieces = self._tokenizer.batch_decode([[token] for token in range(min(len(self._tokenizer), len(banned)))])
        banned[: len(pieces)] = [at in added or bool(set(piece) & set("<>\n\r")) for at, piece in enumerate(pieces)]
        return banned

    def log_probs(self, hidden: Tensor, choices: Sequence[Choice | None]) -> tuple[Tensor, np.ndarray]:
        """Log-probabilities [choices, columns] renormalised over each choice, and each column's token, ascending."""
        constrained = [(row, choice) for row, choice in enumerate(choices) if choice is not None]
        if len(constrained) == len(choices) and not any(choice.prose for _, choice in constrained):
            tokens = np.array(sorted(frozenset().union(*(choice.ids for _, choice in constrained))))
            columns = torch.as_tensor(tokens, device=hidden.device)
            bias = None if self.bias is None else self.bias[columns].float()
            logits = functional.linear(hidden.float(), self.weight[columns].float(), bias)
        else:
            tokens = np.arange(len(self.weight))
            logits = self._matrix(hidden).float()
        if self.scale != 1:
            logits = logits * self.scale
        if self.cap:
            logits = torch.tanh(logits / self.cap) * self.cap
        if any(choice.temperature != 1 for _, choice in constrained):
            logits = logits / logits.new_tensor([[choice.temperature if choice else 1.0] for choice in choices])
        if constrained:
            banned = np.zeros(logits.shape, bool)
            for row, choice in constrained:
                banned[row] = self._not_prose if choice.prose else True
                banned[row, tokens.searchsorted(list(choice.ids))] = False
            logits = logits.masked_fill(torch.as_tensor(banned, device=hidden.device), -torch.inf)
        return logits.log_softmax(-1), tokens
