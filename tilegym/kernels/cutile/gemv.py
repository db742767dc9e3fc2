"""Products of one row with a layer's weights, as in decoding one sequence. The time is that of reading the weights.

One row needs no tensor cores: a block multiplies a few weight rows by it, element by element, and sums once at the end.
An RMSNorm of the row is nearly free: its gains scale the row, and its one factor scales the sums.

Memory stays busy between kernels because a block asks for its first weights before it waits for the row.
"""

from dataclasses import dataclass
from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym.configs import cutile as configs
from tilegym.configs.cutile import RowTile
from tilegym.kernels.cutile.epilogue import finish_product
from tilegym.kernels.cutile.launch import ChainKernel, as_argument
from tilegym.kernels.cutile.tile_math import Tile, await_inputs, cdiv, store_rows


@dataclass(frozen=True)
class Norm:
    weight: Any
    eps: float
    offset: float


@dataclass(frozen=True)
class Product:
    """`out = activation(x @ weight.T + bias) * (x @ up_weight.T) + residual`"""

    weight: Any
    up_weight: Any
    bias: Any
    residual: Any
    out: Any


@ChainKernel
def gemv(
    first_block: int,
    tile: ct.Constant[RowTile],
    x: ct.Array,
    norm: tuple[Any, ...] | None,
    products: tuple[tuple[Any, ...], ...],
    activation: ct.Constant[str | None],
    loops: ct.Constant[bool],
) -> None:
    """The blocks of each product follow those of the one before. `loops` says that a row is longer than a tile."""
    block = first_block + ct.bid(0)
    for product in ct.static_iter(products):
        blocks = ct.int32(ct.num_tiles(Product(*product).out, 1, (1, tile.rows)))
        if (block >= 0) & (block < blocks):
            _multiply(block, tile, x, None if norm is None else Norm(*norm), Product(*product), activation, loops)
        block -= blocks


def _multiply(
    block: Tile, tile: RowTile, x: ct.Array, norm: Norm | None, product: Product, activation: str | None, loops: bool
) -> None:
    rows = block * tile.rows + ct.arange(tile.rows, dtype=ct.int32)[:, None]
    columns = ct.arange(tile.columns, dtype=ct.int32)[None, :]

    def fetch(matrix: ct.Array | None, start: Tile) -> Tile:
        return 0.0 if matrix is None else ct.gather(matrix, (rows, start + columns))

    def read(start: Tile) -> tuple[Tile, Tile]:
        values = ct.gather(x, (0, start + columns)).astype(ct.float32)
        if norm is None:
            return values, 0.0
        return values * (ct.gather(norm.weight, start + columns).astype(ct.float32) + norm.offset), values * values

    weights, up_weights = fetch(product.weight, 0), fetch(product.up_weight, 0)
    await_inputs(tile)
    inputs, squares = read(0)
    terms, up_terms = inputs * weights, inputs * up_weights
    if loops:
        for step in range(1, ct.int32(ct.num_tiles(x, 1, (1, tile.columns)))):
            inputs, more_squares = read(step * tile.columns)
            terms += inputs * fetch(product.weight, step * tile.columns)
            up_terms += inputs * fetch(product.up_weight, step * tile.columns)
            squares += more_squares
    scale = 1.0 if norm is None else ct.rsqrt(ct.sum(squares) / ct.float32(x.shape[1]) + norm.eps)
    up = None if product.up_weight is None else ct.sum(up_terms, 1)[None, :] * scale
    result = finish_product(ct.sum(terms, 1)[None, :] * scale, up, product.bias, product.residual, 0, block, activation)
    store_rows(product.out, (0, block), result)


def suits_gemv(x: Tensor, *weights: Tensor | None) -> bool:
    return x.shape[0] == 1 and all(weight is None or weight.stride(1) == 1 for weight in weights)


def launch_gemv(x: Tensor, norm: Norm | None, products: list[Product], activation: str | None) -> None:
    rows, depth = sum(product.weight.shape[0] for product in products), x.shape[1]
    tile = configs.gemv(rows, depth, norm is not None, products[0].up_weight is not None)
    blocks = sum(cdiv(product.weight.shape[0], tile.rows) for product in products)
    operands = (None if norm is None else as_argument(norm), tuple(map(as_argument, products)))
    gemv.launch(blocks, tile, x, *operands, activation, depth > tile.columns)
