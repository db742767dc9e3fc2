"""Reading a decoder layer with LoRA for `weights/training_layer.py`, which calls none of the modules within it."""

from typing import Any

import torch
from torch import Tensor

from tilegym.transformers import adapters, attention, forwards, mlps
from tilegym.transformers.layers import norm_terms
from tilegym.weights import training_layer
from tilegym.weights.norm import Norm


def train(layer: Any, x: Tensor, call: dict[str, Any]) -> Tensor | None:
    """Its result, or None if it has to run module by module. `call` has the keywords for its attention."""
    parts = layer._modules
    mixer, mlp = parts.get("self_attn"), parts.get("mlp")
    if mixer is None or attention.PLAIN not in vars(mixer) or not torch.is_grad_enabled() or x.ndim != 3:
        return None
    if forwards.replacement_of(mlp) is not mlps.gated_mlp or (activation := mlps.fusable_activation(mlp)) is None:
        return None
    own, of_mlp = mixer._modules, mlp._modules
    groups = (
        ((own["q_proj"], own["k_proj"], own["v_proj"]), None),
        ((own["o_proj"],), None),
        ((of_mlp["gate_proj"], of_mlp["up_proj"]), activation),
        ((of_mlp["down_proj"],), None),
    )
    if (stages := adapters.read_stages(x, groups)) is None:
        return None
    norms = [parts["input_layernorm"], parts["post_attention_layernorm"]]
    norms += [own[name] for name in vars(mixer)[attention.PLAIN]]
    if not all(map(forwards.is_bare, (mixer, mlp, *norms))):
        return None
    terms = tuple(Norm(*norm_terms(norm)) for norm in norms)
    if any(each.weight.dtype != x.dtype for each in terms):
        return None
    if (options := attention.plain_options(mixer, x, call)) is None:
        return None
    cos, sin = call["position_embeddings"]
    return training_layer.train(x, cos, sin, training_layer.Layer(stages, terms, mixer.head_dim), **options)
