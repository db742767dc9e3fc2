"""A linear layer as a weight in some format, a bias and adapters. Each function fuses as much as those allow."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tilegym import ops
from tilegym.backend.launching import side_by_side
from tilegym.weights.adapters import LowRank, expand, shrink
from tilegym.weights.dense import Dense
from tilegym.weights.norm import Norm, normalize
from tilegym.weights.quantized import Quantized

Weight = Dense | Quantized

_MOST_FUSED_ROWS = 512  # beyond which no product shares a launch, and a norm is worth making once


class Projection(NamedTuple):
    weight: Weight
    bias: Tensor | None = None
    adapters: tuple[LowRank, ...] = ()

    def __call__(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        """The norm comes before it, and the residual is added after."""
        if not self.adapters:
            return self.weight.linear(x, norm, self.bias, residual)
        return _project_adapted(x, norm, [self], residual=residual)[0]

    def split(self, sizes: Sequence[int]) -> list["Projection"]:
        """Views of runs of its output features."""
        runs = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0)))
        weights: Sequence[Weight] = self.weight.split(sizes)
        return [
            Projection(weight, None if self.bias is None else self.bias[run], tuple(x.rows(run) for x in self.adapters))
            for weight, run in zip(weights, runs, strict=True)
        ]


def project_each(x: Tensor, norm: Norm | None, projections: Sequence[Projection]) -> list[Tensor]:
    """Several projections of the same rows. Three can share a launch."""
    if any(projection.adapters for projection in projections):
        return _project_adapted(x, norm, projections)
    if norm is None or len(projections) < 3:
        return [projection(x, norm) for projection in projections]
    q, k, v, *rest = projections
    return [*q.weight.qkv(x, norm, k.weight, v.weight, (q.bias, k.bias, v.bias)), *project_each(x, norm, rest)]


def project_gated(x: Tensor, norm: Norm | None, gate: Projection, up: Projection, activation: str) -> Tensor:
    if gate.adapters or up.adapters:
        return _project_adapted(x, norm, [gate, up], activation=activation)[0]
    if gate.bias is None and up.bias is None:
        return gate.weight.gated(x, norm, up.weight, activation)
    return ops.gated_activation(gate(x, norm), up(x, norm), activation=activation)


def _project_adapted(x: Tensor, norm: Norm | None, group: Sequence[Projection], **ending: Any) -> list[Tensor]:
    """The base products are bare: DoRA's gains come before a bias or a residual, and any adapter before a gate."""
    if len(x) > _MOST_FUSED_ROWS:
        x, norm = normalize(x, norm), None
    adapters, biases = [each.adapters for each in group], [each.bias for each in group]
    results, parts = side_by_side(x, lambda: _multiply(x, norm, group), lambda: shrink(x, norm, adapters))
    return expand(parts, adapters, results, biases=biases, **ending)


def _multiply(x: Tensor, norm: Norm | None, group: Sequence[Projection]) -> list[Tensor]:
    bare = [Projection(projection.weight) for projection in group]
    if len(bare) == 2 and norm is not None:  # with a third that has no features, they share a launch
        bare.append(bare[1].split([0, bare[1].weight.out_features])[0])
    return project_each(x, norm, bare)[: len(group)]
