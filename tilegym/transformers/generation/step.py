"""One decoding step of any family: a token per sequence in, the next token's logits out.

The records hold the model's own weights. Nothing here depends on a length, so a graph of one step serves every step.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilegym import ops
from tilegym.backend.launching import chained


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    offset: float


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Attention(NamedTuple):
    q: Linear
    k: Linear
    v: Linear
    out: Linear
    head_norms: tuple[Norm, Norm] | None  # of q and of k
    head_dim: int
    scale: float
    softcap: float | None
    window: int | None
    rope_kind: tuple[str, ...]  # what tells the rotary module which table to make


class Mlp(NamedTuple):
    gate: Linear
    up: Linear
    down: Linear
    activation: str


class Experts(NamedTuple):
    router: Tensor
    top_k: int
    normalize: bool
    gate_up: Tensor
    down: Tensor
    activation: str
    shared: tuple[Mlp, Linear] | None  # an expert that every token takes, and its gate


class Layer(NamedTuple):
    before_attention: Norm
    attention: Attention
    after_attention: Norm | None
    before_mlp: Norm
    mlp: Mlp | Experts
    after_mlp: Norm | None


class Decoder(NamedTuple):
    embedding: nn.Module
    rotary: nn.Module
    layers: tuple[Layer, ...]
    norm: Norm
    head: Linear
    softcap: float | None
    module_state: tuple[object, ...]  # the tensors and numbers that the two modules read


class LayerCache(NamedTuple):
    keys: Tensor
    values: Tensor
    window: int | None  # that of transformers' cache, which can be narrower than the mask's


def decode(
    decoder: Decoder, caches: Sequence[LayerCache], tokens: Tensor, lengths: Tensor, position_ids: Tensor, pads: Tensor
) -> Tensor:
    """The last four are `[B]`. `lengths` counts the cached tokens, of which the first `pads` are padding."""
    stream = decoder.embedding(tokens)
    kinds = dict.fromkeys(layer.attention.rope_kind for layer in decoder.layers)
    tables = {kind: [table[:, 0] for table in decoder.rotary(stream, position_ids[:, None], *kind)] for kind in kinds}
    with chained():
        for layer, cache in zip(decoder.layers, caches, strict=True):
            attention = layer.attention
            heads = _attend(
                stream, layer.before_attention, attention, cache, tables[attention.rope_kind], lengths, pads
            )
            stream = _join(stream, heads, attention.out, layer.after_attention)
            if isinstance(layer.mlp, Mlp):
                stream = _join(stream, _gate(stream, layer.before_mlp, layer.mlp), layer.mlp.down, layer.after_mlp)
            else:
                stream = stream + _mix_experts(stream, layer.before_mlp, layer.mlp)
        logits = _project(stream, decoder.norm, decoder.head)
    return logits if decoder.softcap is None else torch.tanh(logits / decoder.softcap) * decoder.softcap


def _attend(
    x: Tensor, norm: Norm, layer: Attention, cache: LayerCache, table: list[Tensor], lengths: Tensor, pads: Tensor
) -> Tensor:
    weights, biases = (layer.q.weight, layer.k.weight, layer.v.weight), (layer.q.bias, layer.k.bias, layer.v.bias)
    projections = ops.norm_qkv(x, norm.weight, norm.eps, *weights, *biases, offset=norm.offset)
    q, k, v = (projection.unflatten(1, (-1, layer.head_dim)) for projection in projections)
    window = min(filter(None, (layer.window, cache.window)), default=None)
    options: dict[str, Any] = {"starts": pads, "scale": layer.scale, "softcap": layer.softcap, "window": window}
    if layer.head_norms is not None:
        of_q, of_k = layer.head_norms
        options |= {"q_norm_weight": of_q.weight, "k_norm_weight": of_k.weight, "eps": of_q.eps, "offset": of_q.offset}
    return ops.attention_step(q, k, v, cache.keys, cache.values, lengths, *table, **options).flatten(1)


def _gate(x: Tensor, norm: Norm, mlp: Mlp) -> Tensor:
    if mlp.gate.bias is not None or mlp.up.bias is not None:
        return ops.gated_activation(_project(x, norm, mlp.gate), _project(x, norm, mlp.up), activation=mlp.activation)
    weights = (mlp.gate.weight, mlp.up.weight)
    return ops.norm_gated_linear(x, norm.weight, norm.eps, *weights, offset=norm.offset, activation=mlp.activation)


def _mix_experts(x: Tensor, norm: Norm, experts: Experts) -> Tensor:
    normed = ops.rms_norm(x, None, norm.weight, norm.eps, offset=norm.offset)
    choice = ops.topk_router(ops.linear(normed, experts.router), experts.top_k, normalize=experts.normalize)
    mixed = ops.fused_moe(normed, experts.gate_up, experts.down, *choice, activation=experts.activation)
    if experts.shared is None:
        return mixed
    mlp, gate = experts.shared
    return torch.addcmul(mixed, ops.linear(_gate(x, norm, mlp), *mlp.down), ops.linear(normed, *gate).sigmoid())


def _project(x: Tensor, norm: Norm, layer: Linear) -> Tensor:
    return ops.norm_linear(x, norm.weight, norm.eps, *layer, offset=norm.offset)


def _join(stream: Tensor, branch: Tensor, layer: Linear, norm: Norm | None) -> Tensor:
    """A branch's last projection, and its way back into the residual stream."""
    if norm is None:
        return ops.linear(branch, *layer, residual=stream)
    return ops.rms_norm_add(ops.linear(branch, *layer), stream, norm.weight, norm.eps, offset=norm.offset)
