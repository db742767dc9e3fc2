"""What runs in place of a norm, reading its weights anew on every call; and which activation a module has."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tilegym import ops
from tilegym.nn._fusion import is_watched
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
    weight, eps = module.weight, _eps_of(module)
    if weight.dtype != hidden_states.dtype:  # the stock result then has the wider of the two
        return weight * ops.rms_norm(hidden_states, None, None, eps)
    return ops.rms_norm(hidden_states, None, weight, eps)


def gemma_norm(module: Any, x: Tensor) -> Tensor:
    return ops.rms_norm(x, None, module.weight, _eps_of(module), offset=1.0)


def olmo_norm(module: Any, hidden_states: Tensor) -> Tensor:
    """It rounds once, to its input's dtype."""
    return ops.rms_norm(hidden_states, None, *norm_terms(module)[:2])


def gated_norm(module: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    return ops.gated_rms_norm(hidden_states, gate, module.weight, module.variance_epsilon)


def norm_terms(module: Any) -> tuple[Any, float, float]:
    """The weight, if it has one, the eps and the offset of any kind."""
    weight = module.weight if vars(module).get("with_scale", True) else None
    return weight, _eps_of(module), float(forwards.replacement_of(module) is gemma_norm)


def _eps_of(norm: Any) -> float:
    return norm.variance_epsilon if "variance_epsilon" in vars(norm) else norm.eps


def activation_of(module: Any) -> str | None:
    return _ACTIVATIONS.get(activation_name(module))


def activation_name(module: Any) -> str:
    function = _activation_function(module)
    return type(function).__name__ if isinstance(function, nn.Module) else getattr(function, "__name__", "it")


def is_activation_watched(module: Any) -> bool:
    function = _activation_function(module)
    return isinstance(function, nn.Module) and is_watched(function)


def _activation_function(module: Any) -> Any:
    """A module that holds none has SiLU written into its `forward`."""
    return getattr(module, "act_fn", None) or getattr(module, "activation_fn", None) or F.silu
