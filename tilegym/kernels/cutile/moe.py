"""The experts of a mixture-of-experts layer.

`moe_routing.py` sorts the tokens so that every tile of rows has a single expert. `moe_gemm` is then an ordinary TMA-fed
matrix product; gathering rows inside its loop is 2.5x slower. It runs twice: gate, up and activation, then down.
"""

import cuda.tile as ct
from torch import Tensor

from tilegym.configs import cutile as configs
from tilegym.configs.cutile import GemmTile
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.moe_one_token import run_one_token
from tilegym.kernels.cutile.moe_routing import Routing
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.tile_math import ZERO, activate, dot
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared import moe as shared
from tilegym.kernels.shared.operands import cdiv, uses_tf32


@Kernel
def moe_gemm(
    first_block: int,
    tile: ct.Constant[GemmTile],
    rows: ct.Array,
    weights: ct.Array,
    used_tiles: ct.Array,
    tile_experts: ct.Array,
    out: ct.Array,
    products: ct.Array | None,
    activation: ct.Constant[str | None],
    tf32: ct.Constant[bool],
) -> None:
    """`weights` is `[E,2,N,K]`, gate then up, with an activation, and `[E,1,N,K]` without."""
    halves = 1 if activation is None else 2
    width = halves * tile.n
    row_tiles = ct.load(used_tiles, (0,), ())
    columns = ct.num_tiles(out, 1, (tile.m, tile.n))

    # The tensor cores take 64 rows at a time, so with fewer the weights go on that side.
    swapped = tile.m < 64

    for index in range(first_block + ct.bid(0), row_tiles * columns, ct.num_blocks(0)):
        row, column = divmod(index, columns)
        expert = ct.load(tile_experts, (row,), ())
        product = ct.zeros((width, tile.m) if swapped else (tile.m, width), ct.float32)
        for step in range(ct.num_tiles(rows, 1, (tile.m, tile.k))):
            inputs = ct.load(rows, (row, step), (tile.m, tile.k), padding_mode=ZERO, latency=tile.latency)
            shape = (1, halves, tile.n, tile.k)
            own = ct.load(weights, (expert, 0, column, step), shape, padding_mode=ZERO, latency=tile.latency)
            a, b = (own.reshape((width, tile.k)), inputs) if swapped else (inputs, own.reshape((width, tile.k)))
            product = dot(a, b.transpose(), product, tf32)
        if swapped:
            product = product.transpose()
        if activation is not None:
            gate, up = ct.extract(product, (0, 0), (tile.m, tile.n)), ct.extract(product, (0, 1), (tile.m, tile.n))
            if products is not None:  # `[2,rows,N]`, for the backward pass
                ct.store(products, (0, row, column), gate.astype(out.dtype)[None, :, :], allow_tma=not swapped)
                ct.store(products, (1, row, column), up.astype(out.dtype)[None, :, :], allow_tma=not swapped)
            product = activate(gate, activation) * up
        ct.store(out, (row, column), product.astype(out.dtype), allow_tma=not swapped)


def multiply(
    routing: Routing,
    tile: GemmTile,
    rows: Tensor,
    weights: Tensor,
    out: Tensor,
    products: Tensor | None = None,
    activation: str | None = None,
) -> None:
    blocks = min(routing.rows // tile.m * cdiv(out.shape[1], tile.n), tile.resident_blocks(gpu_of(rows)))
    tables = (routing.used_tiles, routing.tile_experts)
    moe_gemm.launch(blocks, tile, rows, weights, *tables, out, products, activation, uses_tf32(rows))


shared.register(BACKEND, shared.Launchers(Routing, multiply, configs.moe), run_one_token)
