"""The experts of a mixture-of-experts layer.

`moe_routing.py` sorts the tokens so that every tile of rows has a single expert. `moe_gemm` is then an ordinary TMA-fed
matrix product; gathering rows inside its loop is 2.5x slower. It runs twice: gate, up and activation, then down.

TMA reads transposed weights as they lie. Where gate and up alternate, it reads both as one matrix, and they are told
apart in the product. For float8 weights the tokens are quantised before they are copied, and the gated rows in between.
"""

from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym._layout import SCALE_BLOCK, expert_rows
from tilegym.configs.cutile import GemmTile
from tilegym.configs.cutile import moe as configs
from tilegym.kernels.cutile.launch import Kernel, as_argument
from tilegym.kernels.cutile.moe_math import add_bias, apply_gate, empty_row_scales, expert_product, split_gate_and_up
from tilegym.kernels.cutile.moe_one_token import run_one_token
from tilegym.kernels.cutile.moe_routing import AnyRouting, OneTokenRouting, Routing
from tilegym.kernels.cutile.quantize import launch_fp8_groups, per_token_group_quant_fp8
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared import moe as shared
from tilegym.kernels.shared.moe import Experts, Gate, Projection
from tilegym.kernels.shared.operands import cdiv, float8_problem, uses_tf32


@Kernel
def moe_gemm(
    first_block: int,
    tile: ct.Constant[GemmTile],
    rows: ct.Array,
    row_scales: ct.Array | None,
    projection: tuple[Any, ...],
    used_tiles: ct.Array,
    tile_experts: ct.Array,
    out: ct.Array,
    products: ct.Array | None,
    gate: ct.Constant[Gate | None],
    tf32: ct.Constant[bool],
) -> None:
    layer, by_tma = Projection(*projection), tile.m >= 64
    row_tiles = ct.load(used_tiles, (0,), ())
    columns = ct.num_tiles(out, 1, (tile.m, tile.n))
    for index in range(first_block + ct.bid(0), row_tiles * columns, ct.num_blocks(0)):
        row, column = divmod(index, columns)
        expert = ct.load(tile_experts, (row,), ())
        product = expert_product(tile, rows, row_scales, layer, gate, (row, column, expert), tf32)
        if gate is None:
            result = add_bias(product, layer, expert, 0, column)
        else:
            gates, ups = split_gate_and_up(product, gate)
            gates, ups = add_bias(gates, layer, expert, 0, column), add_bias(ups, layer, expert, 1, column)
            if products is not None:  # `[2,rows,N]`, for the backward pass
                ct.store(products, (0, row, column), gates.astype(out.dtype)[None, :, :], allow_tma=by_tma)
                ct.store(products, (1, row, column), ups.astype(out.dtype)[None, :, :], allow_tma=by_tma)
            result = apply_gate(gates, ups, gate)
        ct.store(out, (row, column), result.astype(out.dtype), allow_tma=by_tma)


def multiply_tiles(
    tables: tuple[Tensor, Tensor],
    tile: GemmTile,
    rows: Tensor,
    layer: Projection,
    out: Tensor,
    products: Tensor | None = None,
    gate: Gate | None = None,
    row_scales: Tensor | None = None,
) -> None:
    blocks = min(rows.shape[0] // tile.m * cdiv(out.shape[1], tile.n), tile.resident_blocks(gpu_of(rows)))
    moe_gemm.launch(blocks, tile, rows, row_scales, as_argument(layer), *tables, out, products, gate, uses_tf32(rows))


def multiply(routing: shared.Routing, *arguments: Any, **options: Any) -> None:
    multiply_tiles((routing.used_tiles, routing.tile_experts), *arguments, **options)


def _run_float8(
    routing: AnyRouting,
    tiles: tuple[GemmTile, GemmTile],
    x: Tensor,
    experts: Experts,
    topk_weights: Tensor,
    products: Tensor | None = None,
) -> Tensor:
    size, (_, _, hidden, inner) = routing.rows, experts.down.weights.shape
    values, scales = per_token_group_quant_fp8(x, SCALE_BLOCK)
    rows, row_scales = routing.spread(values), routing.spread_into(scales, empty_row_scales(x, size, hidden))
    gated = x.new_empty((size, inner))
    multiply(routing, tiles[0], rows, experts.up, gated, shared.gate_and_up(products), experts.gate, row_scales)
    rows, row_scales = values.new_empty(gated.shape), empty_row_scales(x, size, inner)
    launch_fp8_groups(gated, rows, row_scales, SCALE_BLOCK)
    results = x.new_empty((size, hidden))
    multiply(routing, tiles[1], rows, experts.down, results, row_scales=row_scales)
    return routing.collect(results, topk_weights)


def _run_special(
    x: Tensor, experts: Experts, topk_weights: Tensor, topk_ids: Tensor, products: Tensor | None
) -> Tensor | None:
    """For one token, and for float8."""
    gpu, count, assignments = gpu_of(x), experts.down.weights.shape[0], topk_ids.numel()
    is_float8 = experts.up.scales is not None
    if x.shape[0] > 1 or products is not None:
        if not is_float8:
            return None
        tiles = configs.float8_moe(gpu, assignments // count, experts.is_aligned)
        size = expert_rows(assignments, count, tiles[0].m) if products is None else products.shape[0]
        return _run_float8(Routing(topk_ids, count, size, tiles[0].m), tiles, x, experts, topk_weights, products)
    if weights := experts.as_dense_rows():
        return run_one_token(x, *weights, topk_weights, topk_ids, experts.gate.activation)
    if is_float8:
        tiles = configs.float8_moe(gpu, 1, experts.is_aligned)
        return _run_float8(OneTokenRouting(topk_ids, count, tiles[0].m), tiles, x, experts, topk_weights)
    tiles = configs.moe(gpu, 1, x.element_size(), experts.is_aligned)
    return shared.run_routed(multiply, OneTokenRouting(topk_ids, count, tiles[0].m), tiles, x, experts, topk_weights)


def _declines(x: Tensor, w1: Tensor, w2: Tensor, *_: Any, w1_scale: Tensor | None, **options: Any) -> str | None:
    if w2.shape[2] == 0 and options["w2_bias"] is not None:
        return "the experts have a bias and no weights"
    if w1_scale is None:
        return None
    if w2.shape[2] % SCALE_BLOCK and not options["interleaved"]:
        return f"in float8, up has to start a block of the scales, and {w2.shape[2]} is no multiple of {SCALE_BLOCK}"
    return float8_problem(x)


shared.register(BACKEND, shared.Launchers(Routing, multiply, configs.moe), _run_special, _declines)
