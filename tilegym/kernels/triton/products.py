"""What the matrix-product kernels share: their operands, and what they do to a finished accumulator."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilegym.kernels.shared.gemm import Product
from tilegym.kernels.triton.arrays import (
    MaybeArray,
    Record,
    Tile,
    Tiled,
    as_array,
    describe,
    fetch_tile,
    has_dense_rows,
    load,
)
from tilegym.kernels.triton.tile_math import activate


class Layer(NamedTuple):
    """A `Product`, and the number of its weight's rows."""

    weight: Any
    up_weight: Any
    bias: Any
    residual: Any
    out: Any
    width: int


def as_layer(product: Product) -> Layer:
    return Layer._make([*map(as_array, vars(product).values()), product.out.shape[1]])


def one_or_three(layers: tuple[Layer, ...]) -> tuple[Any, ...]:
    """Three arguments, and whether all are there: Triton 3.6 can neither index nor test records that hold None.

    Of two, the second also fills the third place, for which no blocks are launched.
    """
    return (*layers, None, None, False) if len(layers) == 1 else (*layers[:2], layers[-1], True)


def is_describable(*matrices: Tensor | None) -> bool:
    return all(x is None or has_dense_rows(x) or has_dense_rows(x.mT) for x in matrices)


def as_operand(x: Tensor | None, rows: int, depth: int, by_tma: bool) -> tuple[Any, bool]:
    """For `fetch_operand`. A descriptor's last axis must be dense, so it may be that of the transpose."""
    if x is None or not by_tma:
        return x, False
    return (describe(x, rows, depth), False) if has_dense_rows(x) else (describe(x.mT, depth, rows), True)


@triton.jit
def fetch_operand(
    x: Tiled,
    outer: Record,
    corner: Record,
    ends: Record,
    rows: tl.constexpr,
    depth: tl.constexpr,
    transposed: tl.constexpr,
) -> Tile:
    if transposed:
        tile = fetch_tile(x, outer, (corner[1], corner[0]), (ends[1], ends[0]), depth, rows).T
    else:
        tile = fetch_tile(x, outer, corner, ends, rows, depth)
    return tile


@triton.jit
def with_bias(product: Tile, bias: MaybeArray, columns: Tile, width: Tile) -> Tile:
    if bias is not None:
        product += load(bias, (columns,), columns < width)
    return product


@triton.jit
def finish(product: Tile, up: Tile, residual: MaybeArray, at: Record, inside: Tile, activation: tl.constexpr) -> Tile:
    """`activation(product) * up + residual`, where `up` may be None."""
    result = activate(product, activation)
    if up is not None:
        result *= up
    if residual is not None:
        result += load(residual, at, inside)
    return result
