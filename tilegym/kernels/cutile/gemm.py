"""Matrix products `x @ weight.T`, with bias, activation, gate and residual applied to the accumulator.

Many rows are bound by the tensor cores: one resident block per multiprocessor walks over large output tiles, in an
order that keeps their operands in the L2 cache. Up to 256 rows are mostly bound by reading the weights, and have
kernels of their own in `gemm_few_rows.py`.
"""

from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym.configs import next_power_of_2
from tilegym.configs.cutile import GemmTile, RowTile
from tilegym.configs.cutile import gemm as configs
from tilegym.kernels.cutile.epilogue import finish_product
from tilegym.kernels.cutile.fp8_gemm import multiply_fp8
from tilegym.kernels.cutile.gemm_few_rows import launch_few_rows, launch_stacked
from tilegym.kernels.cutile.gemm_one_row import launch_gemv
from tilegym.kernels.cutile.launch import Kernel, as_argument
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.rms_norm import normalize
from tilegym.kernels.cutile.tile_math import ZERO, Tile, dot, fetch_rows
from tilegym.kernels.cutile.tile_order import place_in_band
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.constants import TINY_GATE
from tilegym.kernels.shared.defers import Projections
from tilegym.kernels.shared.gemm import Kept, Launchers, Product, register
from tilegym.kernels.shared.operands import cdiv, suits_tma, uses_tf32


@Kernel
def gemm_tiles(
    first_block: int,
    tile: ct.Constant[GemmTile],
    x: ct.Array,
    weight: ct.Array,
    up_weight: ct.Array | None,
    bias: ct.Array | None,
    residual: ct.Array | None,
    out: ct.Array,
    kept: ct.Array | None,
    kept_up: ct.Array | None,
    activation: ct.Constant[str | None],
    tf32: ct.Constant[bool],
    adapters: tuple[Any, ...] | None,
    rank: ct.Constant[int],
) -> None:
    """`adapters` has LoRA's two thin factors, for the gate and for up. Their products are where the sums start."""
    rows, columns = ct.num_tiles(out, 0, (tile.m, tile.n)), ct.num_tiles(out, 1, (tile.m, tile.n))

    # A residual that waits for the last step takes shared memory from the operands, and costs a fifth of the speed.
    # So where it can, the sum starts from it. fp32 would show that each step is then rounded at the residual's size.
    is_sum = residual is not None and activation is None and up_weight is None
    first, last = (residual, None) if is_sum and x.dtype != ct.float32 else (None, residual)

    def load(matrix: ct.Array, index: Tile, step: Tile, size: int) -> Tile:
        return ct.load(matrix, (index, step), (size, tile.k), padding_mode=ZERO, latency=tile.latency)

    def add_adapter(factors: tuple[Any, ...], row: Tile, column: Tile, total: Tile) -> Tile:
        shrunk = ct.load(factors[0], (row, 0), (tile.m, rank), padding_mode=ZERO, latency=1)
        if factors[1].dtype == x.dtype:
            lora = ct.load(factors[1], (column, 0), (tile.n, rank), padding_mode=ZERO, latency=1)
        else:  # by TMA, the wider copy would take shared memory from the operands
            lora = fetch_rows(factors[1], (column, 0), RowTile(tile.n, rank)).astype(x.dtype)
        return ct.mma(shrunk, lora.transpose(), total)

    for index in range(first_block + ct.bid(0), rows * columns, ct.num_blocks(0)):
        row, column = place_in_band(index, rows, columns)
        product, up = ct.zeros((tile.m, tile.n), ct.float32), ct.zeros((tile.m, tile.n), ct.float32)
        if first is not None:
            product = ct.load(first, (row, column), product.shape, padding_mode=ZERO, latency=1).astype(ct.float32)
        if adapters is not None:
            product, up = add_adapter(adapters[0], row, column, product), add_adapter(adapters[1], row, column, up)
        for step in range(ct.num_tiles(x, 1, (tile.m, tile.k))):
            inputs, weights = load(x, row, step, tile.m), load(weight, column, step, tile.n)
            up_weights = None if up_weight is None else load(up_weight, column, step, tile.n)
            product = dot(inputs, weights.transpose(), product, tf32)
            if up_weights is not None:
                up = dot(inputs, up_weights.transpose(), up, tf32)
        if kept is not None:  # for the backward pass
            if kept_up is not None:
                ct.store(kept_up, (row, column), up.astype(out.dtype))
            elif up_weight is not None:
                product = ct.where(ct.abs(product) < TINY_GATE, TINY_GATE, product)
            ct.store(
                kept, (row, column), finish_product(product, None, bias, None, row, column, None).astype(out.dtype)
            )
        result = finish_product(product, None if up_weight is None else up, bias, last, row, column, activation)
        ct.store(out, (row, column), result.astype(out.dtype))


def _launch(x: Tensor, product: Product, kept: Kept, activation: str | None, adapters: Any = None) -> None:
    weight, up_weight, bias, residual, out = as_argument(product)
    (m, n), gpu, aligned = out.shape, gpu_of(x), suits_tma(x, weight, up_weight, residual, out)
    tile = configs.gemm(gpu, m, n, x.element_size(), up_weight is not None, aligned)
    blocks = min(cdiv(m, tile.m) * cdiv(n, tile.n), tile.resident_blocks(gpu))
    rank = 0 if adapters is None else max(16, *(next_power_of_2(lora.shape[1]) for _, lora in adapters))
    options = (activation, uses_tf32(x), adapters, rank)
    gemm_tiles.launch(blocks, tile, x, weight, up_weight, bias, residual, out, *kept, *options)


@BACKEND.implements_training_op
def adapted_gate_forward(x: Tensor, gate_weight: Tensor, up_weight: Tensor, *rest: Any) -> tuple[Any, ...]:
    gate_shrunk, gate_lora, up_shrunk, up_lora, activation, keeps = rest
    results = tuple(x.new_empty((*x.shape[:-1], len(gate_weight))) if flag else None for flag in (True, *keeps))
    out, gate, up = (None if result is None else result.flatten(0, -2) for result in results)
    adapters = ((gate_shrunk, gate_lora), (up_shrunk, up_lora))
    _launch(x.flatten(0, -2), Product(gate_weight, up_weight, None, None, out), (gate, up), activation, adapters)
    return results


_LIMITS = Projections(few_rows=256, stacked_rows=512, gate_pays_from=17)
register(BACKEND, Launchers(launch_gemv, launch_few_rows, launch_stacked, _launch, normalize, _LIMITS, multiply_fp8))
