"""Products of up to 256 rows with quantised weights, on the tensor cores.

The weights take the side of the product that can come from registers, so the sums are transposed. Their codes arrive
by TMA, and each thread unpacks just those that it then multiplies. That work is what takes the time, and it needs
several blocks on each multiprocessor. So blocks also split the depth, and a second kernel adds their parts in order.
"""

import dataclasses
from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs.cutile import GemmTile, RowTile
from tilegym.configs.cutile import quantized as configs
from tilegym.kernels.cutile.epilogue import finish_product
from tilegym.kernels.cutile.quantized_formats import (
    Blocks,
    Layout,
    Packed,
    PackedChainKernel,
    as_packed,
    gather_blocks,
    layout_for,
    load_codes,
    unpack,
)
from tilegym.kernels.cutile.tile_math import ZERO, Tile, await_inputs, dot, load_rows, store_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.gemm import Product
from tilegym.kernels.shared.operands import cdiv, uses_tf32


def multiply_tile(
    tile: GemmTile,
    layout: Layout,
    x: ct.Array,
    row: Tile,
    weights: tuple[Packed, ...],
    at: tuple[Tile, ...],
    split: Tile,
    splits: Tile,
    tf32: bool,
) -> tuple[Tile, ...]:
    """A tile of x's rows times the rows `at` of each weight, over one of `splits` parts of the depth."""
    steps = ct.num_tiles(x, 1, (tile.m, tile.k))
    first, last = split * steps // splits, (split + 1) * steps // splits

    def blocks_at(step: Tile) -> tuple[Any, ...]:
        return tuple(gather_blocks(weight, layout, (*at, step)) for weight in ct.static_iter(weights))

    def add(step: Tile, inputs: Tile, weight: Packed, own: Blocks, total: Tile) -> Tile:
        codes = load_codes(weight, layout, (*at, step), tile.latency)
        return dot(unpack(weight, layout, at[-1], codes, own, x.dtype), inputs.transpose(), total, tf32)

    sums, blocks = tuple(ct.zeros((tile.n, tile.m), ct.float32) for _ in ct.static_iter(weights)), blocks_at(first)
    for step in range(first, last):
        ahead = blocks_at(step + 1)  # the compiler loads only TMA's tiles ahead
        inputs = ct.load(x, (row, step), (tile.m, tile.k), padding_mode=ZERO, latency=tile.latency)
        sums = tuple(add(step, inputs, weights[i], blocks[i], sums[i]) for i in ct.static_iter(range(len(weights))))
        blocks = ahead
    return tuple(total.transpose() for total in ct.static_iter(sums))


@PackedChainKernel
def quantized_few_rows(
    first_block: int,
    tile: ct.Constant[GemmTile],
    x: ct.Array,
    layout: ct.Constant[Layout],
    products: tuple[tuple[Any, ...], ...],
    parts: ct.Array | None,
    activation: ct.Constant[str | None],
    tf32: ct.Constant[bool],
) -> None:
    """The tiles of each product follow those of the one before, and so do their columns in `parts`."""
    rest, row = divmod(first_block + ct.bid(0), ct.num_tiles(x, 0, (tile.m, tile.k)))
    splits = 1 if parts is None else ct.int32(parts.shape[1])
    place, split = divmod(rest, splits)
    product, column = _find_product(products, place, tile.n)
    await_inputs(tile)
    sums = multiply_tile(tile, layout, x, row, weights_of(product), (column,), split, splits, tf32)
    if parts is None:
        _finish(sums, product, row, column, activation)
    else:
        for operand in ct.static_iter(range(len(sums))):
            store_rows(parts, (operand, split, row, place), sums[operand])


@PackedChainKernel
def quantized_add_parts(
    first_block: int,
    tile: ct.Constant[RowTile],
    parts: ct.Array,
    products: tuple[tuple[Any, ...], ...],
    splits: ct.Constant[int],
    operands: ct.Constant[int],
    activation: ct.Constant[str | None],
) -> None:
    row, place = divmod(first_block + ct.bid(0), ct.num_tiles(parts, 3, (1, 1, 1, tile.columns)))
    product, column = _find_product(products, place, tile.columns)

    def total(operand: int) -> Tile:
        sums = load_rows(parts, (operand, 0, row, place), tile)
        for split in ct.static_iter(range(1, splits)):
            sums += load_rows(parts, (operand, split, row, place), tile)
        return sums

    await_inputs(tile)
    _finish(tuple(total(operand) for operand in ct.static_iter(range(operands))), product, row, column, activation)


def _find_product(products: tuple[tuple[Any, ...], ...], column: Tile, width: int) -> tuple[Product, Tile]:
    fields = products[0]
    for later in ct.static_iter(products[1:]):
        columns = ct.cdiv(ct.int32(Product(*fields).out.shape[1]), width)
        if column >= columns:
            column, fields = column - columns, later
    return Product(*fields), column


def _finish(sums: tuple[Tile, ...], product: Product, row: Tile, column: Tile, activation: str | None) -> None:
    result = finish_product(sums[0], sums[1] if len(sums) > 1 else None, product.bias, None, row, column, activation)
    if product.residual is not None:
        result += load_rows(product.residual, (row, column), RowTile(*result.shape))
    store_rows(product.out, (row, column), result)


def weights_of(product: Product) -> tuple[Packed, ...]:
    weight = Packed(*product.weight)
    return (weight,) if product.up_weight is None else (weight, Packed(*product.up_weight))


def as_fields(product: Product) -> tuple[Any, ...]:
    up_weight = None if product.up_weight is None else as_packed(product.up_weight)
    return as_packed(product.weight), up_weight, product.bias, product.residual, product.out


def launch_few_rows(x: Tensor, products: list[Product], activation: str | None) -> None:
    fields = tuple(map(as_fields, products))
    if len(set(map(_types, fields))) > 1:  # the kernel can only choose between arrays of one type
        for product in products:
            launch_few_rows(x, [product], activation)
        return
    (m, k), weight, operands = x.shape, products[0].weight, 1 + (products[0].up_weight is not None)
    widths = [product.out.shape[1] for product in products]
    tile = configs.quantized_few_rows(
        gpu_of(x), configs.row_class(m), sum(widths), k, operands, *configs.traits(weight, x.element_size())
    )
    layout, columns = layout_for(weight, tile.n, tile.k), sum(cdiv(width, tile.n) for width in widths)
    parts = None if tile.splits == 1 else x.new_empty((operands, tile.splits, m, columns * tile.n), dtype=torch.float32)
    blocks = cdiv(m, tile.m) * columns * tile.splits
    for_any_splits = dataclasses.replace(tile, splits=1)  # one compile serves them all
    quantized_few_rows.launch(blocks, for_any_splits, x, layout, fields, parts, activation, uses_tf32(x))
    if parts is not None:
        adder, ends = configs.part_adder(tile), tuple((None, None, *own[2:]) for own in fields)
        quantized_add_parts.launch(cdiv(m, adder.rows) * columns, adder, parts, ends, tile.splits, operands, activation)


def _types(fields: Any) -> Any:
    if isinstance(fields, tuple):
        return tuple(map(_types, fields))
    return (fields.dtype, quantized_few_rows.layout_of(fields)) if isinstance(fields, Tensor) else type(fields)
