"""Products of one row with quantised weights whose rows are dense, in the manner of `gemm_one_row.py`.

A thread takes a run of columns in a few rows. It sums their products with the unscaled values, and scales that sum.
"""

from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym._quantized import FORMATS, QuantizedWeight
from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import quantized as configs
from tilegym.kernels.cutile.launch import as_argument
from tilegym.kernels.cutile.quantized_few_rows import as_fields, weights_of
from tilegym.kernels.cutile.quantized_formats import (
    Blocks,
    Layout,
    Packed,
    PackedChainKernel,
    gather_blocks,
    gather_codes,
    layout_for,
    scales_of,
    unscaled,
)
from tilegym.kernels.cutile.tile_math import Tile, activate, await_inputs
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.gemm import Norm, Product
from tilegym.kernels.shared.operands import cdiv


def fetch(layout: Layout, weights: tuple[Packed, ...], at: tuple[Tile, ...], step: Tile) -> tuple[Any, ...]:
    return tuple(
        (gather_codes(weight, layout, (*at, step)), gather_blocks(weight, layout, (*at, step)))
        for weight in ct.static_iter(weights)
    )


def multiply_row(
    layout: Layout,
    x: ct.Array,
    row: Tile,
    norm: Norm | None,
    weights: tuple[Packed, ...],
    at: tuple[Tile, ...],
    fetched: tuple[Any, ...],
) -> tuple[Tile, ...]:
    """That row of x times the rows `at` of each weight, whose first step has been `fetched`."""
    runs = layout.columns // layout.run
    columns = ct.arange(layout.columns, dtype=ct.int32).reshape((1, runs, layout.run))

    def product(inputs: Tile, weight: Packed, codes: Tile, blocks: Blocks) -> Tile:
        values = unscaled(weight, layout, at[-1], codes, blocks, ct.bfloat16).astype(ct.float32)
        return ct.sum(values * inputs, 2, keepdims=True) * scales_of(weight, layout, blocks).astype(ct.float32)

    sums = tuple(ct.zeros((layout.rows, runs, 1), ct.float32) for _ in ct.static_iter(weights))
    squares = ct.zeros((1, runs), ct.float32)
    for step in range(ct.cdiv(ct.int32(x.shape[1]), layout.columns)):
        ahead = fetch(layout, weights, at, step + 1)
        inputs = ct.gather(x, (row, step * layout.columns + columns)).astype(ct.float32)
        if norm is not None:
            squares += ct.sum(inputs * inputs, 2)
            inputs *= ct.gather(norm.weight, step * layout.columns + columns).astype(ct.float32) + norm.offset
        sums = tuple(sums[i] + product(inputs, weights[i], *fetched[i]) for i in ct.static_iter(range(len(weights))))
        fetched = ahead
    scale = 1.0 if norm is None else ct.rsqrt(ct.sum(squares) / ct.float32(x.shape[1]) + norm.eps)
    return tuple(ct.sum(total, (1, 2)) * scale for total in ct.static_iter(sums))


@PackedChainKernel
def quantized_gemv(
    first_block: int,
    tile: ct.Constant[RowTile],
    x: ct.Array,
    layout: ct.Constant[Layout],
    norm: tuple[Any, ...] | None,
    products: tuple[tuple[Any, ...], ...],
    activation: ct.Constant[str | None],
) -> None:
    """The blocks of each product follow those of the one before."""
    block = first_block + ct.bid(0)
    for product in ct.static_iter(products):
        blocks = ct.int32(ct.num_tiles(Product(*product).out, 1, (1, tile.rows)))
        if (block >= 0) & (block < blocks):
            _multiply(block, tile, x, layout, None if norm is None else Norm(*norm), Product(*product), activation)
        block -= blocks


def _multiply(
    block: Tile, tile: RowTile, x: ct.Array, layout: Layout, norm: Norm | None, product: Product, activation: str | None
) -> None:
    rows, weights = block * tile.rows + ct.arange(tile.rows, dtype=ct.int32), weights_of(product)
    fetched = fetch(layout, weights, (block,), 0)
    bias = 0.0 if product.bias is None else ct.gather(product.bias, rows)
    await_inputs(tile)
    residual = 0.0 if product.residual is None else ct.gather(product.residual, (0, rows))
    sums = multiply_row(layout, x, 0, norm, weights, (block,), fetched)
    result = activate(sums[0] + bias, activation)
    if product.up_weight is not None:
        result *= sums[1]
    ct.scatter(product.out, (0, rows), (result + residual).astype(product.out.dtype))


def one_row_layout(weight: QuantizedWeight, tile: RowTile, row_step: int = 1) -> Layout:
    """A run is at most the 16 bytes that a thread loads at once."""
    return layout_for(weight, tile.rows, tile.columns, row_step, 128 // FORMATS[weight.format].bits)


def launch_gemv(x: Tensor, norm: Norm | None, products: list[Product], activation: str | None) -> None:
    weight, operands = products[0].weight, 1 + (products[0].up_weight is not None)
    tile = configs.quantized_gemv(gpu_of(x), FORMATS[weight.format].bits, operands)
    blocks = sum(cdiv(product.out.shape[1], tile.rows) for product in products)
    arguments = (None if norm is None else as_argument(norm), tuple(map(as_fields, products)))
    quantized_gemv.launch(blocks, tile, x, one_row_layout(weight, tile), *arguments, activation)
