"""What runs in place of a norm, an MLP and a layer of experts. Each reads its module's weights anew on every call."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from tilegym import ops

Forward = Callable[..., Any]  # takes the module first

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


def gated_mlp(module: Any, x: Tensor) -> Tensor:
    gate, up, activation = module.gate_proj, module.up_proj, activation_of(module)
    if activation is None or _is_watched(module.act_fn):
        return type(module).forward(module, x)
    if can_fuse_projections(module):
        return module.down_proj(ops.gated_linear(x, gate.weight, up.weight, activation=activation))
    return module.down_proj(ops.gated_activation(gate(x), up(x), activation=activation))


def experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    activation = _ACTIVATIONS[type(module.act_fn).__name__]
    weights = (module.gate_up_proj, module.down_proj)
    return ops.fused_moe(hidden_states, *weights, top_k_weights, top_k_index, activation=activation).to(
        hidden_states.dtype
    )


def activation_of(module: Any) -> str | None:
    return _ACTIVATIONS.get(type(module.act_fn).__name__)


def can_fuse_projections(mlp: Any) -> bool:
    return _is_plain_linear(mlp.gate_proj) and _is_plain_linear(mlp.up_proj)


def _is_plain_linear(layer: nn.Module) -> bool:
    """Whether `x @ layer.weight.T` is all that calling it would do: no adapter, offloading, sharding or hook."""
    return (
        type(layer) is nn.Linear
        and layer.bias is None
        and type(layer.weight) is nn.Parameter
        and not _is_watched(layer)
    )


def _is_watched(module: nn.Module) -> bool:
    return bool(
        "forward" in module.__dict__
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
    )
