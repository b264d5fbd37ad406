"""Tuning by LoRA: one frozen model, into whose linear layers any adapter is put."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from outfold.engine.adapter import SCALE, Adapter
from outfold.engine.linear import wrap_linear_layers
from outfold.engine.matrices import Matrix
from outfold.engine.memory import Heap
from outfold.errors import UserError

MERGED_WEIGHTS = 500_000_000  # the most of which sampling holds a second copy
LANE_WEIGHTS = 20_000_000  # a smaller model's pass is mostly Python, which threads only slow down


class LoraTuning:
    in_lockstep = False

    def __init__(self, model: Any, rank: int, heap: Heap) -> None:
        self.learner, self.rank, self.heap = model, rank, heap
        self.device, self.dtype = model.device, model.dtype
        self.layers = wrap_linear_layers(model, model.base_model)
        if not self.layers:
            raise UserError(f"LoRA finds no plain linear layer in a {model.config.model_type} model. Choose another.")
        size = sum(layer.in_features * layer.out_features for layer in self.layers.values())
        self.takes_lanes = self.device.type == "cpu" and size >= LANE_WEIGHTS
        # In 16 bits, rounding the sum would lose a small update.
        is_short = self.dtype != torch.float32 or all(layer.matrix.halved for layer in self.layers.values())
        self.merges = not is_short and size <= MERGED_WEIGHTS

    def new_adapter(self, seed: int) -> Adapter:
        """It changes nothing: B is zero, and A is drawn as PEFT draws it."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, layer in self.layers.items():
            shapes[f"base_model.model.{name}.lora_A.weight"] = (self.rank, layer.in_features)
            shapes[f"base_model.model.{name}.lora_B.weight"] = (layer.out_features, self.rank)
        adapter = Adapter(shapes, torch.zeros(sum(map(math.prod, shapes.values()))))
        generator = torch.Generator().manual_seed(seed)
        for down in adapter.split(adapter.weights)[::2]:
            down.uniform_(-(down.shape[1] ** -0.5), down.shape[1] ** -0.5, generator=generator)
        return Adapter(shapes, adapter.weights.to(self.device))

    def for_sampling(self, adapter: Adapter | None) -> Callable[[], None]:
        """A function that puts the adapter to use, as it is now."""
        self._use()  # frees the last merged copy before another is made
        if adapter is None:
            return self._use
        weights = self._working_copy(adapter)
        if not self.merges:
            return partial(self._use, weights)
        merged = []
        for layer, down, up in zip(self.layers.values(), weights[::2], weights[1::2], strict=True):
            self.heap.tidy()  # this copy of the model is made outside any pass
            merged.append(layer.matrix.plus(up.T, down))
        return partial(self._use, merged=merged)

    def for_training(self, adapter: Adapter) -> list[Tensor]:
        """Put the adapter to use in `learner`. Returns the tensors that get a gradient."""
        weights = [weight.requires_grad_() for weight in self._working_copy(adapter)]
        self._use(weights)
        return weights

    def rest(self) -> None:
        """Free what only training needs."""
        for layer in self.layers.values():
            layer.matrix.forget_transposed()

    def backward(self, outputs: list[Tensor], gradients: list[Tensor], leaves: list[Tensor]) -> Sequence[Tensor | None]:
        """The gradient at each leaf. It stores nothing, so that passes can run side by side."""
        return torch.autograd.grad(outputs, leaves, gradients, allow_unused=True)

    def flat_gradient(self, _adapter: Adapter, parts: list[Tensor]) -> Tensor:
        parts[1::2] = [up.T * SCALE for up in parts[1::2]]
        return torch.cat([part.flatten() for part in parts])

    def _working_copy(self, adapter: Adapter) -> list[Tensor]:
        """A and B in the model's precision. B takes in LoRA's scale, and is transposed, which multiplies faster."""
        weights = adapter.split(adapter.weights.to(self.dtype, copy=True))
        weights[1::2] = [up.T.contiguous() * SCALE for up in weights[1::2]]
        return [weight.detach() for weight in weights]

    def _use(self, weights: list[Tensor] | None = None, merged: list[Matrix] | None = None) -> None:
        for index, layer in enumerate(self.layers.values()):
            layer.lora = None if weights is None else (weights[2 * index], weights[2 * index + 1])
            layer.merged = None if merged is None else merged[index]
