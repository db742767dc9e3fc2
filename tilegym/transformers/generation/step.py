"""One decoding step of any family: a token per sequence in, the next token's logits out.

Nothing here depends on a length, so a graph of one step serves every step.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegym import ops
from tilegym.backend.launching import chained
from tilegym.transformers.generation.records import (
    Attention,
    Decoder,
    Experts,
    Layer,
    LayerCache,
    LayerInput,
    Linear,
    Mlp,
    Norm,
    SideExperts,
)


def decode(
    decoder: Decoder, caches: Sequence[LayerCache], tokens: Tensor, lengths: Tensor, position_ids: Tensor, pads: Tensor
) -> Tensor:
    """The last four are `[B]`. `lengths` counts the cached tokens, of which the first `pads` are padding."""
    stream, own_inputs = _embed(decoder, tokens)
    widths = {layer.attention.rope_kind: layer.attention.head_dim for layer in decoder.layers}
    tables = {kind: _tables(decoder, stream, position_ids, kind, width) for kind, width in widths.items()}
    new_tokens: dict[int, list[Tensor]] = {}
    with chained():
        for index, layer in enumerate(decoder.layers):
            attention = layer.attention
            q, *new = _to_heads(stream, layer.before_attention, attention)
            # A layer that shares a cache writes its owner's token there once more.
            new, cache = new_tokens.setdefault(attention.cache, new), caches[attention.cache]
            heads = _attend([q, *new], attention, cache, tables[attention.rope_kind], lengths, pads)
            stream = _feed_forward(_join(stream, heads, attention.out, layer.after_attention), layer)
            if layer.own_input is not None:
                stream = _let_in(stream, own_inputs[:, index], layer.own_input)
            if layer.scale is not None:
                stream = stream * layer.scale
        logits = _project(stream, decoder.norm, decoder.head)
    return logits if decoder.softcap is None else torch.tanh(logits / decoder.softcap) * decoder.softcap


def _embed(decoder: Decoder, tokens: Tensor) -> tuple[Tensor, Any]:
    for token, other in decoder.embedded_as:
        tokens = tokens.masked_fill(tokens == token, other)
    stream, embedder = decoder.embedding(tokens), decoder.layer_embedder
    if embedder is None:
        return stream, None
    return stream, embedder.project_per_layer_inputs(stream, embedder.get_per_layer_inputs(tokens, None))


def _tables(decoder: Decoder, stream: Tensor, position_ids: Tensor, kind: tuple[str, ...], width: int) -> list[Tensor]:
    tables = (table[:, 0] for table in decoder.rotary(stream, position_ids[:, None], *kind))
    return [table if table.shape[1] == width else table.repeat(1, 2) for table in tables]


def _to_heads(x: Tensor, norm: Norm | None, layer: Attention) -> list[Tensor]:
    """q, and k and v unless they are another layer's."""
    parts: list[Any] = [part for part in (layer.q, layer.k, layer.v) if part is not None]
    if norm is not None and len(parts) == 3:
        weights, biases = zip(*parts, strict=True)
        rows = list(ops.norm_qkv(x, norm.weight, norm.eps, *weights, *biases, offset=norm.offset))
    else:
        rows = [_project(x, norm, part) for part in parts]
    if len(rows) == 2:
        rows.append(rows[1])
    if layer.projection_norms is not None:
        rows[:2] = map(_normalize, rows, layer.projection_norms)
    if layer.clip is not None:
        rows = [row.clamp(-layer.clip, layer.clip) for row in rows]
    heads = [row.unflatten(1, (-1, layer.head_dim)) for row in rows]
    if layer.value_eps is not None:
        heads[2] = ops.rms_norm(heads[2], None, None, layer.value_eps)
    return heads


