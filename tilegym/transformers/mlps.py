"""What runs in place of an MLP. Each reads its module's weights anew on every call."""

from typing import Any

from torch import Tensor

from tilegym import ops
from tilegym.nn._fusion import run_gated_mlp
from tilegym.transformers import forwards
from tilegym.transformers.layers import activation_of, is_activation_watched
from tilegym.transformers.quantizers import swapping


def gated_mlp(module: Any, x: Tensor) -> Tensor:
    if (activation := _fusable_activation(module)) is None:
        return type(module).forward(module, x)
    if (gate := swapping.bare_weight(module.gate_proj, x)) and (up := swapping.bare_weight(module.up_proj, x)):
        return module.down_proj(gate.gated(x, None, up, activation))
    return run_gated_mlp(module, x, activation)


def numbered_mlp(module: Any, x: Tensor) -> Tensor:
    named = forwards.StandIn(module, gate_proj=module.w1, up_proj=module.w3, down_proj=module.w2)
    return run_gated_mlp(named, x, "silu")


def joined_mlp(module: Any, hidden_states: Tensor) -> Tensor:
    """One layer projects to the gate and to up."""
    if (activation := _fusable_activation(module)) is None:
        return type(module).forward(module, hidden_states)
    gate, up = module.gate_up_proj(hidden_states).chunk(2, -1)
    return module.down_proj(ops.gated_activation(gate, up, activation=activation))


def _fusable_activation(module: Any) -> str | None:
    return None if is_activation_watched(module) else activation_of(module)
