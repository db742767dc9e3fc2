"""What runs in place of an MLP. Each reads its module's weights anew on every call."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from tilegym import ops
from tilegym._torch_internals import is_traced
from tilegym.nn._fusion import is_plain_linear, run_gate
from tilegym.transformers import adapters
from tilegym.transformers.layers import activation_of, is_activation_watched
from tilegym.transformers.quantizers import swapping

_WHOLE_ROW = 8  # 16-bit features
_PADS_ON = ("cuda",)
_PADDING_PAYS_FROM = 1024  # rows


def gated_mlp(module: Any, x: Tensor) -> Tensor:
    if (activation := fusable_activation(module)) is None:
        return type(module).forward(module, x)
    return _run(x, module.gate_proj, module.up_proj, module.down_proj, activation)


def numbered_mlp(module: Any, x: Tensor) -> Tensor:
    return _run(x, module.w1, module.w3, module.w2, "silu")


def joined_mlp(module: Any, hidden_states: Tensor) -> Tensor:
    """One layer projects to the gate and to up."""
    if (activation := fusable_activation(module)) is None:
        return type(module).forward(module, hidden_states)
    gate, up = adapters.project(module.gate_up_proj, hidden_states).chunk(2, -1)
    return adapters.project(module.down_proj, ops.gated_activation(gate, up, activation=activation))


def _run(x: Tensor, gate: Any, up: Any, down: Any, activation: str) -> Tensor:
    if (result := adapters.run_mlp(x, gate, up, down, activation)) is not None:
        return result
    if _is_worth_padding(x, gate, up, down):
        return _run_padded(x, gate, up, down, activation)
    gate, up = adapters.without_idle_adapter(gate), adapters.without_idle_adapter(up)
    if (gate_weight := swapping.bare_weight(gate, x)) and (up_weight := swapping.bare_weight(up, x)):
        return adapters.project(down, gate_weight.gated(x, None, up_weight, activation))
    return adapters.project(down, run_gate(x, gate, up, down, activation))


def _is_worth_padding(x: Tensor, *layers: Any) -> bool:
    """cuBLAS's fast kernels need rows of whole 16 bytes, and Qwen2.5-VL's tower is 3420 wide."""
    if type(layers[0]) is not nn.Linear or layers[0].out_features % _WHOLE_ROW == 0 or is_traced():
        return False
    return (
        x.device.type in _PADS_ON and x.shape[:-1].numel() >= _PADDING_PAYS_FROM and all(map(is_plain_linear, layers))
    )


def _run_padded(x: Tensor, gate: Any, up: Any, down: Any, activation: str) -> Tensor:
    """On copies of the weights with more features, whose products are 0."""
    more = -gate.out_features % _WHOLE_ROW

    def project(layer: Any) -> Tensor:
        bias = None if layer.bias is None else F.pad(layer.bias, (0, more))
        return F.linear(x, F.pad(layer.weight, (0, 0, 0, more)), bias)

    gated = ops.gated_activation(project(gate), project(up), activation=activation)
    return F.linear(gated, F.pad(down.weight, (0, more)), down.bias)


def fusable_activation(module: Any) -> str | None:
    return None if is_activation_watched(module) else activation_of(module)
