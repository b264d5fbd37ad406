"""Stand-ins for parts of transformers' layers. They do the same arithmetic in fewer passes over memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# Given a layer's number, its queries, keys and values [nodes, heads, size], their scale and its window.
Attend = Callable[[int, Tensor, Tensor, Tensor, float, int | None], Tensor]
LLAMA_LIKE = frozenset({"llama", "mistral", "qwen2", "qwen3", "smollm3", "gemma3_text"})


def replace_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """In a subclass. A method bound to the module would keep its weights alive until the collector next ran."""
    module.__class__ = type(type(module).__name__, (type(module),), {"forward": forward})


def replace_attention(body: Any, attend: Attend) -> None:
    """Only so that we can rotate: transformers' way fills and adds a gradient for each half of a head."""
    if body.config.model_type not in LLAMA_LIKE:
        return
    body.rotary_emb.register_forward_hook(_sign_sines)
    # Mistral's layers have no window of their own, and Llama ignores one in its configuration.
    everywhere = body.config.sliding_window if body.config.model_type == "mistral" else None

    def forward(part: Any, hidden_states: Tensor, position_embeddings: Any, **_: Any) -> tuple[Tensor, None]:
        window = getattr(part, "sliding_window", everywhere)
        return _attention(part, attend, window, hidden_states, position_embeddings), None

    for layer in body.layers:
        replace_forward(layer.self_attn, forward)


def _sign_sines(_module: nn.Module, _inputs: Any, turns: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    cosines, sines = (each[0, :, None] for each in turns)
    first, second = sines.chunk(2, -1)
    return cosines, torch.cat([-first, second], -1)


def _attention(part: Any, attend: Attend, window: int | None, hidden_states: Tensor, turns: Any) -> Tensor:
    nodes, size = hidden_states.shape[1], part.head_dim
    query, key, value = (each(hidden_states).view(nodes, -1, size) for each in (part.q_proj, part.k_proj, part.v_proj))
    if hasattr(part, "q_norm"):
        query, key = part.q_norm(query), part.k_norm(key)
    if getattr(part, "use_rope", True):
        cosines, sines = turns
        query, key = ((states * cosines).addcmul_(states.roll(size // 2, -1), sines) for states in (query, key))
    return part.o_proj(attend(part.layer_idx, query, key, value, part.scaling, window).reshape(1, nodes, -1))


def replace_norms(body: Any) -> None:
    """Llama's norm and its copies. Gemma's differs, and names its epsilon `eps`."""
    for name, norm in list(body.named_modules()):
        if type(norm).__name__.endswith("RMSNorm") and hasattr(norm, "variance_epsilon"):
            lean = _Norm(norm.weight.shape, norm.variance_epsilon)
            lean.weight = norm.weight
            body.set_submodule(name, lean)


class _Norm(nn.RMSNorm):
    """PyTorch's norm is one kernel on a GPU, but on a CPU its gradient takes many."""

    eps: float

    def forward(self, states: Tensor) -> Tensor:
        if not states.is_cpu or states.dtype != torch.float32 or self.weight.requires_grad:
            return super().forward(states)
        lengths = torch.linalg.vector_norm(states.detach(), dim=-1, keepdim=True)
        scales = lengths.square_().div_(states.shape[-1]).add_(self.eps).rsqrt_()
        return (_Normed.apply if states.requires_grad else _scaled)(states, scales, self.weight)


def _scaled(states: Tensor, scales: Tensor, weight: Tensor) -> Tensor:
    return (states * scales).mul_(weight)


class _Normed(torch.autograd.Function):
    """The scales must be the states' inverse root mean squares, as the gradient allows for that."""

    @staticmethod
    def forward(context: Any, states: Tensor, scales: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(states, scales, weight)
        return _scaled(states, scales, weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        states, scales, weight = context.saved_tensors
        along = ((gradient * states) @ weight)[..., None] * scales.square()
        return (gradient * weight).addcmul_(states, along, value=-1 / len(weight)).mul_(scales), None, None
