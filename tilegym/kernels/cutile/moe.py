"""The experts of a mixture-of-experts layer, in six launches with no wait for the host.

A (token, expert) pair is an assignment. `moe_rank` numbers each expert's assignments, `moe_place` gives each a row of
one buffer, expert after expert and each padded to whole tiles, and `moe_spread` copies the tokens there. Every tile of
rows then has a single expert, so `moe_gemm` is an ordinary TMA-fed matrix product; gathering rows inside its loop is
2.5x slower. It runs twice: gate, up and activation, then down. `moe_collect` sums each token's results. Nothing is
atomic, so results repeat bit for bit.

Padding rows hold whatever was in memory. A row of a product depends on no other row, and they are never collected.
"""

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs import cutile as configs
from tilegym.configs.cutile import GemmTile, RowTile
from tilegym.kernels.cutile.launch import Kernel, gpu_of
from tilegym.kernels.cutile.registration import implements
from tilegym.kernels.cutile.tile_math import ZERO, activate, cdiv, dot, store_rows, suits_tma, uses_tf32


@Kernel
def moe_rank(first_block: int, tile: ct.Constant[RowTile], ids: ct.Array, ranks: ct.Array, counts: ct.Array) -> None:
    expert = first_block + ct.bid(0)
    count = ct.int32(0)
    for chunk in range(ct.num_tiles(ids, 0, (tile.columns,))):
        assignments = chunk * tile.columns + ct.arange(tile.columns, dtype=ct.int32)
        is_own = ct.gather(ids, assignments, padding_value=-1) == expert
        ones = is_own.astype(ct.int32)
        ct.scatter(ranks, assignments, count + ct.cumsum(ones) - 1, mask=is_own)
        count += ct.sum(ones)
    ct.scatter(counts, expert, count)


@Kernel
def moe_place(
    first_block: int,
    tile: ct.Constant[RowTile],
    ids: ct.Array,
    counts: ct.Array,
    slots: ct.Array,
    used_tiles: ct.Array,
    tile_experts: ct.Array,
    tile_rows: ct.Constant[int],
) -> None:
    """Turn the ranks in `slots` into rows of the buffer, or -1 for an id that names no expert, and label the tiles."""
    block = first_block + ct.bid(0)
    assignments = block * tile.rows + ct.arange(tile.rows, dtype=ct.int32)
    everyone = ct.arange(tile.columns, dtype=ct.int32)
    tiles = ct.cdiv(ct.gather(counts, everyone), tile_rows)
    experts, ranks = ct.gather(ids, assignments, padding_value=-1), ct.gather(slots, assignments)
    is_real = (experts >= 0) & (experts < counts.shape[0])
    tiles_before = ct.sum(ct.where(everyone[None, :] < experts[:, None], tiles[None, :], 0), 1)
    own = ct.where(is_real, tiles_before * tile_rows + ranks, -1)
    ct.scatter(slots, assignments, own)
    ct.scatter(tile_experts, own // tile_rows, experts.astype(ct.int32), mask=is_real & (ranks % tile_rows == 0))
    ct.scatter(used_tiles, block, ct.sum(tiles))  # out of bounds, and so skipped, in all blocks but the first


@Kernel
def moe_spread(
    first_block: int, tile: ct.Constant[RowTile], x: ct.Array, slots: ct.Array, rows: ct.Array, top_k: ct.Constant[int]
) -> None:
    token, column = divmod(first_block + ct.bid(0), ct.num_tiles(x, 1, (1, tile.columns)))
    features = column * tile.columns + ct.arange(tile.columns, dtype=ct.int32)
    values = ct.gather(x, (token, features))
    for choice in ct.static_iter(range(top_k)):
        ct.scatter(rows, (ct.gather(slots, token * top_k + choice), features), values)


@Kernel
def moe_gemm(
    first_block: int,
    tile: ct.Constant[GemmTile],
    rows: ct.Array,
    weights: ct.Array,
    used_tiles: ct.Array,
    tile_experts: ct.Array,
    out: ct.Array,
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
            half = (tile.m, tile.n)
            product = activate(ct.extract(product, (0, 0), half), activation) * ct.extract(product, (0, 1), half)
        ct.store(out, (row, column), product.astype(out.dtype), allow_tma=not swapped)


@Kernel
def moe_collect(
    first_block: int,
    tile: ct.Constant[RowTile],
    results: ct.Array,
    slots: ct.Array,
    topk_weights: ct.Array,
    out: ct.Array,
    top_k: ct.Constant[int],
) -> None:
    token, column = divmod(first_block + ct.bid(0), ct.num_tiles(out, 1, (1, tile.columns)))
    features = column * tile.columns + ct.arange(tile.columns, dtype=ct.int32)[None, :]
    total = ct.zeros((1, tile.columns), ct.float32)
    for choice in ct.static_iter(range(top_k)):
        slot = ct.gather(slots, token * top_k + choice)
        weight = ct.where(slot < 0, 0.0, ct.gather(topk_weights, (token, choice)).astype(ct.float32))
        total += weight * ct.gather(results, (slot, features))
    store_rows(out, (token, column), total)


@implements("fused_moe")
def fused_moe(
    hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, *, activation: str
) -> Tensor:
    (experts, hidden, inner), (tokens, top_k) = w2.shape, topk_ids.shape
    assignments = tokens * top_k
    if assignments == 0 or w2.numel() == 0:
        return hidden_states.new_zeros((tokens, hidden))
    gpu, tf32 = gpu_of(hidden_states), uses_tf32(hidden_states)
    aligned = suits_tma(w1, w2) and hidden % 8 == 0 and inner % 8 == 0
    up, down = configs.moe(gpu, assignments // experts, hidden_states.element_size(), aligned)
    # Only the device knows the counts, so leave room for the worst: every expert's last tile holds a single row.
    # Rounding up to 16 keeps these sizes from changing what the compiler specialises on.
    used = min(experts, assignments)
    row_tiles = 16 * cdiv(used + (assignments - used) // up.m, 16)

    ids = topk_ids.reshape(-1)
    slots = ids.new_empty(16 * cdiv(assignments, 16), dtype=torch.int32)
    counts, used_tiles, tile_experts = (slots.new_empty(size) for size in (experts, 1, row_tiles))
    rows, gated = (hidden_states.new_empty((row_tiles * up.m, width)) for width in (hidden, inner))
    out = hidden_states.new_empty((tokens, hidden))

    def multiply(tile: GemmTile, inputs: Tensor, weights: Tensor, result: Tensor, activation: str | None) -> None:
        blocks = min(row_tiles * cdiv(result.shape[1], tile.n), tile.resident_blocks(gpu))
        moe_gemm.launch(blocks, tile, inputs, weights, used_tiles, tile_experts, result, activation, tf32)

    ranker, placer, mover = configs.moe_routing(assignments, experts)
    moves = tokens * cdiv(hidden, mover.columns)
    moe_rank.launch(experts, ranker, ids, slots, counts)
    moe_place.launch(cdiv(assignments, placer.rows), placer, ids, counts, slots, used_tiles, tile_experts, up.m)
    moe_spread.launch(moves, mover, hidden_states, slots, rows, top_k)
    multiply(up, rows, w1.unflatten(1, (2, inner)), gated, activation)
    multiply(down, gated, w2[:, None], rows, None)  # the tokens' copies are spent, and make room for the results
    moe_collect.launch(moves, mover, rows, slots, topk_weights, out, top_k)
    return out
