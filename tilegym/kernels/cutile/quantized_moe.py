"""Quantised experts: the routing of `moe_routing.py` around the products of `quantized_few_rows.py`.

One token needs no sorting, and takes two products of one row, as in `moe_one_token.py`.
"""

from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym._layout import expert_rows
from tilegym._quantized import FORMATS, QuantizedWeight
from tilegym.configs.cutile import GemmTile, RowTile
from tilegym.configs.cutile import quantized as configs
from tilegym.kernels.cutile.moe_math import apply_gate
from tilegym.kernels.cutile.moe_routing import OneTokenRouting, Routing
from tilegym.kernels.cutile.quantized_few_rows import multiply_tile
from tilegym.kernels.cutile.quantized_formats import (
    Layout,
    Packed,
    PackedChainKernel,
    PackedKernel,
    as_packed,
    has_dense_rows,
    layout_for,
)
from tilegym.kernels.cutile.quantized_one_row import fetch, multiply_row, one_row_layout
from tilegym.kernels.cutile.tile_math import Tile, across, await_inputs, store_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.moe import Gate
from tilegym.kernels.shared.operands import cdiv, uses_tf32
from tilegym.kernels.shared.quantized import Experts


@PackedKernel
def quantized_moe_gemm(
    first_block: int,
    tile: ct.Constant[GemmTile],
    rows: ct.Array,
    layout: ct.Constant[Layout],
    weights: tuple[tuple[Any, ...], ...],
    bias: ct.Array | None,
    used_tiles: ct.Array,
    tile_experts: ct.Array,
    out: ct.Array,
    gate: ct.Constant[Gate | None],
    tf32: ct.Constant[bool],
) -> None:
    """`weights` are gate and up, or else down. `bias` is `[E, len(weights), N]`."""
    row, column = divmod(first_block + ct.bid(0), ct.num_tiles(out, 1, (tile.m, tile.n)))
    if row < ct.load(used_tiles, (0,), ()):
        expert = ct.load(tile_experts, (row,), ())
        sums = multiply_tile(tile, layout, rows, row, _records(weights), (expert, column), 0, 1, tf32)
        store_rows(out, (row, column), _finish(sums, bias, expert, column, gate))


@PackedChainKernel
def quantized_moe_gate_one_token(
    first_block: int,
    tile: ct.Constant[RowTile],
    x: ct.Array,
    layout: ct.Constant[Layout],
    weights: tuple[tuple[Any, ...], ...],
    bias: ct.Array | None,
    ids: ct.Array,
    out: ct.Array,
    gate: ct.Constant[Gate],
) -> None:
    """An id that names no expert is out of bounds, and gathers zeros."""
    choice, block = divmod(first_block + ct.bid(0), ct.int32(ct.num_tiles(out, 1, (1, tile.rows))))
    await_inputs(tile)
    expert = _chosen(ids, choice, weights)
    sums = _multiply(layout, x, 0, _records(weights), (expert, block))
    store_rows(out, (choice, block), _finish(sums, bias, expert, block, gate))


@PackedChainKernel
def quantized_moe_down_one_token(
    first_block: int,
    tile: ct.Constant[RowTile],
    gated: ct.Array,
    layout: ct.Constant[Layout],
    weights: tuple[tuple[Any, ...], ...],
    bias: ct.Array | None,
    ids: ct.Array,
    topk_weights: ct.Array,
    out: ct.Array,
) -> None:
    block, total = first_block + ct.bid(0), ct.zeros((1, tile.rows), ct.float32)
    await_inputs(tile)
    for choice in range(ct.int32(ids.shape[0])):
        expert = _chosen(ids, choice, weights)
        result = _finish(
            _multiply(layout, gated, choice, _records(weights), (expert, block)), bias, expert, block, None
        )
        total += ct.where(expert < 0, 0.0, result * ct.gather(topk_weights, (0, choice)).astype(ct.float32))
    store_rows(out, (0, block), total)


def _records(weights: tuple[tuple[Any, ...], ...]) -> tuple[Packed, ...]:
    return tuple(Packed(*fields) for fields in ct.static_iter(weights))


