"""Unquantised weights, and the ops that multiply by them. Every other kind of weight has the same methods."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tilegym import ops
from tilegym.weights.mixed import Linear, gated_apart, qkv_apart
from tilegym.weights.norm import Norm, normalize


class Dense(NamedTuple):
    values: Tensor  # `[N,K]`, or `[E,N,K]` for experts

    @property
    def out_features(self) -> int:
        return self.values.shape[-2]

    def dequantize(self) -> Tensor:
        return self.values

    def split(self, sizes: Sequence[int]) -> list["Dense"]:
        return list(map(Dense, self.values.split(list(sizes), -2)))

    def linear(self, x: Tensor, norm: Norm | None, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        if norm is None or residual is not None:
            return ops.linear(normalize(x, norm), self.values, bias, residual=residual)
        return ops.norm_linear(x, norm.weight, norm.eps, self.values, bias, offset=norm.offset)

    def gated(self, x: Tensor, norm: Norm | None, up: Linear, activation: str) -> Tensor:
        if not isinstance(up, Dense):
            return gated_apart(x, norm, self, up, activation)
        if norm is None:
            return ops.gated_linear(x, self.values, up.values, activation=activation)
        weights = (self.values, up.values)
        return ops.norm_gated_linear(x, norm.weight, norm.eps, *weights, offset=norm.offset, activation=activation)

    def qkv(self, x: Tensor, norm: Norm, k: Linear, v: Linear, biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
        if not (isinstance(k, Dense) and isinstance(v, Dense)):
            return qkv_apart(x, norm, (self, k, v), biases)
        return ops.norm_qkv(x, norm.weight, norm.eps, self.values, k.values, v.values, *biases, offset=norm.offset)
