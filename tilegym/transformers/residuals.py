"""A decoder layer whose residual adds ride along in the norms' kernels, forward and backward.

Most families have this one structure; Gemma 2 and 3 add a norm after each branch.
"""

from typing import Any

import torch
from torch import Tensor

from tilegym import ops
from tilegym.ops._rms_norm import branch_rms_norm
from tilegym.transformers import adapted_layers, forwards
from tilegym.transformers.layers import norm_terms


def decoder_layer(layer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # Newer transformers checkpoints within the stock `forward`.
    needs_stock = args or torch.compiler.is_compiling() or (layer.gradient_checkpointing and layer.training)
    if not needs_stock and (result := adapted_layers.train(layer, hidden_states, kwargs)) is not None:
        return result
    parts = layer._modules  # `getattr` finds a missing one only after an exception
    is_sandwich, first = "post_feedforward_layernorm" in parts, layer.input_layernorm
    second = parts.get("pre_feedforward_layernorm") or layer.post_attention_layernorm
    if needs_stock or not (_can_bypass(first, hidden_states) and _can_bypass(second, hidden_states)):
        return type(layer).forward(layer, hidden_states, *args, **kwargs)

    normed, stream = branch_rms_norm(hidden_states, *norm_terms(first))
    branch, _ = layer.self_attn(hidden_states=normed, **{"attention_mask": None, **kwargs})
    if is_sandwich:
        branch = layer.post_attention_layernorm(branch)
    weight, eps, offset = norm_terms(second)
    if branch.dtype == stream.dtype:
        normed, stream = ops.add_rms_norm(branch, stream, weight, eps, offset=offset)
    else:  # under autocast
        normed, stream = branch_rms_norm(stream + branch, weight, eps, offset)
    branch = layer.mlp(normed)
    if isinstance(branch, tuple):  # with gpt-oss's router scores
        branch = branch[0]
    return stream + (layer.post_feedforward_layernorm(branch) if is_sandwich else branch)


def _can_bypass(norm: Any, x: Tensor) -> bool:
    return forwards.is_bare(norm) and norm.weight.dtype == x.dtype
