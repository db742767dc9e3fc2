"""NVIDIA's name for a whole gated MLP."""

from typing import Any

from torch import Tensor

from tilegym import ops
from tilegym.compat._spelling import spelling_of
from tilegym.ops._checks import (
    autocast,
    check_choice,
    check_has_features,
    check_like,
    check_shape,
    check_tensor,
    check_variants,
)

_ACTIVATIONS = {"silu": "silu", "relu": "relu", "gelu": "gelu_tanh", "gelu-tanh": "gelu_tanh"}


@spelling_of("gated_linear", "linear")
def linear_gluact_linear(
    input: Tensor,
    weight_act: Tensor,
    weight_noact: Tensor,
    weight2: Tensor,
    act_type: str = "silu",
    *,
    backend: str | None = None,
    **variant: Any,
) -> Tensor:
    """`(act(input @ weight_act.T) * (input @ weight_noact.T)) @ weight2.T`. Both names of GELU mean its tanh form."""
    check_variants("linear_gluact_linear", variant)
    check_choice("act_type", act_type, tuple(_ACTIVATIONS))
    input, weight_act, weight_noact, weight2 = autocast(input, weight_act, weight_noact, weight2)
    check_tensor("input", input)
    check_has_features("input", input)
    for name, weight in (("weight_act", weight_act), ("weight_noact", weight_noact), ("weight2", weight2)):
        check_like(name, weight, input)
    check_shape("weight_act", weight_act, "I", input.shape[-1])
    check_shape("weight_noact", weight_noact, *weight_act.shape)
    check_shape("weight2", weight2, "N", weight_act.shape[0])
    gated = ops.gated_linear(input, weight_act, weight_noact, activation=_ACTIVATIONS[act_type], backend=backend)
    return ops.linear(gated, weight2, backend=backend)
