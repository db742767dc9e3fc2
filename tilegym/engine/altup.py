"""Gemma 3n's AltUp: several residual streams `[T,streams,hidden]`, of which a layer works on one.

Before the layer, each stream is predicted as a mix of them all. After it, each is corrected by how far the prediction
of the active one was off.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tilegym.weights.norm import Norm
from tilegym.weights.projection import Projection

_LEAST_SQUARE = 1e-5


class Streams(NamedTuple):
    """The way into the streams and out of them. All but the first pass through a projection."""

    into: tuple[Projection, ...]
    out_of: tuple[Projection, ...]

    def spread(self, x: Tensor) -> Tensor:
        return _as_large_as_the_first(torch.stack([x, *(projection(x) for projection in self.into)], 1))

    def merge(self, streams: Tensor) -> Tensor:
        first, *others = streams.unbind(1)
        projected = (projection(x) for projection, x in zip(self.out_of, others, strict=True))
        return _as_large_as_the_first(torch.stack([first, *projected], 1)).mean(1)


class Laurel(NamedTuple):
    """A low-rank branch beside attention."""

    down: Projection
    up: Projection
    norm: Norm


class AltUp(NamedTuple):
    """What such a layer has besides the usual."""

    active: int  # the stream that it works on
    router_norm: Norm
    router: Projection
    router_scale: Tensor
    prediction: Projection  # from the router's result to `[streams,streams]` weights
    correction: Projection
    output_scale: Tensor | None  # of the active stream, as it gates the layer's own input
    laurel: Laurel
    cutoff: Tensor | float | None  # the MLP keeps only the gates that are this many deviations above their mean

    def predict(self, streams: Tensor) -> Tensor:
        weights = self.prediction(self._route(streams[:, self.active]))
        return torch.baddbmm(streams, weights.unflatten(1, (streams.shape[1], -1)), streams)

    def correct(self, predicted: Tensor, actual: Tensor) -> Tensor:
        weights, error = self.correction(self._route(actual)) + 1, actual - predicted[:, self.active]
        return torch.addcmul(predicted, weights[:, :, None], error[:, None])

    def _route(self, x: Tensor) -> Tensor:
        return self.router(self.router_norm(x) * self.router_scale).tanh()


def _as_large_as_the_first(streams: Tensor) -> Tensor:
    squares = streams.square().mean(2, keepdim=True)
    others = streams[:, 1:] * squares[:, :1].sqrt() / squares[:, 1:].clamp(min=_LEAST_SQUARE).sqrt()
    return torch.cat((streams[:, :1], others), 1)
