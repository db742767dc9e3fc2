"""Matrix products with 2 to 256 rows, as in decoding a batch. The time is mostly that of reading the weights, so nearly
every multiprocessor has to be reading all the time, and none may be left with a second helping at the end.

A block makes one tile of the result. Three things bring the number of tiles near that of the multiprocessors:

    too few      blocks also split the depth, and a second kernel adds their parts in a fixed order;
                 or several products of the same rows, such as q, k and v, share one launch
    too many     a tile's sides are powers of two, so each block takes a narrow extra tile as well:
                 18944 columns are 148 tiles of 128, but 132 of 128 + 16

                 |  0  |  1  |  2  | ... | 131 |0|1|2|...|
"""

from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs.cutile import FewRowsTile, RowTile
from tilegym.configs.cutile import gemm as configs
from tilegym.kernels.cutile.epilogue import finish_product
from tilegym.kernels.cutile.launch import AnyLengthChainKernel, as_argument
from tilegym.kernels.cutile.tile_math import ZERO, Tile, await_inputs, dot, load_rows, store_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.gemm import Product
from tilegym.kernels.shared.operands import cdiv, suits_tma, uses_tf32


@AnyLengthChainKernel
def gemm_few_rows(
    first_block: int,
    tile: ct.Constant[FewRowsTile],
    x: ct.Array,
    products: tuple[tuple[Any, ...], ...],
    parts: ct.Array | None,
    activation: ct.Constant[str | None],
    tf32: ct.Constant[bool],
) -> None:
    """The blocks of each product follow those of the one before. With `parts` there is one product, with no addends."""
    # Blocks that read the same weights are neighbours, so all but the first find them in the L2 cache.
    rest, row = divmod(first_block + ct.bid(0), ct.num_tiles(x, 0, (tile.m, tile.k)))
    column, split = divmod(rest, tile.splits)

    # Choosing the arrays leaves one loop. With a loop for each product, each would get a third of shared memory.
    weight, up_weight, bias, residual, out = products[0]
    for later in ct.static_iter(products[1:]):
        if column >= _count_columns(out, tile):
            column -= _count_columns(out, tile)
            weight, _, bias, _, out = later
    product = Product(weight, up_weight, bias, residual, out)

    # The tensor cores take 64 rows at a time. With fewer, the weights take that side and the sums are transposed.
    def turned(sums: Tile) -> Tile:
        return sums.transpose() if tile.m < 64 else sums

    def load(matrix: ct.Array, index: Tile, step: Tile, size: int) -> Tile:
        return ct.load(matrix, (index, step), (size, tile.k), padding_mode=ZERO, latency=tile.latency)

    def multiply(inputs: Tile, matrix: ct.Array | None, index: Tile, step: Tile, size: int, sums: Tile) -> Tile:
        if matrix is None:
            return sums
        weights = load(matrix, index, step, size)
        if tile.m < 64:
            return dot(weights, inputs.transpose(), sums, tf32)
        return dot(inputs, weights.transpose(), sums, tf32)

    # Where it can, the sum starts from its addends, which then load beside the first weights and not after the last.
    # fp32 would show that each step is rounded at their size.
    starts_from_addends = activation is None and up_weight is None and x.dtype != ct.float32

    def start(index: Tile, size: int) -> tuple[Tile, Tile]:
        zeros = ct.zeros((tile.m, size), ct.float32)
        return turned(_finish(zeros, None, product, row, index, None) if starts_from_addends else zeros), turned(zeros)

    def write(index: Tile, sums: Tile, up: Tile) -> None:
        if parts is not None:
            _store_part(parts, (0, split, row, index), turned(sums))
            if up_weight is not None:
                _store_part(parts, (1, split, row, index), turned(up))
        elif starts_from_addends:
            store_rows(out, (row, index), turned(sums))
        else:
            store_rows(out, (row, index), _finish(turned(sums), turned(up), product, row, index, activation))

    await_inputs(tile)
    sums, up = start(column, tile.n)
    if tile.extra:
        extra = _count_columns(out, tile) * (tile.n // tile.extra) + column
        loaded = ct.minimum(extra, ct.num_tiles(out, 1, (1, tile.extra)) - 1)  # past the end, nothing is stored
        extra_sums, extra_up = start(extra, tile.extra)
    steps = ct.num_tiles(x, 1, (tile.m, tile.k))
    for step in range(split * steps // tile.splits, (split + 1) * steps // tile.splits):
        inputs = load(x, row, step, tile.m)
        sums = multiply(inputs, weight, column, step, tile.n, sums)
        up = multiply(inputs, up_weight, column, step, tile.n, up)
        if tile.extra:
            extra_sums = multiply(inputs, weight, loaded, step, tile.extra, extra_sums)
            extra_up = multiply(inputs, up_weight, loaded, step, tile.extra, extra_up)
    write(column, sums, up)
    if tile.extra:
        write(extra, extra_sums, extra_up)


def _count_columns(out: ct.Array, tile: FewRowsTile) -> Tile:
    return ct.cdiv(ct.int32(out.shape[1]), tile.n + tile.extra)


def _store_part(parts: ct.Array, at: tuple[Tile, ...], sums: Tile) -> None:
    if sums.shape[0] <= 128:
        store_rows(parts, at, sums)
    else:  # a scatter would pass through shared memory whole, and leave the weights room for one step
        ct.store(parts, at, sums[None, None, :, :])


def _finish(sums: Tile, up: Tile | None, product: Product, row: Tile, column: Tile, activation: str | None) -> Tile:
    """The residual is gathered: TMA would take shared memory from the weights."""
    result = finish_product(
        sums, None if product.up_weight is None else up, product.bias, None, row, column, activation
    )
    if product.residual is not None:
        result = result + load_rows(product.residual, (row, column), RowTile(*result.shape))
    return result


@AnyLengthChainKernel
def gemm_add_parts(
    first_block: int,
    tile: ct.Constant[RowTile],
    parts: ct.Array,
    fields: tuple[Any, ...],
    splits: ct.Constant[int],
    activation: ct.Constant[str | None],
) -> None:
    product = Product(*fields)
    row, column = divmod(first_block + ct.bid(0), ct.num_tiles(product.out, 1, (1, tile.columns)))

    def total(operand: int) -> Tile:
        sums = load_rows(parts, (operand, 0, row, column), tile)
        for split in ct.static_iter(range(1, splits)):
            sums += load_rows(parts, (operand, split, row, column), tile)
        return sums

    await_inputs(tile)
    up = None if product.up_weight is None else total(1)
    store_rows(product.out, (row, column), _finish(total(0), up, product, row, column, activation))


def launch_few_rows(x: Tensor, product: Product, activation: str | None) -> None:
    weight, up_weight, _, _, out = fields = as_argument(product)
    (m, k), n, gated = x.shape, out.shape[1], up_weight is not None
    aligned = suits_tma(x, weight, up_weight)
    tile = configs.few_rows_gemm(gpu_of(x), configs.row_class(m), n, k, x.element_size(), gated, aligned)
    blocks = cdiv(m, tile.m) * cdiv(n, tile.n + tile.extra) * tile.splits
    if tile.splits == 1:
        gemm_few_rows.launch(blocks, tile, x, (fields,), None, activation, uses_tf32(x))
        return
    parts, adder = x.new_empty((1 + gated, tile.splits, m, n), dtype=torch.float32), configs.PART_ADDER
    gemm_few_rows.launch(blocks, tile, x, ((weight, up_weight, None, None, out),), parts, None, uses_tf32(x))
    gemm_add_parts.launch(m * cdiv(n, adder.columns), adder, parts, fields, tile.splits, activation)


def launch_stacked(x: Tensor, products: list[Product]) -> None:
    fields, layout_of = tuple(map(as_argument, products)), gemm_few_rows.layout_of
    if len({tuple(None if array is None else layout_of(array) for array in arrays) for arrays in fields}) > 1:
        for product in products:  # the kernel can only choose between arrays of one type
            launch_few_rows(x, product, None)
        return
    (m, k), widths = x.shape, [product.out.shape[1] for product in products]
    aligned = suits_tma(x, products[0].weight)
    tile = configs.stacked_gemm(gpu_of(x), configs.row_class(m, 32), sum(widths), k, x.element_size(), aligned)
    blocks = cdiv(m, tile.m) * sum(cdiv(width, tile.n + tile.extra) for width in widths)
    gemm_few_rows.launch(blocks, tile, x, fields, None, None, uses_tf32(x))
