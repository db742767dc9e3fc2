"""Matrix products with 1 to 16 rows, as in decoding. The time is that of reading the weights, so every
multiprocessor has to be reading all the time.

One row needs no tensor cores: a block multiplies a few weight rows by it, element by element, and sums once at the end.
With more rows, or a gate, the weights take the tensor cores' long side. Where that leaves too few tiles, blocks also
split the depth, and a second kernel adds their parts in a fixed order.
"""

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs import cutile as configs
from tilegym.configs.cutile import GemmTile, RowTile
from tilegym.kernels.cutile.epilogue import finish_product
from tilegym.kernels.cutile.launch import Kernel, gpu_of
from tilegym.kernels.cutile.tile_math import ZERO, Tile, cdiv, dot, store_rows, suits_tma, uses_tf32

MAX_ROWS = 16


@Kernel
def gemm_one_row(
    first_block: int,
    tile: ct.Constant[GemmTile],
    x: ct.Array,
    weight: ct.Array,
    bias: ct.Array | None,
    residual: ct.Array | None,
    out: ct.Array,
    activation: ct.Constant[str | None],
) -> None:
    column = first_block + ct.bid(0)
    products = ct.zeros((tile.n, tile.k), ct.float32)
    for step in range(ct.num_tiles(x, 1, (1, tile.k))):
        inputs = ct.load(x, (0, step), (1, tile.k), padding_mode=ZERO, allow_tma=False).astype(ct.float32)
        products += inputs * ct.load(weight, (column, step), (tile.n, tile.k), padding_mode=ZERO, allow_tma=False)
    product = ct.sum(products, 1)[None, :]
    store_rows(out, (0, column), finish_product(product, None, bias, residual, 0, column, activation))


@Kernel
def gemm_few_rows(
    first_block: int,
    tile: ct.Constant[GemmTile],
    x: ct.Array,
    weight: ct.Array,
    up_weight: ct.Array | None,
    bias: ct.Array | None,
    residual: ct.Array | None,
    out: ct.Array,
    parts: ct.Array | None,
    activation: ct.Constant[str | None],
    tf32: ct.Constant[bool],
) -> None:
    column, split = divmod(first_block + ct.bid(0), tile.splits)
    steps = ct.num_tiles(x, 1, (tile.m, tile.k))

    def weights(matrix: ct.Array, step: Tile) -> Tile:
        return ct.load(matrix, (column, step), (tile.n, tile.k), padding_mode=ZERO, latency=tile.latency)

    product, up = ct.zeros((tile.n, tile.m), ct.float32), ct.zeros((tile.n, tile.m), ct.float32)
    for step in range(split * steps // tile.splits, (split + 1) * steps // tile.splits):
        inputs = ct.load(x, (0, step), (tile.m, tile.k), padding_mode=ZERO, latency=tile.latency).transpose()
        product = dot(weights(weight, step), inputs, product, tf32)
        if up_weight is not None:
            up = dot(weights(up_weight, step), inputs, up, tf32)
    product, up = product.transpose(), up.transpose()
    if parts is None:
        result = finish_product(product, None if up_weight is None else up, bias, residual, 0, column, activation)
        store_rows(out, (0, column), result)
    else:
        ct.store(parts, (0, split, 0, column), product[None, None, :, :], allow_tma=False)
        if up_weight is not None:
            ct.store(parts, (1, split, 0, column), up[None, None, :, :], allow_tma=False)


@Kernel
def gemm_add_parts(
    first_block: int,
    tile: ct.Constant[RowTile],
    parts: ct.Array,
    bias: ct.Array | None,
    residual: ct.Array | None,
    out: ct.Array,
    gated: ct.Constant[bool],
    activation: ct.Constant[str | None],
) -> None:
    row, column = divmod(first_block + ct.bid(0), ct.num_tiles(out, 1, (1, tile.columns)))

    def total(operand: int) -> Tile:
        shape = (1, tile.rows, 1, tile.columns)
        return ct.sum(ct.load(parts, (operand, 0, row, column), shape, padding_mode=ZERO, allow_tma=False), (0, 1))

    up = total(1) if gated else None
    store_rows(out, (row, column), finish_product(total(0), up, bias, residual, row, column, activation))


def launch_skinny(
    x: Tensor,
    weight: Tensor,
    up_weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    activation: str | None,
) -> None:
    (m, k), n, gated = x.shape, out.shape[1], up_weight is not None
    if m == 1 and not gated and weight.stride(1) == 1:
        tile = configs.ONE_ROW_GEMM
        gemm_one_row.launch(cdiv(n, tile.n), tile, x, weight, bias, residual, out, activation)
        return
    operands = (x, weight, up_weight, bias, residual, out)
    tile = configs.few_rows_gemm(gpu_of(x), n, k, x.element_size(), suits_tma(x, weight))
    parts = x.new_empty((1 + gated, tile.splits, m, n), dtype=torch.float32) if tile.splits > 1 else None
    gemm_few_rows.launch(cdiv(n, tile.n) * tile.splits, tile, *operands, parts, activation, uses_tf32(x))
    if parts is not None:
        adder = RowTile(configs.next_power_of_2(tile.splits), 512)
        gemm_add_parts.launch(m * cdiv(n, adder.columns), adder, parts, bias, residual, out, gated, activation)
