"""A step of a model with several residual streams, from its embeddings on. `altup.py` has its records."""

import math

import torch
from torch import Tensor

from tilegym import ops
from tilegym.backend.launching import chained
from tilegym.engine.altup import AltUp
from tilegym.engine.feed_forward import Mlp
from tilegym.engine.layers import Decoder, Layer
from tilegym.engine.mixers import Step
from tilegym.weights.adapters import with_choices
from tilegym.weights.norm import Norm, normalize


@chained()
def logits(decoder: Decoder, step: Step, embeddings: Tensor, own_inputs: Tensor | None) -> Tensor:
    """Those of the batch's `outputs`."""
    assert decoder.streams is not None
    assert own_inputs is not None
    assert isinstance(decoder.norm, Norm)
    outputs, choices = step.batch.outputs, step.batch.adapters
    streams = with_choices(decoder.streams, choices).spread(embeddings)
    for index, layer in enumerate(decoder.layers):
        streams = _layer(streams, with_choices(layer, choices), own_inputs[:, index], step)
    if outputs is not None:
        streams, choices = streams[outputs], None if choices is None else choices[outputs]
    if not len(streams):
        return streams.new_empty((0, decoder.head.weight.out_features))
    result = with_choices(decoder.head, choices)(with_choices(decoder.streams, choices).merge(streams), decoder.norm)
    return result if decoder.softcap is None else torch.tanh(result / decoder.softcap) * decoder.softcap


def _layer(streams: Tensor, layer: Layer, own_input: Tensor, step: Step) -> Tensor:
    altup, mlp, branch = layer.altup, layer.mlp, layer.own_input
    assert altup is not None
    assert branch is not None
    assert isinstance(mlp, Mlp)
    assert isinstance(layer.before_mixer, Norm)
    assert isinstance(layer.before_mlp, Norm)
    predicted = altup.predict(streams)
    x = predicted[:, altup.active]
    normed = normalize(x, layer.before_mixer)
    x = _add(x, layer.mixer.out(layer.mixer(normed, None, step)), layer.after_mixer)
    x = (x + _add(normed, altup.laurel.up(altup.laurel.down(normed)), altup.laurel.norm)) / math.sqrt(2)
    x = _add(x, mlp.down(_inner(x, layer.before_mlp, mlp, altup)), layer.after_mlp)

    streams = altup.correct(predicted, x)
    x = streams[:, altup.active] if altup.output_scale is None else streams[:, altup.active] * altup.output_scale
    gated = ops.gated_activation(branch.gate(x), own_input, activation=branch.activation)
    streams[:, 1:] += branch.norm(branch.out(gated))[:, None]
    return streams


def _inner(x: Tensor, norm: Norm | None, mlp: Mlp, altup: AltUp) -> Tensor:
    if altup.cutoff is None:
        return mlp.inner(x, norm)
    gate, up = mlp.gate(x, norm), mlp.up(x, norm)
    deviation, mean = torch.std_mean(gate, 1, correction=0, keepdim=True)
    return ops.gated_activation((gate - (mean + deviation * altup.cutoff)).relu(), up, activation=mlp.activation)


def _add(stream: Tensor, branch: Tensor, norm: Norm | None) -> Tensor:
    assert norm is not None
    return ops.rms_norm_add(branch, stream, norm.weight, norm.eps, offset=norm.offset)
