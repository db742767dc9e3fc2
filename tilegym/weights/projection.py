"""A linear layer as a weight in some format, a bias and adapters. Each function fuses as much as those allow."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tilegym import ops
from tilegym.weights.adapters import LowRank
from tilegym.weights.dense import Dense
from tilegym.weights.norm import Norm, normalize
from tilegym.weights.quantized import Quantized

Weight = Dense | Quantized


class Projection(NamedTuple):
    weight: Weight
    bias: Tensor | None = None
    adapters: tuple[LowRank, ...] = ()

    def __call__(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        """The norm comes before it, and the residual is added after."""
        if not self.adapters:
            return self.weight.linear(x, norm, self.bias, residual)
        x = normalize(x, norm)
        if residual is not None and any(adapter.gains is not None for adapter in self.adapters):
            return residual + self(x)
        return self.adapted(self.weight.linear(x, None, self.bias, residual), x)

    def adapted(self, result: Tensor, x: Tensor) -> Tensor:
        """`result` is that of the weight and the bias, and is overwritten."""
        for adapter in self.adapters:
            adapter.add_to(result, x, self.bias)
        return result

    def split(self, sizes: Sequence[int]) -> list["Projection"]:
        """Views of runs of its output features."""
        runs = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0)))
        return [
            Projection(weight, None if self.bias is None else self.bias[run], tuple(x.rows(run) for x in self.adapters))
            for weight, run in zip(self.weight.split(sizes), runs, strict=True)
        ]


def project_each(x: Tensor, norm: Norm | None, projections: Sequence[Projection]) -> list[Tensor]:
    """Several projections of the same rows. Three can share a launch."""
    if norm is None or len(projections) < 3:
        return [projection(x, norm) for projection in projections]
    q, k, v, *rest = projections
    results = q.weight.qkv(x, norm, k.weight, v.weight, (q.bias, k.bias, v.bias))
    if q.adapters or k.adapters or v.adapters:
        normed = norm(x)
        results = [own.adapted(result, normed) for own, result in zip((q, k, v), results, strict=True)]
    return [*results, *project_each(x, norm, rest)]


def project_gated(x: Tensor, norm: Norm | None, gate: Projection, up: Projection, activation: str) -> Tensor:
    if gate.bias is None and up.bias is None and not gate.adapters and not up.adapters:
        return gate.weight.gated(x, norm, up.weight, activation)
    if gate.adapters or up.adapters:
        x, norm = normalize(x, norm), None
    return ops.gated_activation(gate(x, norm), up(x, norm), activation=activation)
