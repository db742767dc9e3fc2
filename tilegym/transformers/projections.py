"""The projections to q, k and v as one matrix product, in training.

Apart, k and v are too narrow to fill the GPU, and the backward pass has to add three gradients of the input. With
LoRA they stay three products, in one autograd node.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tilegym.nn._fusion import is_plain_linear
from tilegym.ops._gradients import rope_joined
from tilegym.transformers import adapters
from tilegym.transformers.forwards import StandIn

# Joining copies the weights, and keeps the copy for backward. With this many tokens per feature, that is small change.
_TOKENS_PER_FEATURE = 2


def with_joined_projections(attention: Any, hidden_states: Tensor | None) -> Any:
    """What to give the attention's own `forward` as `self`."""
    if adapted := adapters.stand_ins(attention):
        return StandIn(attention, **adapted | _sharing_an_input(attention))
    if hidden_states is None or not hidden_states.requires_grad or torch.compiler.is_compiling():
        return attention
    is_long = hidden_states.numel() >= _TOKENS_PER_FEATURE * hidden_states.shape[-1] ** 2
    # A norm would copy its heads out of the joined rows.
    if not is_long or "v_proj" not in attention._modules or any("norm" in name for name in attention._modules):
        return attention
    layers = (attention.q_proj, attention.k_proj, attention.v_proj)
    if not all(map(is_plain_linear, layers)):
        return attention
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers if layer.bias is not None]
    if len(biases) not in (0, 3) or not all(parameter.requires_grad for parameter in (*weights, *biases)):
        return attention
    widths = [weight.shape[0] for weight in weights]
    q, k, v = rope_joined.project(hidden_states, torch.cat(weights), torch.cat(biases) if biases else None, widths)
    return StandIn(attention, q_proj=lambda _: q, k_proj=lambda _: k, v_proj=lambda _: v)


def _sharing_an_input(attention: Any) -> dict[str, adapters.Layer]:
    """The first of q, k and v to be called makes all three results."""
    layers = {name: attention._modules.get(name) for name in ("q_proj", "k_proj", "v_proj")}
    if None in layers.values() or vars(attention).get("is_kv_shared_layer"):
        return {}
    inputs: list[Tensor] = []
    waiting: dict[nn.Module, Tensor] = {}

    def project(layer: nn.Module, x: Tensor) -> Tensor:
        if not inputs:
            inputs.append(x)
            waiting.update(zip(layers.values(), adapters.project_together([*layers.values()], x) or (), strict=False))
        return waiting.pop(layer) if x is inputs[0] and layer in waiting else adapters.project(layer, x)

    return {name: adapters.Layer(layer, project) for name, layer in layers.items()}
