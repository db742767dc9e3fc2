"""One step of any model: a flat batch of tokens in, logits out. Prefill, a chunk and decoding differ only in the batch.

Nothing here reads a length on the host, so a graph of one step serves every batch with the same layout.
"""

import torch
from torch import Tensor

from tilegym import ops
from tilegym.backend.launching import chained
from tilegym.engine import step_altup
from tilegym.engine.batch import StepBatch
from tilegym.engine.feed_forward import Experts
from tilegym.engine.layers import Decoder, Layer, LayerInput, LayerNorm
from tilegym.engine.memory import Memory
from tilegym.engine.mixers import Rope, Step
from tilegym.weights.adapters import with_choices
from tilegym.weights.norm import Norm, normalize
from tilegym.weights.projection import Projection


def forward(
    decoder: Decoder, batch: StepBatch, memory: Memory, tokens: Tensor, ropes: list[Rope], keeps_hidden: bool
) -> list[Tensor]:
    """The logits of `batch.outputs`, and then, if it `keeps_hidden`, each layer's input and the head's.

    `tokens` are ids `[T]` or embeddings `[T,hidden]`. With no `ropes`, the tables come from the batch's positions.
    """
    stream = decoder.embed(tokens) if tokens.ndim == 1 else tokens
    if decoder.input_scale != 1:
        stream = stream * decoder.input_scale
    own_inputs = None if decoder.layer_inputs is None else decoder.layer_inputs(tokens, stream)
    step, hidden = Step(batch, memory, ropes or decoder.rotary(batch.positions)), []
    if decoder.streams is not None:
        return [step_altup.logits(decoder, step, stream, own_inputs)]
    choices = batch.adapters
    with chained():
        for index, layer in enumerate(decoder.layers):
            hidden += [stream] * keeps_hidden
            layer = with_choices(layer, choices)
            x, norm = _to_fuse(stream, layer.before_mixer)
            mixed = layer.mixer(x, norm, step)
            if index == len(decoder.layers) - 1 and batch.outputs is not None:  # the other tokens have done their part
                if not batch.outputs.shape[0]:
                    return [stream.new_empty((0, decoder.head.weight.out_features))]
                stream, mixed = stream[batch.outputs], mixed[batch.outputs]
                x = x[batch.outputs] if layer.is_parallel else x
                own_inputs = None if own_inputs is None else own_inputs[batch.outputs]
                choices = None if choices is None else choices[batch.outputs]
                layer = with_choices(layer, choices)
            stream = _join(stream, mixed, layer.mixer.out, layer.after_mixer, layer.branch_scale)
            x, norm = (x, norm) if layer.is_parallel else _to_fuse(stream, layer.before_mlp)
            stream = _feed_forward(stream, x, norm, layer)
            if own_inputs is not None and layer.own_input is not None:
                stream = _let_in(stream, own_inputs[:, index], layer.own_input)
            if layer.scale is not None:
                stream = stream * layer.scale
        logits = with_choices(decoder.head, choices)(*_to_fuse(stream, decoder.norm))
    if decoder.logit_scale != 1:
        logits = logits * decoder.logit_scale
    if decoder.softcap is not None:
        logits = torch.tanh(logits / decoder.softcap) * decoder.softcap
    return [logits, torch.stack((*hidden, decoder.norm(stream)), 1)] if keeps_hidden else [logits]


def _to_fuse(stream: Tensor, norm: Norm | LayerNorm | None) -> tuple[Tensor, Norm | None]:
    """A branch's input, and the norm that is left to its first product."""
    return (norm(stream), None) if isinstance(norm, LayerNorm) else (stream, norm)


def _feed_forward(stream: Tensor, x: Tensor, norm: Norm | None, layer: Layer) -> Tensor:
    """The branch reads `x`, through the norm."""
    if isinstance(layer.mlp, Experts):
        if x is stream and layer.after_mlp is None and layer.branch_scale == 1:
            return layer.mlp(stream, norm)
        branch = normalize(layer.mlp.branch(normalize(x, norm)), layer.after_mlp)
        return torch.add(stream, branch, alpha=layer.branch_scale)
    inner, side = layer.mlp.inner(x, norm), layer.side_experts
    if side is None:
        return _join(stream, inner, layer.mlp.down, layer.after_mlp, layer.branch_scale)
    return stream + normalize(_join(side(stream), inner, layer.mlp.down, side.after_mlp), layer.after_mlp)


def _let_in(stream: Tensor, own_input: Tensor, branch: LayerInput) -> Tensor:
    gated = ops.gated_activation(branch.gate(stream), own_input, activation=branch.activation)
    return _join(stream, gated, branch.out, branch.norm)


def _join(stream: Tensor, branch: Tensor, projection: Projection, norm: Norm | None, scale: float = 1.0) -> Tensor:
    """A branch's last projection, and its way back into the residual stream."""
    if scale != 1:
        return torch.add(stream, normalize(projection(branch), norm), alpha=scale)
    if norm is None:
        return projection(branch, residual=stream)
    return ops.rms_norm_add(projection(branch), stream, norm.weight, norm.eps, offset=norm.offset)
