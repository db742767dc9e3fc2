"""The experts of a mixture-of-experts layer.

`moe_routing.py` sorts the tokens so that every tile of rows has a single expert. `moe_gemm` is then an ordinary TMA-fed
matrix product; gathering rows inside its loop is 2.5x slower. It runs twice: gate, up and activation, then down.

A row of a product depends on no other row, so the junk in padding rows does no harm: they are never collected.
"""

import cuda.tile as ct
from torch import Tensor

from tilegym._layout import expert_rows
from tilegym.configs import cutile as configs
from tilegym.configs.cutile import GemmTile
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.moe_one_token import run_one_token
from tilegym.kernels.cutile.moe_routing import Routing
from tilegym.kernels.cutile.registration import implements, implements_step
from tilegym.kernels.cutile.tile_math import ZERO, activate, cdiv, dot, suits_tma, uses_tf32
from tilegym.kernels.devices import gpu_of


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


@implements("fused_moe")
def fused_moe(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, *, activation: str
) -> Tensor:
    if hidden_states.shape[0] == 1 and topk_ids.numel() and w2.numel() and w1.stride(2) == w2.stride(2) == 1:
        return run_one_token(hidden_states, w1, w2, topk_weights, topk_ids, activation)
    return _run_experts(hidden_states, w1, w2, topk_weights, topk_ids, activation, None)


@implements_step
def fused_moe_forward(
    x: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    products = x.new_empty((expert_rows(topk_ids.numel(), w1.shape[0]), w1.shape[1]))
    return _run_experts(x, w1, w2, topk_weights, topk_ids, activation, products), products


def _run_experts(
    x: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, activation: str, products: Tensor | None
) -> Tensor:
    (experts, _, inner), assignments = w2.shape, topk_ids.numel()
    if assignments == 0 or w2.numel() == 0:
        return x.new_zeros(x.shape)
    up, down = configs.moe(gpu_of(x), assignments // experts, x.element_size(), is_aligned(w1, w2))
    size = expert_rows(assignments, experts, up.m) if products is None else products.shape[0]
    routing = Routing(topk_ids, experts, size, up.m)
    rows, gated = routing.spread(x), x.new_empty((size, inner))
    halves = None if products is None else products.unflatten(1, (2, inner)).transpose(0, 1)
    multiply(routing, up, rows, w1.unflatten(1, (2, inner)), gated, halves, activation)
    multiply(routing, down, gated, w2[:, None], rows)  # the tokens' copies are spent, and make room for the results
    return routing.collect(rows, topk_weights)


def is_aligned(w1: Tensor, w2: Tensor) -> bool:
    return suits_tma(w1, w2) and w2.shape[1] % 8 == 0 and w2.shape[2] % 8 == 0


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
