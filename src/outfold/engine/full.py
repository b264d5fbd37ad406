"""Full fine-tuning. Each role's weights rest in main memory, and are copied into the model when it is their turn.

In several processes, each samples from a whole model, and they train one more that FSDP2 shards among them.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from outfold.engine.adapter import Adapter


class FullTuning:
    takes_lanes = False

    def __init__(self, model: Any) -> None:
        self.model, self.in_lockstep = model.requires_grad_(), dist.is_initialized()
        self.shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
        self.base = torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])
        self._loaded: Adapter | None = None

    @cached_property
    def learner(self) -> Any:
        return _sharded(deepcopy(self.model)) if self.in_lockstep else self.model

    def new_adapter(self, _seed: int) -> Adapter:
        return Adapter(self.shapes, self.base.to(torch.float32, copy=True))

    def for_sampling(self, adapter: Adapter | None) -> Callable[[], None]:
        """A function that puts the adapter to use, as it is now."""
        weights = self.base if adapter is None else adapter.weights.to(self.base.dtype, copy=True)
        return partial(self._use, Adapter(self.shapes, weights))

    def for_training(self, adapter: Adapter) -> list[Tensor]:
        """Put the adapter to use in `learner`. Returns the tensors that get a gradient."""
        self._loaded = None
        _load(self.learner, adapter)
        return list(self.learner.parameters())

    def rest(self) -> None:
        """The shards stay, as they are part of a model that all processes share."""

    def backward(self, outputs: list[Tensor], gradients: list[Tensor], leaves: list[Tensor]) -> Sequence[Tensor | None]:
        """The gradient at each leaf. FSDP2 and the head both leave theirs in `grad`."""
        torch.autograd.backward(outputs, gradients)
        found = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        return found

    def flat_gradient(self, adapter: Adapter, parts: list[Tensor]) -> Tensor:
        """Zero in other processes' shards, so that the gradients of all processes add up to the whole."""
        flat = torch.zeros_like(adapter.weights)
        for whole, part in zip(adapter.split(flat), parts, strict=True):
            _shard_of(whole, part).copy_(_local(part))
        return flat

    def _use(self, adapter: Adapter) -> None:
        if adapter is not self._loaded:
            _load(self.model, adapter)
            self._loaded = adapter


@torch.no_grad()
def _load(model: Any, adapter: Adapter) -> None:
    for weight, whole in zip(model.parameters(), adapter.split(adapter.weights), strict=True):
        _local(weight).copy_(_shard_of(whole, weight))
        weight.grad = None


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _shard_of(whole: Tensor, like: Tensor) -> Tensor:
    """The rows that this process holds. FSDP2 deals them out as `torch.chunk` does."""
    if not isinstance(like, DTensor):
        return whole
    rows = -(-len(whole) // dist.get_world_size())
    return whole[rows * dist.get_rank() :][:rows]


def _sharded(model: Any) -> Any:
    """The embedding and the head stay whole, since the head runs outside the body, a few rows at a time."""
    device = model.device.type
    group = dist.new_group(backend="nccl" if device == "cuda" else "gloo")
    assert isinstance(group, dist.ProcessGroup)  # every process is a member
    mesh = DeviceMesh.from_group(group, device)
    whole = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
    precision = MixedPrecisionPolicy(reduce_dtype=torch.float32)
    layers = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    for module in [*layers, model.base_model]:
        sharded = fully_shard(module, mesh=mesh, mp_policy=precision, ignored_params=whole)
        # The traces' weights already make a mean, so gradients are summed.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    return model
