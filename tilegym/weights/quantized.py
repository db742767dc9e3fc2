"""Weights that stay packed, and the ops that multiply by them."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilegym import ops
from tilegym.backend.implementation import needs_gradient
from tilegym.ops._gradients.quantized import gradient_stays_packed, quantized_input_gradient
from tilegym.ops._quantized import linear_stays_packed
from tilegym.ops._quantized_unpacking import add_transposed_in_parts
from tilegym.weights.mixed import Linear, gated_apart, qkv_apart
from tilegym.weights.norm import Norm, as_keywords


class Quantized(NamedTuple):
    values: ops.QuantizedWeight
    dtype: torch.dtype  # that the model computes in

    @property
    def out_features(self) -> int:
        return self.values.out_features

    def fp8_group(self, x: Tensor) -> int | None:
        """How many of x's features share a scale, if they are rounded to float8 first."""
        return None

    def dequantize(self) -> Tensor:
        return ops.dequantize(self.values, self.dtype)

    def split(self, sizes: Sequence[int]) -> list["Quantized"]:
        runs = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [Quantized(self.values.narrow_rows(*run), self.dtype) for run in runs]

    def linear(self, x: Tensor, norm: Norm | None, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        return ops.quantized_linear(x, self.values, bias, residual=residual, **self._inputs(x, norm))

    def add_input_gradient(self, total: Tensor, grad: Tensor) -> Tensor:
        """`total + grad @ weight` with no autograd, for `[M,K]` and `[M,N]` of one dtype. It may overwrite `total`."""
        if needs_gradient(total, grad):
            total, grad = total.detach(), grad.detach()
        if self.stays_packed(grad, transposed=True):
            return quantized_input_gradient(grad, self.values, total)
        return add_transposed_in_parts(total, grad, self.values)

    def stays_packed(self, x: Tensor, transposed: bool = False) -> bool:
        """Whether `linear` of x needs no scratch memory; or if transposed, `add_input_gradient` with x for `grad`."""
        return gradient_stays_packed(x, self.values, None) if transposed else linear_stays_packed(x, self.values)

    def gated(self, x: Tensor, norm: Norm | None, up: Linear, activation: str) -> Tensor:
        if not (isinstance(up, Quantized) and up.fp8_group(x) == self.fp8_group(x)):
            return gated_apart(x, norm, self, up, activation)
        return ops.quantized_gated_linear(x, self.values, up.values, activation=activation, **self._inputs(x, norm))

    def qkv(self, x: Tensor, norm: Norm, k: Linear, v: Linear, biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
        if not (
            isinstance(k, Quantized)
            and isinstance(v, Quantized)
            and k.fp8_group(x) == v.fp8_group(x) == self.fp8_group(x)
        ):
            return qkv_apart(x, norm, (self, k, v), biases)
        return ops.quantized_qkv(x, self.values, k.values, v.values, *biases, **self._inputs(x, norm))

    def _inputs(self, x: Tensor, norm: Norm | None) -> dict[str, Any]:
        return {**as_keywords(norm), "fp8_group": self.fp8_group(x)}
