"""The experts of a mixture-of-experts layer.

`moe_routing.py` sorts the tokens so that every tile of rows has a single expert. `moe_gemm` is then an ordinary matrix
product, which the copy engine can feed. It runs twice: gate, up and activation, then down. Only the device knows how
many tiles are in use, so the blocks are resident and take them in turn.
"""

from typing import Any

import triton.language as tl
from torch import Tensor

from tilegym.backend.op import get_op
from tilegym.configs.triton import GemmTile
from tilegym.configs.triton import moe as configs
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared import moe as shared
from tilegym.kernels.shared.moe import Experts, Gate, Projection
from tilegym.kernels.shared.operands import cdiv, uses_tf32
from tilegym.kernels.triton.arrays import MaybeArray, Pointer, Size, Tiled, describe, has_dense_rows, store_tile
from tilegym.kernels.triton.launch import Kernel
from tilegym.kernels.triton.moe_one_token import run_one_token
from tilegym.kernels.triton.moe_routing import Routing
from tilegym.kernels.triton.products import as_operand, fetch_operand, is_describable
from tilegym.kernels.triton.registration import BACKEND
from tilegym.kernels.triton.tile_math import activate, dot

_FUSED_MOE = get_op("fused_moe")


@Kernel
def moe_gemm(
    tile: tl.constexpr,
    rows: Tiled,
    rows_transposed: tl.constexpr,
    weights: Tiled,
    transposed: tl.constexpr,
    up_weights: Tiled,
    up_transposed: tl.constexpr,
    used_tiles: Pointer,
    tile_experts: Pointer,
    out: Tiled,
    products: MaybeArray,
    m: int,
    n: Size,
    k: Size,
    activation: tl.constexpr,
    tf32: tl.constexpr,
) -> None:
    columns = tl.cdiv(n, tile.n)
    for index in tl.range(tl.program_id(0), tl.load(used_tiles) * columns, tl.num_programs(0), flatten=tile.overlaps):
        expert = (tl.load(tile_experts + index // columns),)
        row, column = index // columns * tile.m, index % columns * tile.n
        product, up = tl.zeros((tile.m, tile.n), tl.float32), tl.zeros((tile.m, tile.n), tl.float32)
        for step in range(tl.cdiv(k, tile.k)):
            inputs = fetch_operand(rows, (), (row, step * tile.k), (m, k), tile.m, tile.k, rows_transposed)
            own = fetch_operand(weights, expert, (column, step * tile.k), (n, k), tile.n, tile.k, transposed)
            product = dot(inputs, own.T, product, tf32)
            if up_weights is not None:
                own = fetch_operand(up_weights, expert, (column, step * tile.k), (n, k), tile.n, tile.k, up_transposed)
                up = dot(inputs, own.T, up, tf32)
        if products is not None:  # `[2,rows,N]`, for the backward pass
            store_tile(products, (0,), (row, column), (m, n), product)
            store_tile(products, (1,), (row, column), (m, n), up)
        if up_weights is not None:
            product = activate(product, activation) * up
        store_tile(out, (), (row, column), (m, n), product)


def multiply(
    routing: Routing,
    tile: GemmTile,
    rows: Tensor,
    layer: Projection,
    out: Tensor,
    products: Tensor | None = None,
    gate: Gate | None = None,
) -> None:
    weights, activation = layer.weights, None if gate is None else gate.activation
    (m, k), n, gpu = rows.shape, out.shape[1], gpu_of(rows)
    halves = (weights[:, 0], None if activation is None else weights[:, 1])
    by_tma = gpu.has_tma and tile.m >= 64 and is_describable(rows, *halves) and has_dense_rows(out)
    operands = [*as_operand(rows, tile.m, tile.k, by_tma)]
    for half in halves:
        operands += as_operand(half, tile.n, tile.k, by_tma)
    outs = (describe(out, tile.m, tile.n) if by_tma else out, products)
    blocks, tables = (
        min(m // tile.m * cdiv(n, tile.n), tile.resident_blocks(gpu)),
        (routing.used_tiles, routing.tile_experts),
    )
    moe_gemm.launch(blocks, tile, *operands, *tables, *outs, m, n, k, activation, uses_tf32(rows))


def _run_special(
    x: Tensor, experts: Experts, topk_weights: Tensor, topk_ids: Tensor, products: Tensor | None
) -> Tensor | None:
    if x.shape[0] == 1 and products is None and (weights := experts.as_dense_rows()):
        return run_one_token(x, *weights, topk_weights, topk_ids, experts.gate.activation)
    return None


def _declines(*_: Any, **options: Any) -> str | None:
    option = _FUSED_MOE.option_beyond(("activation",), options)
    return option and f"its kernels do not take `{option}`"


shared.register(BACKEND, shared.Launchers(Routing, multiply, configs.moe), _run_special, _declines)
