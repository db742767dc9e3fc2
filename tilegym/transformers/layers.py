"""What runs in place of a norm, an MLP and a layer of experts. Each reads its module's weights anew on every call."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tilegym import ops
from tilegym.nn._fusion import is_watched, run_gated_mlp
from tilegym.transformers import forwards

# By the name of the class or function, which spares importing transformers.
_ACTIVATIONS = {
    "silu": "silu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def llama_norm(module: Any, hidden_states: Tensor) -> Tensor:
    weight = module.weight
    if weight.dtype != hidden_states.dtype:  # the stock result then has the wider of the two
        return weight * ops.rms_norm(hidden_states, None, None, module.variance_epsilon)
    return ops.rms_norm(hidden_states, None, weight, module.variance_epsilon)


def gemma_norm(module: Any, x: Tensor) -> Tensor:
    return ops.rms_norm(x, None, module.weight, module.eps, offset=1.0)


def olmo_norm(module: Any, hidden_states: Tensor) -> Tensor:
    """It rounds once, to its input's dtype."""
    return ops.rms_norm(hidden_states, None, *norm_terms(module)[:2])


def gated_norm(module: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    return ops.gated_rms_norm(hidden_states, gate, module.weight, module.variance_epsilon)


def norm_terms(module: Any) -> tuple[Any, float, float]:
    """The weight, if it has one, the eps and the offset of any kind."""
    attributes = vars(module)
    eps = attributes["variance_epsilon" if "variance_epsilon" in attributes else "eps"]
    weight = module.weight if attributes.get("with_scale", True) else None
    return weight, eps, float(forwards.replacement_of(module) is gemma_norm)


def gated_mlp(module: Any, x: Tensor) -> Tensor:
    activation = activation_of(module)
    if activation is None or is_watched(module.act_fn):
        return type(module).forward(module, x)
    return run_gated_mlp(module, x, activation)


def numbered_mlp(module: Any, x: Tensor) -> Tensor:
    named = forwards.StandIn(module, gate_proj=module.w1, up_proj=module.w3, down_proj=module.w2)
    return run_gated_mlp(named, x, "silu")


def joined_mlp(module: Any, hidden_states: Tensor) -> Tensor:
    """One layer projects to the gate and to up."""
    activation = activation_of(module)
    if activation is None or is_watched(module.activation_fn):
        return type(module).forward(module, hidden_states)
    gate, up = module.gate_up_proj(hidden_states).chunk(2, -1)
    return module.down_proj(ops.gated_activation(gate, up, activation=activation))


def experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    w1, w2, options = expert_terms(module, getattr)
    return ops.fused_moe(hidden_states, w1, w2, top_k_weights, top_k_index, **dict(options)).to(hidden_states.dtype)


def expert_terms(module: Any, read: Callable[[Any, str], Tensor]) -> tuple[Tensor, Tensor, tuple[tuple[str, Any], ...]]:
    """`fused_moe`'s w1, w2 and options."""
    w1, w2 = read(module, "gate_up_proj"), read(module, "down_proj")
    if not module.is_transposed:
        return w1, w2, (("activation", activation_of(module)),)
    biases = (("w1_bias", read(module, "gate_up_proj_bias")), ("w2_bias", read(module, "down_proj_bias")))
    gating = (("interleaved", True), ("limit", module.limit), ("alpha", module.alpha), ("up_offset", 1.0))  # gpt-oss's
    return w1.transpose(1, 2), w2.transpose(1, 2), (*biases, *gating)


def activation_of(module: Any) -> str | None:
    return _ACTIVATIONS.get(activation_name(module))


def activation_name(module: Any) -> str:
    """A module that holds none has SiLU written into its `forward`."""
    function = getattr(module, "act_fn", None) or getattr(module, "activation_fn", None) or F.silu
    return type(function).__name__ if isinstance(function, nn.Module) else function.__name__
