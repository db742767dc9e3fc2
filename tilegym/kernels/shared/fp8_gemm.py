"""Products of float8 with scales, as a backend's launcher meets them: on matrices, with the result allocated."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilegym.kernels.registration import KernelBackend
from tilegym.kernels.shared.defers import many_float8_tiles


class Scaled(NamedTuple):
    values: Tensor
    scales: Tensor


class ScaledProduct(NamedTuple):
    """`x @ weight.T + bias + residual` for one weight, or `activation(x @ gate.T) * (x @ up.T)` for two."""

    x: Scaled
    weights: tuple[Scaled, ...]
    block: list[int]
    bias: Tensor | None = None
    residual: Tensor | None = None
    activation: str | None = None


def register(
    backend: KernelBackend,
    multiply: Callable[[ScaledProduct, Tensor], None],
    declines: Callable[[Tensor, Tensor, list[int], torch.dtype], str | None],
) -> None:
    """`multiply` fills its second argument. `declines` takes x, a weight, the block and the result's dtype."""

    def implements(op: str, weights: int) -> Any:
        def declines_call(A: Tensor, B: Tensor, *rest: Any, **_: Any) -> str | None:
            return declines(A, B, *rest[-2:])

        def defers(A: Tensor, B: Tensor, *rest: Any, **options: Any) -> str | None:
            return many_float8_tiles(op, math.prod(A.shape[:-1]), weights * B.shape[0], (A, B, *rest), options)

        return backend.implements(op, declines=declines_call, defers=None if backend.name == "cuda" else defers)

    def run(product: ScaledProduct, dtype: torch.dtype) -> Tensor:
        (values, scales), (n, k), residual = product.x, product.weights[0].values.shape, product.residual
        out, m = values.new_empty((*values.shape[:-1], n), dtype=dtype), math.prod(values.shape[:-1])
        if not (m and n and k):  # an array with no elements cannot be described to TMA
            return functools.reduce(Tensor.add_, [x for x in (product.bias, residual) if x is not None], out.zero_())
        x = Scaled(values.reshape(m, k), scales.reshape(m, -1))
        multiply(product._replace(x=x, residual=None if residual is None else residual.reshape(m, n)), out.view(m, n))
        return out

    @implements("w8a8_block_fp8_matmul", weights=1)
    def w8a8_block_fp8_matmul(
        A: Tensor,
        B: Tensor,
        As: Tensor,
        Bs: Tensor,
        block_size: list[int],
        output_dtype: torch.dtype,
        *,
        bias: Tensor | None,
        residual: Tensor | None,
    ) -> Tensor:
        return run(ScaledProduct(Scaled(A, As), (Scaled(B, Bs),), block_size, bias, residual), output_dtype)

    @implements("w8a8_gated_matmul", weights=2)
    def w8a8_gated_matmul(
        A: Tensor,
        gate: Tensor,
        up: Tensor,
        As: Tensor,
        gate_scales: Tensor,
        up_scales: Tensor,
        block_size: list[int],
        output_dtype: torch.dtype,
        *,
        activation: str,
    ) -> Tensor:
        weights = (Scaled(gate, gate_scales), Scaled(up, up_scales))
        return run(ScaledProduct(Scaled(A, As), weights, block_size, activation=activation), output_dtype)
