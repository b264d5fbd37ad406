"""A stand-in for CUDA graphs. Like one, a tape holds its tensors, runs no model's Python, and cannot branch."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from outfold.engine.graphs import Recording

# A value reaches Python, or decides a shape. Either would wait for the GPU, which a recording cannot.
WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        assert WAITS.isdisjoint(operator.tags), operator
        result = operator(*arguments, **(options or {}))
        self.calls.append((operator, arguments, options or {}, tree_leaves(result)))
        return result

    def replay(self):
        made = {}  # by the id of what the same call gave when it was recorded

        def current(value):
            return [current(part) for part in value] if isinstance(value, list) else made.get(id(value), value)

        for operator, arguments, options, recorded in self.calls:
            result = operator(*map(current, arguments), **{name: current(value) for name, value in options.items()})
            found = result if isinstance(result, list | tuple) else [result]
            made |= {id(old): new for old, new in zip(recorded, found, strict=True) if torch.is_tensor(old)}
        return current


class Taping:
    def record(self, work, inputs):
        output = torch.empty_like(work())
        with Tape() as tape:
            recorded = work()
        return Recording(lambda: output.copy_(tape.replay()(recorded)), inputs, output)
