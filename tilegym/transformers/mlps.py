"""What runs in place of an MLP. Each reads its module's weights anew on every call."""

from typing import Any

from torch import Tensor

from tilegym import ops
from tilegym.nn._fusion import run_gate
from tilegym.transformers import adapters
from tilegym.transformers.layers import activation_of, is_activation_watched
from tilegym.transformers.quantizers import swapping


def gated_mlp(module: Any, x: Tensor) -> Tensor:
    if (activation := _fusable_activation(module)) is None:
        return type(module).forward(module, x)
    return _run(x, module.gate_proj, module.up_proj, module.down_proj, activation)


def numbered_mlp(module: Any, x: Tensor) -> Tensor:
    return _run(x, module.w1, module.w3, module.w2, "silu")


def joined_mlp(module: Any, hidden_states: Tensor) -> Tensor:
    """One layer projects to the gate and to up."""
    if (activation := _fusable_activation(module)) is None:
        return type(module).forward(module, hidden_states)
    gate, up = adapters.project(module.gate_up_proj, hidden_states).chunk(2, -1)
    return adapters.project(module.down_proj, ops.gated_activation(gate, up, activation=activation))


def _run(x: Tensor, gate: Any, up: Any, down: Any, activation: str) -> Tensor:
    if (result := adapters.run_mlp(x, gate, up, down, activation)) is not None:
        return result
    gate, up = adapters.without_idle_adapter(gate), adapters.without_idle_adapter(up)
    if (gate_weight := swapping.bare_weight(gate, x)) and (up_weight := swapping.bare_weight(up, x)):
        return adapters.project(down, gate_weight.gated(x, None, up_weight, activation))
    return adapters.project(down, run_gate(x, gate, up, down, activation))


def _fusable_activation(module: Any) -> str | None:
    return None if is_activation_watched(module) else activation_of(module)
