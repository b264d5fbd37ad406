"""Runs any other transformers model in padded rows. Recurrent layers would leak state across a packed tree."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from outfold.engine.trace import Trace


def _distinct(sequences: Sequence[list[int]]) -> tuple[list[Tensor], list[int]]:
    rows: dict[tuple[int, ...], int] = {}
    row_of = [rows.setdefault(tuple(ids), len(rows)) for ids in sequences]
    return [torch.tensor(ids) for ids in rows], row_of


def plain_hidden(
    body: nn.Module, device: torch.device, groups: Sequence[Sequence[Trace]]
) -> tuple[Tensor, list[list[int]]]:
    """Final hidden states with gradient, and for each trace the state before each of its picks."""
    traces = [trace for group in groups for trace in group]
    rows, row_of = _distinct([trace.context for trace in traces])
    tokens = pad_sequence(rows, batch_first=True).to(device)  # padding on the right is never attended to
    hidden = body(input_ids=tokens, use_cache=False).last_hidden_state
    starts = (row * tokens.shape[1] - 1 for row in row_of)
    states = [[start + pick.position for pick in trace.picks] for trace, start in zip(traces, starts, strict=True)]
    return hidden.flatten(0, 1), states


class _RoomyLayer(DynamicLayer):
    """Keys and values with room to grow. The layer that it stands in for copies them all for every token."""

    def __init__(self, layer: DynamicLayer) -> None:
        vars(self).update(vars(layer))
        self.stores: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        assert self.keys is not None and self.values is not None
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if not self.stores or self.stores[0].shape[-2] < end:
            room = end + end // 8 + 32 - start
            self.stores = [functional.pad(held, (0, 0, 0, room)) for held in (self.keys, self.values)]
        for store, new in zip(self.stores, (key_states, value_states), strict=True):
            store[..., start:end, :] = new
        self.keys, self.values = (store[..., :end, :] for store in self.stores)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Any) -> None:
        if self.stores:
            length, self.stores = self.get_seq_length(), [store.index_select(0, beam_idx) for store in self.stores]
            self.keys, self.values = (store[..., :length, :] for store in self.stores)
        else:
            super().reorder_cache(beam_idx)


def _resumes_reading(config: Any) -> bool:
    """Some recurrent layers, such as Jamba's, go wrong when given several tokens on top of their state."""
    kinds = {type(layer) for layer in DynamicCache(config=config).layers}
    return kinds <= {DynamicLayer, DynamicSlidingWindowLayer}


class PlainCache:
    """The model's own cache. Equal prompts are read once and their state forked; each turn reads its prompts anew."""

    takes_chunks = takes_drafts = replays = False

    def __init__(self, body: Any, device: torch.device, chunk_tokens: int) -> None:
        self.body, self.device, self.chunk_tokens = body, device, chunk_tokens
        self.takes_slices = _resumes_reading(body.config)
        self.attends = any(isinstance(layer, DynamicLayer) for layer in DynamicCache(config=body.config).layers)
        self.cache: Any = None
        self.mask = torch.empty(0)
        self.held: dict[int, tuple[int, int]] = {}  # sequence to its row and length

    def feed(self, sequences: Sequence[tuple[int, list[int]]], keep: Sequence[int]) -> tuple[Tensor, list[list[int]]]:
        if all(index in self.held and len(ids) == self.held[index][1] + 1 for index, ids in sequences):
            kept = [self.held[index][0] for index, _ in sequences]
            if kept != list(range(len(self.mask))):
                self.cache.reorder_cache(torch.tensor(kept, device=self.device))
            tokens = torch.tensor([ids[-1:] for _, ids in sequences], device=self.device)
            self.mask = torch.cat([self.mask[kept], torch.ones_like(tokens)], dim=1)
            row_of = list(range(len(sequences)))
        else:
            rows, row_of = _distinct([ids for _, ids in sequences])
            tokens = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left").to(self.device)
            self.cache, self.mask, tokens = None, (tokens >= 0).long(), tokens.clamp(min=0)
        most = tokens.shape[1] if self.takes_slices else 1
        end = self.mask.shape[1] - tokens.shape[1]
        for some in tokens.tensor_split(min(most, ceil(tokens.numel() / self.chunk_tokens)), dim=1):
            end += some.shape[1]
            hidden = self._run(some, self.mask[:, :end])
        self.held = {index: (row, len(ids)) for (index, ids), row in zip(sequences, row_of, strict=True)}
        return hidden, [[row] for row in row_of]

    def _run(self, tokens: Tensor, mask: Tensor) -> Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        if not self.attends:  # Mamba would broadcast one token over a longer mask
            mask = mask[:, -tokens.shape[1] :]
        output = self.body(
            input_ids=tokens, attention_mask=mask, position_ids=positions, cache=self.cache, use_cache=True
        )
        self.cache = output.cache
        for at, layer in enumerate(self.cache.layers):
            if type(layer) is DynamicLayer and layer.get_seq_length():
                self.cache.layers[at] = _RoomyLayer(layer)
        return output.last_hidden_state[:, -1]

    def rewind(self, sequence: int, length: int) -> None:
        """Nothing to do: this cache is never fed drafts."""
