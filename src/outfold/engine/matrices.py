"""A weight matrix, held in whichever layout this machine multiplies fastest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class Matrix:
    """A weight [outputs, inputs]. On x86 a frozen one is packed, by FBGEMM if it is `halved`, and else by oneDNN.

    Most models are published in 16 bits. In float32, such a weight is stored in 16 again, and widened as it is read.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.bias = bias
        self.packed = weight.is_cpu and not weight.requires_grad and _can_pack(weight.dtype)
        self.halved = self.packed and _can_halve(weight)
        self._multiply: Callable[[Tensor], Tensor]
        self.dense: Callable[[], Tensor]
        if self.halved:
            halves = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)
            self._multiply = lambda inputs: torch.ops.quantized.linear_dynamic_fp16(inputs, halves)
            self.dense = lambda: torch.ops.quantized.linear_unpack_fp16(halves)[0]
        elif self.packed:
            blocks = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())
            self._multiply = lambda inputs: torch.ops.mkldnn._linear_pointwise(inputs, blocks, bias, "none", [], "")
            self.dense = blocks.to_dense
        else:
            self._multiply, self.dense = partial(functional.linear, weight=weight, bias=bias), lambda: weight
        self._transposed: Matrix | None = None

    @property
    def transposed(self) -> Matrix:
        if self._transposed is None:  # only training needs it
            self._transposed = Matrix(self.dense().T)
        return self._transposed

    def forget_transposed(self) -> None:
        if not self.halved:  # such a copy is small, and slow to pack again
            self._transposed = None

    def plus(self, up: Tensor, down: Tensor) -> Matrix:
        return Matrix(self.dense().addmm(up, down), self.bias)

    def __call__(self, inputs: Tensor) -> Tensor:
        if self.packed and inputs.requires_grad and torch.is_grad_enabled():
            return _PackedProduct.apply(inputs, self)
        return self._multiply(inputs)


def _can_pack(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _can_halve(weight: Tensor) -> bool:
    """Whether float16 moves it less than float32's own rounding may. It holds all but bfloat16's extreme values."""
    if weight.dtype != torch.float32 or torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return False
    return bool(weight.dist(weight.half()) <= torch.finfo(torch.float32).eps / 2 * weight.norm())


class _PackedProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, matrix: Matrix) -> Tensor:
        context.matrix = matrix
        return matrix(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.matrix.transposed(gradient.contiguous()), None