def _attend(
    heads: list[Tensor], layer: Attention, cache: LayerCache, table: list[Tensor], lengths: Tensor, pads: Tensor
) -> Tensor:
    q, k, v = heads
    window = min(filter(None, (layer.window, cache.window)), default=None)
    options: dict[str, Any] = {"scale": layer.scale, "softcap": layer.softcap, "window": window, "sinks": layer.sinks}
    if layer.head_norms is not None:
        of_q, of_k = layer.head_norms
        options |= {"q_norm_weight": of_q.weight, "k_norm_weight": of_k.weight, "eps": of_q.eps, "offset": of_q.offset}
    return ops.attention_step(q, k, v, cache.keys, cache.values, lengths, *table, starts=pads, **options).flatten(1)


def _feed_forward(stream: Tensor, layer: Layer) -> Tensor:
    norm, mlp = layer.before_mlp, layer.mlp
    if isinstance(mlp, Experts):
        return stream + _mix_experts(stream, norm, mlp)
    gated = _gate(stream, norm, mlp)
    if layer.side_experts is None:
        return _join(stream, gated, mlp.down, layer.after_mlp)
    both = _join(_mix_side_experts(stream, layer.side_experts), gated, mlp.down, layer.side_experts.after_mlp)
    return stream + _normalize(both, layer.after_mlp)


def _gate(x: Tensor, norm: Norm | None, mlp: Mlp) -> Tensor:
    if mlp.gate.bias is not None or mlp.up.bias is not None:
        return ops.gated_activation(_project(x, norm, mlp.gate), _project(x, norm, mlp.up), activation=mlp.activation)
    weights = (mlp.gate.weight, mlp.up.weight)
    if norm is None:
        return ops.gated_linear(x, *weights, activation=mlp.activation)
    return ops.norm_gated_linear(x, norm.weight, norm.eps, *weights, offset=norm.offset, activation=mlp.activation)


def _mix_experts(x: Tensor, norm: Norm | None, experts: Experts) -> Tensor:
    normed = _normalize(x, norm)
    choice = ops.topk_router(ops.linear(normed, *experts.router), experts.top_k, normalize=experts.normalize)
    mixed = ops.fused_moe(normed, experts.gate_up, experts.down, *choice, **dict(experts.options))
    if experts.shared is None:
        return mixed
    mlp, gate = experts.shared
    return torch.addcmul(mixed, ops.linear(_gate(x, norm, mlp), *mlp.down), ops.linear(normed, *gate).sigmoid())


def _mix_side_experts(x: Tensor, side: SideExperts) -> Tensor:
    experts = side.experts
    logits = _project(x, side.before_router, experts.router) * side.logit_scale
    weights, ids = ops.topk_router(logits, experts.top_k, normalize=experts.normalize)
    scales = side.expert_scales[ids.clamp(0, logits.shape[1] - 1)]  # while compiling ahead, the ids are junk
    inputs = (_normalize(x, side.before), experts.gate_up, experts.down, weights * scales, ids)
    return _normalize(ops.fused_moe(*inputs, **dict(experts.options)), side.after)


def _let_in(stream: Tensor, own_input: Tensor, branch: LayerInput) -> Tensor:
    gated = ops.gated_activation(ops.linear(stream, *branch.gate), own_input, activation=branch.activation)
    return _join(stream, gated, branch.out, branch.norm)


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else ops.rms_norm(x, None, norm.weight, norm.eps, offset=norm.offset)


def _project(x: Tensor, norm: Norm | None, layer: Linear) -> Tensor:
    if norm is None:
        return ops.linear(x, *layer)
    return ops.norm_linear(x, norm.weight, norm.eps, *layer, offset=norm.offset)


def _join(stream: Tensor, branch: Tensor, layer: Linear, norm: Norm | None) -> Tensor:
    """A branch's last projection, and its way back into the residual stream."""
    if norm is None:
        return ops.linear(branch, *layer, residual=stream)
    return ops.rms_norm_add(ops.linear(branch, *layer), stream, norm.weight, norm.eps, offset=norm.offset)
