"""Runs Qwen3.5's recurrent layers over a prefix tree.

Packed nodes would leak state into each other. So the tree is cut into stretches that do not branch, and the model's own
layer reads each once, from the state in which the stretch before it ended.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from outfold.engine.trace import common_length

CALL_TOKENS = 128  # padding that costs about as much as one more call of the layer

_PADDING: ContextVar[Tensor | None] = ContextVar("padding")  # of the call that this thread is making


def mixers(body: Any) -> list[Any]:
    return [layer.linear_attn for layer in body.layers if hasattr(layer, "linear_attn")]


def close_gates_on_padding(mixer: Any) -> None:
    """With both gates at minus infinity, a token neither decays the state nor adds to it."""

    def close(_: Any, __: Any, gate: Tensor) -> Tensor:
        padding = _PADDING.get()
        return gate if padding is None else gate.masked_fill(padding, -torch.inf)

    mixer.in_proj_a.register_forward_hook(close)
    mixer.in_proj_b.register_forward_hook(close)


@dataclass(slots=True)
class States:
    """Where each sequence stands, by layer. One more state is spare, for rows that only fill a shape."""

    sequences: int
    last_inputs: dict[int, Tensor] = field(default_factory=dict)  # of the convolution
    memories: dict[int, Tensor] = field(default_factory=dict)


class Stretch(NamedTuple):
    nodes: list[int]
    sequences: list[int]  # all that run along it


class Call:
    """Stretches that a layer reads together, padded on the right."""

    def __init__(self, stretches: Sequence[Stretch], device: torch.device) -> None:
        tensor, lengths = partial(torch.as_tensor, device=device), np.array([len(nodes) for nodes, _ in stretches])
        self.real = np.arange(lengths.max()) < lengths[:, None]
        nodes = np.zeros(self.real.shape, np.int64)
        nodes[self.real] = [node for stretch in stretches for node in stretch.nodes]
        rows = [row for row, stretch in enumerate(stretches) for _ in stretch.sequences]
        self.read_nodes, self.nodes, self.lengths = nodes[self.real], tensor(nodes), tensor(lengths)
        self.padding = None if self.real.all() else tensor(~self.real[..., None])
        self.reads = tensor([stretch.sequences[0] for stretch in stretches])
        self.writes = tensor([sequence for stretch in stretches for sequence in stretch.sequences])
        self.rows = tensor(rows) if len(rows) > len(stretches) else None


class Scan:
    """The calls of one pass, which serve every recurrent layer."""

    def __init__(self, calls: list[Call], nodes: int, device: torch.device) -> None:
        places = np.zeros(nodes, np.int64)  # of each node, among the outputs of all calls
        real = np.flatnonzero(np.concat([call.real.ravel() for call in calls]))
        # Of several rows that read one node, the last counts. So spare rows come first.
        found = dict(zip(np.concat([call.read_nodes for call in calls]).tolist(), real.tolist(), strict=True))
        places[list(found)] = list(found.values())
        self.calls, self.places = calls, torch.as_tensor(places, device=device)

    @classmethod
    def along(cls, paths: Mapping[int, list[int]], nodes: int, device: torch.device) -> Self:
        """`paths` has the nodes of this pass that each sequence goes through."""
        return cls([Call(some, device) for level in _levels(paths) for some in _alike(level)], nodes, device)

    @classmethod
    def fixed(cls, slots: Mapping[int, int], rows: int, nodes: int, states: States, device: torch.device) -> Self:
        """One step of some sequences, each from the node in its slot, in a shape that does not depend on them."""
        spare = [Stretch([0], [states.sequences])] * (rows - len(slots))
        return cls([Call(spare + [Stretch([slot], [at]) for at, slot in slots.items()], device)], nodes, device)

    @property
    def inputs(self) -> list[Tensor]:
        """All that a fixed scan reads."""
        (call,) = self.calls
        return [self.places, call.nodes, call.lengths, call.reads, call.writes]

    def run(self, states: States, mixer: Any, hidden: Tensor) -> Tensor:
        original: Any = super(type(mixer), mixer)  # the tree has subclassed it
        outputs = []
        for call in self.calls:
            rows = hidden[0].index_select(0, call.nodes.flatten()).unflatten(0, call.nodes.shape)
            with _PADDING.set(call.padding):
                outputs.append(original.forward(rows, cache=_Cache(states, call)).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.places)[None]


class _Cache:
    """What the layer asks of transformers' `Cache`, for rows that start and end in places of their own."""

    def __init__(self, states: States, call: Call) -> None:
        self.states, self.call = states, call

    def get_conv_state(self, _layer: int, **_: int) -> None:
        """Given none, the layer sends every input through `update_conv_state`."""

    def update_conv_state(self, inputs: Tensor, layer: int, *, conv_kernel_size: int, **_: int) -> Tensor:
        held = self._held(self.states.last_inputs, layer, inputs, (inputs.shape[1], conv_kernel_size - 1))
        whole = torch.cat([held.index_select(0, self.call.reads), inputs], dim=2)
        last = self.call.lengths[:, None, None] + torch.arange(conv_kernel_size - 1, device=inputs.device)
        self._write(held, whole.take_along_dim(last, dim=2))
        return whole

    def get_recurrent_state(self, layer: int, **_: int) -> Tensor | None:
        held = self.states.memories.get(layer)
        return None if held is None else held.index_select(0, self.call.reads)

    def get_recurrent_states_to_keep(self, _layer: int) -> int:
        return 0

    def update_recurrent_state(self, memory: Tensor, layer: int) -> None:
        self._write(self._held(self.states.memories, layer, memory, memory.shape[1:]), memory)

    def _held(self, by_layer: dict[int, Tensor], layer: int, like: Tensor, shape: Sequence[int]) -> Tensor:
        if layer not in by_layer:
            by_layer[layer] = like.new_zeros(self.states.sequences + 1, *shape)
        return by_layer[layer]

    def _write(self, held: Tensor, new: Tensor) -> None:
        held.index_copy_(0, self.call.writes, new if self.call.rows is None else new.index_select(0, self.call.rows))


def _levels(paths: Mapping[int, list[int]]) -> Iterator[list[Stretch]]:
    """Each stretch comes one level after that which leads to it."""
    left = dict(paths)
    while left := {sequence: nodes for sequence, nodes in left.items() if nodes}:
        together, level = defaultdict(list), []
        for sequence, nodes in left.items():
            together[nodes[0]].append(sequence)
        for sequences in together.values():
            ahead = [left[sequence] for sequence in sequences]
            length = common_length(*ahead)
            level.append(Stretch(ahead[0][:length], sequences))
            left |= {sequence: left[sequence][length:] for sequence in sequences}
        yield level


def _alike(stretches: list[Stretch]) -> Iterator[list[Stretch]]:
    """Group stretches by length, so that little of a call is padding."""
    some, tokens = list[Stretch](), 0
    for stretch in sorted(stretches, key=lambda stretch: -len(stretch.nodes)):
        tokens += len(stretch.nodes)
        if some and (len(some) + 1) * len(some[0].nodes) - tokens > CALL_TOKENS + tokens // 8:
            yield some
            some, tokens = [], len(stretch.nodes)
        some.append(stretch)
    yield some
