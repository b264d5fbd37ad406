"""Linear layers of a frozen base, with a slot for a low-rank update."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from outfold.engine.matrices import Matrix
from outfold.engine.reuse import KEEP, RECALL

MAMBAS = frozenset({"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"})  # PEFT refuses their `out_proj`


class _AdaptedProduct(torch.autograd.Function):
    """One node for both paths, so that their gradients meet inside a product and not in a pass of their own."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, down: Tensor, up: Tensor, layer: LoraLinear) -> Tensor:
        narrow = inputs @ down.T
        context.matrix = layer.matrix
        context.save_for_backward(inputs, narrow, down, up)

        def multiply(rows: Tensor | slice) -> Tensor:
            return layer.matrix(inputs[rows]).addmm_(narrow[rows], up)

        return recaller.product(layer, multiply) if (recaller := RECALL.get()) else multiply(slice(None))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        inputs, narrow, down, up = context.saved_tensors
        gradient = gradient.contiguous()
        back = gradient @ up.T
        passed = context.matrix.transposed(gradient).addmm_(back, down) if context.needs_input_grad[0] else None
        return passed, back.T @ inputs, narrow.T @ gradient, None


class LoraLinear(nn.Module):
    """y = W x + B A x, where `lora` holds A and B's transpose for the adapter in use, or `merged` holds W + B A."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__()
        weight = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
        self.out_features, self.in_features = weight.shape
        self.bias = None if layer.bias is None else layer.bias.data
        self.matrix = Matrix(weight, self.bias)
        self.lora: tuple[Tensor, Tensor] | None = None
        self.merged: Matrix | None = None

    @cached_property
    def weight(self) -> Tensor:
        """Some models read this, and never call the layer. As in PEFT, the adapter then has no effect there."""
        return self.matrix.dense()

    def forward(self, inputs: Tensor) -> Tensor:
        flat = inputs.reshape(-1, self.in_features)
        outputs = self._product(flat)
        if (keeper := KEEP.get()) and keeper.wants(self):
            keeper.keep(self, outputs)
        return outputs.view(*inputs.shape[:-1], self.out_features)

    def _product(self, inputs: Tensor) -> Tensor:
        if self.lora is None:
            return (self.merged or self.matrix)(inputs)
        down, up = self.lora
        if torch.is_grad_enabled():
            return _AdaptedProduct.apply(inputs, down, up, self)
        return self.matrix(inputs).addmm_(functional.linear(inputs, down), up)


def wrap_linear_layers(model: Any, body: nn.Module) -> dict[str, LoraLinear]:
    """Replace every linear layer of `body`. The keys are their names within `model`, as PEFT spells them."""
    inside = {id(module) for module in body.modules() if type(module) in (nn.Linear, Conv1D)}
    names = [name for name, module in model.named_modules() if id(module) in inside]
    left_alone = (".out_proj",) if model.config.model_type in MAMBAS else ()
    layers = {}
    for name in (name for name in names if not name.endswith(left_alone)):
        layers[name] = LoraLinear(model.get_submodule(name))
        model.set_submodule(name, layers[name])
    return layers
