"""Float8 weights whose checkpoint has the activations quantised too, as they come: per token, or per block of a row.

Many rows are quantised once for a group of projections, and multiplied on the float8 tensor cores. A few rows are bound
by reading the weights, so they take `Quantized`'s way, rounded to the same values. So do any that no float8 kernel
serves. Rows in fp32 are left as they are.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tilegym import ops
from tilegym.backend.implementation import REFERENCE, needs_gradient
from tilegym.backend.op import get_op
from tilegym.backend.selector import get_current_backend, load_built_in_backends
from tilegym.weights.mixed import Linear
from tilegym.weights.norm import Norm
from tilegym.weights.quantized import Quantized

FEW_ROWS = 64


class _Blocks(NamedTuple):
    """A weight's own rows, as the float8 products take them."""

    codes: Tensor
    scales: Tensor
    block: tuple[int, int]

    def times(self, x: Tensor, rows: tuple[Tensor, Tensor], bias: Tensor | None, residual: Tensor | None) -> Tensor:
        values, scales = rows
        return ops.w8a8_block_fp8_matmul(
            values, self.codes, scales, self.scales, self.block, x.dtype, bias=bias, residual=residual
        )


class W8A8(Quantized):
    """Its `values` are in the format "e4m3". A row of x gets a scale for each block's width."""

    __slots__ = ()

    def fp8_group(self, x: Tensor) -> int | None:
        return self.values.block[1] if x.itemsize == 2 else None

    def split(self, sizes: Sequence[int]) -> list[Quantized]:
        return [W8A8(*part) for part in super().split(sizes)]

    def linear(self, x: Tensor, norm: Norm | None, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        if not (found := _in_float8(x, (self,), (bias, residual))):
            return super().linear(x, norm, bias, residual)
        return found[0].times(x, _quantize(x, norm, found[0]), bias, residual)

    def gated(self, x: Tensor, norm: Norm | None, up: Linear, activation: str) -> Tensor:
        found = _in_float8(x, (self, up), ())
        if not found or found[0].block != found[1].block:
            return super().gated(x, norm, up, activation)
        (gate, other), (values, scales) = found, _quantize(x, norm, found[0])
        operands = (values, gate.codes, other.codes, scales, gate.scales, other.scales)
        return ops.w8a8_gated_matmul(*operands, gate.block, x.dtype, activation=activation)

    def qkv(self, x: Tensor, norm: Norm, k: Linear, v: Linear, biases: Sequence[Tensor | None]) -> Sequence[Tensor]:
        if not (found := _in_float8(x, (self, k, v), biases)):
            return super().qkv(x, norm, k, v, biases)
        rows = _quantize(x, norm, found[0])
        return [weight.times(x, rows, bias, None) for weight, bias in zip(found, biases, strict=True)]


def _quantize(x: Tensor, norm: Norm | None, weight: _Blocks) -> tuple[Tensor, Tensor]:
    if norm is None:
        return ops.per_token_group_quant_fp8(x, weight.block[1])
    return ops.rms_norm_quant_fp8(x, norm.weight, norm.eps, weight.block[1], offset=norm.offset)


def _in_float8(x: Tensor, weights: Sequence[Linear], added: Sequence[Tensor | None]) -> list[_Blocks]:
    """All the weights, if one quantised `x` serves them; or else none."""
    if math.prod(x.shape[:-1]) <= FEW_ROWS or x.itemsize != 2 or needs_gradient(x):
        return []
    if any(term is not None and term.dtype != x.dtype for term in added):
        return []
    found = [own for weight in weights if isinstance(weight, W8A8) and (own := _blocks_of(weight.values))]
    widths = {own.block[1] for own in found}
    return found if len(found) == len(weights) and len(widths) == 1 and _has_kernels(x, *widths) else []


def _blocks_of(weight: ops.QuantizedWeight) -> _Blocks | None:
    """None for sizes that TMA cannot take, and for rows that start within one block and go on into the next."""
    (n, k), first = weight.shape, weight.first_row
    down, across = weight.block[0], min(weight.block[1], k)
    top, bottom = first // down, (first + n - 1) // down + 1
    if k % 16 or n % 8 or not (n and k) or (across < k and across % 32) or (first % down and bottom - top > 1):
        return None
    codes, scales = weight.codes, weight.scales
    if weight.rows is not None:
        codes, scales = codes[first : first + n], scales[top:bottom]
    return _Blocks(codes, scales, (down, across))


def _has_kernels(x: Tensor, group_size: int) -> bool:
    """The backend that has the quantiser has the products too."""
    load_built_in_backends()
    quantizer = get_op("per_token_group_quant_fp8")
    return get_current_backend() != REFERENCE and quantizer.refusal("cutile", (x, group_size), {}) is None
