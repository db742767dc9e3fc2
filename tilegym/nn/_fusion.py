"""Whether a module may be fused away. It is then not called, so it must have no hook, adapter or other forward."""

from typing import Any

import torch
from torch import Tensor, nn

from tilegym import ops
from tilegym._originals import has_original_forward
from tilegym._torch_internals import has_hooks


def run_gated_mlp(mlp: Any, x: Tensor, activation: str, backend: str | None = None) -> Tensor:
    """For a module with `gate_proj`, `up_proj` and `down_proj`, fused as far as those allow."""
    return mlp.down_proj(run_gate(x, mlp.gate_proj, mlp.up_proj, mlp.down_proj, activation, backend))


def run_gate(x: Tensor, gate: Any, up: Any, down: nn.Module, activation: str, backend: str | None = None) -> Tensor:
    """What goes into `down`."""
    may_edit = torch.is_grad_enabled() and has_hooks(down)  # in place, what `gated_linear` keeps for backward
    if may_edit or not is_bare_product(gate) or not is_bare_product(up):
        return ops.gated_activation(gate(x), up(x), activation=activation, backend=backend)
    return ops.gated_linear(x, gate.weight, up.weight, activation=activation, backend=backend)


def is_bare_product(layer: nn.Module) -> bool:
    return is_plain_linear(layer) and layer.bias is None


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether `F.linear` is all that calling it would do: no adapter, quantiser, offloading, sharding or hook."""
    return type(layer) is nn.Linear and type(layer._parameters.get("weight")) is nn.Parameter and not is_watched(layer)


def is_watched(module: nn.Module) -> bool:
    return "forward" in module.__dict__ or has_hooks(module) or not has_original_forward(type(module))
