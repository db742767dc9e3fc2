"""Projections of the same rows whose weights are of different kinds, and so cannot share a launch."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from tilegym import ops
from tilegym.weights.norm import Norm, normalize


class Linear(Protocol):
    """Any kind of weight."""

    def linear(self, x: Tensor, norm: Norm | None, bias: Tensor | None, residual: Tensor | None) -> Tensor: ...


def gated_apart(x: Tensor, norm: Norm | None, gate: Linear, up: Linear, activation: str) -> Tensor:
    x = normalize(x, norm)
    return ops.gated_activation(gate.linear(x, None, None, None), up.linear(x, None, None, None), activation=activation)


def qkv_apart(x: Tensor, norm: Norm, weights: Sequence[Linear], biases: Sequence[Tensor | None]) -> list[Tensor]:
    x = norm(x)
    return [weight.linear(x, None, bias, None) for weight, bias in zip(weights, biases, strict=True)]
