"""What runs in place of a norm, an MLP and a layer of experts. Each reads its module's weights anew on every call."""

from typing import Any

from torch import Tensor

from tilegym import ops
from tilegym.nn._fusion import is_watched, run_gated_mlp
from tilegym.transformers import forwards

# By class name, which spares importing transformers.
_ACTIVATIONS = {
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


def norm_terms(module: Any) -> tuple[Tensor, float, float]:
    """The weight, eps and offset of either kind."""
    return (
        (module.weight, module.eps, 1.0)
        if forwards.replacement_of(module) is gemma_norm
        else (module.weight, module.variance_epsilon, 0.0)
    )


def gated_mlp(module: Any, x: Tensor) -> Tensor:
    activation = activation_of(module)
    if activation is None or is_watched(module.act_fn):
        return type(module).forward(module, x)
    return run_gated_mlp(module, x, activation)


def experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    activation = _ACTIVATIONS[type(module.act_fn).__name__]
    weights = (module.gate_up_proj, module.down_proj)
    return ops.fused_moe(hidden_states, *weights, top_k_weights, top_k_index, activation=activation).to(
        hidden_states.dtype
    )


def activation_of(module: Any) -> str | None:
    return _ACTIVATIONS.get(type(module.act_fn).__name__)