def _chosen(ids: ct.Array, choice: Tile, weights: tuple[tuple[Any, ...], ...]) -> Tile:
    """An expert, or -1."""
    expert = ct.gather(ids, choice)
    return ct.where((expert >= 0) & (expert < Packed(*weights[0]).codes.shape[0]), expert, -1).astype(ct.int32)


def _multiply(
    layout: Layout, x: ct.Array, row: Tile, weights: tuple[Packed, ...], at: tuple[Tile, ...]
) -> tuple[Tile, ...]:
    sums = multiply_row(layout, x, row, None, weights, at, fetch(layout, weights, at, 0))
    return tuple(total[None, :] for total in ct.static_iter(sums))


def _finish(sums: tuple[Tile, ...], bias: ct.Array | None, expert: Tile, column: Tile, gate: Gate | None) -> Tile:
    if bias is not None:
        columns = across(column, sums[0].shape[1])
        sums = tuple(sums[i] + ct.gather(bias, (expert, i, columns)) for i in ct.static_iter(range(len(sums))))
    return sums[0] if gate is None else apply_gate(sums[0], sums[1], gate)


def gate_and_up(w1: QuantizedWeight, interleaved: bool) -> tuple[QuantizedWeight, QuantizedWeight]:
    """Where they alternate, each is every second row of what this gives."""
    rows = w1.out_features
    if interleaved:
        return w1, w1.narrow_rows(1, rows)
    return w1.narrow_rows(0, rows // 2), w1.narrow_rows(rows // 2, rows)


def launch_experts(x: Tensor, experts: Experts, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    w1, w2, gate, gpu = experts.w1, experts.w2, experts.gate, gpu_of(x)
    (count, hidden, inner), (tokens, top_k), step = w2.shape, topk_ids.shape, 1 + gate.interleaved
    up_bias = experts.w1_bias
    if up_bias is not None:
        up_bias = up_bias.unflatten(1, (inner, 2)).mT if gate.interleaved else up_bias.unflatten(1, (2, inner))
    up = (tuple(as_packed(half, step) for half in gate_and_up(w1, gate.interleaved)), up_bias)
    down = ((as_packed(w2),), None if experts.w2_bias is None else experts.w2_bias[:, None])

    if tokens == 1 and has_dense_rows(w1) and has_dense_rows(w2):
        gated, out, ids = x.new_empty((top_k, inner)), x.new_empty(x.shape), topk_ids[0]
        tile = configs.quantized_gemv(gpu, FORMATS[w1.format].bits, 2)
        blocks, layout = top_k * cdiv(inner, tile.rows), one_row_layout(w1, tile, step)
        quantized_moe_gate_one_token.launch(blocks, tile, x, layout, *up, ids, gated, gate)
        tile = configs.quantized_gemv(gpu, FORMATS[w2.format].bits, 1)
        blocks, layout = cdiv(hidden, tile.rows), one_row_layout(w2, tile)
        quantized_moe_down_one_token.launch(blocks, tile, gated, layout, *down, ids, topk_weights, out)
        return out

    traits = configs.traits(w1, x.element_size()), configs.traits(w2, x.element_size())
    first, second = configs.quantized_moe(gpu, configs.row_class(tokens * top_k // count), *traits)
    if tokens == 1:
        routing: OneTokenRouting | Routing = OneTokenRouting(topk_ids, count, first.m)
    else:
        routing = Routing(topk_ids, count, expert_rows(tokens * top_k, count, first.m), first.m)

    def multiply(tile: GemmTile, rows: Tensor, layout: Layout, layer: Any, out: Tensor, gate: Gate | None) -> None:
        blocks, tables = routing.rows // tile.m * cdiv(out.shape[1], tile.n), (routing.used_tiles, routing.tile_experts)
        quantized_moe_gemm.launch(blocks, tile, rows, layout, *layer, *tables, out, gate, uses_tf32(x))

    rows, gated = routing.spread(x), x.new_empty((routing.rows, inner))
    multiply(first, rows, layout_for(w1, first.n, first.k, step), up, gated, gate)
    multiply(second, gated, layout_for(w2, second.n, second.k), down, rows, None)  # the tokens' copies are spent
    return routing.collect(rows, topk_weights)
