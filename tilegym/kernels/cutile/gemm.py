"""Matrix products `x @ weight.T`, with bias, activation, gate and residual applied to the accumulator.

Many rows are bound by the tensor cores: one resident block per multiprocessor walks over large output tiles, in an
order that keeps their operands in the L2 cache. Up to 16 rows are bound by reading the weights, and have kernels of
their own in `skinny_gemm.py`.
"""

import math
from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym.configs import cutile as configs
from tilegym.configs.cutile import GemmTile
from tilegym.kernels.cutile.epilogue import finish_product
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import UNTUNED, implements, implements_step, is_tuned_for
from tilegym.kernels.cutile.skinny_gemm import MAX_ROWS, launch_skinny
from tilegym.kernels.cutile.tile_math import ZERO, Tile, cdiv, dot, suits_tma, uses_tf32
from tilegym.kernels.devices import gpu_of

BAND = 8  # rows of tiles
TINY_GATE = 2.0**-60  # as good as zero in a sum, but a product with it can be divided by it again

_GATE_PAYS_FROM = 512  # rows
_AS_FAST = "cuBLAS is as fast on this shape"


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
) -> None:
    rows, columns = ct.num_tiles(out, 0, (tile.m, tile.n)), ct.num_tiles(out, 1, (tile.m, tile.n))

    def load(matrix: ct.Array, index: Tile, step: Tile, size: int) -> Tile:
        return ct.load(matrix, (index, step), (size, tile.k), padding_mode=ZERO, latency=tile.latency)

    for index in range(first_block + ct.bid(0), rows * columns, ct.num_blocks(0)):
        # Go down a band of rows before moving right, so that blocks which run together share operands.
        band, within = divmod(index, BAND * columns)
        column, row = divmod(within, ct.minimum(BAND, rows - band * BAND))
        row += band * BAND

        product, up = ct.zeros((tile.m, tile.n), ct.float32), ct.zeros((tile.m, tile.n), ct.float32)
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
        result = finish_product(product, None if up_weight is None else up, bias, residual, row, column, activation)
        ct.store(out, (row, column), result.astype(out.dtype))


def _matmul_yields(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> str | None:
    if a.is_cuda and a.shape[1 if trans_a else 0] > MAX_ROWS:
        return _AS_FAST
    return untuned(a, b if trans_b else b.T)


def gated_yields(x: Tensor, gate_weight: Tensor, *_: Any, **__: Any) -> str | None:
    saves_passes = math.prod(x.shape[:-1]) >= _GATE_PAYS_FROM and gate_weight.shape[0] % 8 == 0
    return untuned(x, gate_weight) if saves_passes else linear_yields(x, gate_weight)


def linear_yields(x: Tensor, weight: Tensor, *_: Any, **__: Any) -> str | None:
    if x.is_cuda and math.prod(x.shape[:-1]) > MAX_ROWS:
        return _AS_FAST
    return untuned(x, weight)


def untuned(x: Tensor, weight: Tensor) -> str | None:
    if not x.is_cuda:
        return None
    if not is_tuned_for(x):
        return UNTUNED
    is_ordinary = weight.stride(1) == 1 and suits_tma(weight)
    return None if is_ordinary else "its kernel is tuned for weights with dense rows that start on 16-byte boundaries"


@implements("matmul", yields=_matmul_yields)
def matmul(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Tensor:
    return project(a.T if trans_a else a, b if trans_b else b.T, None, None, None, None)


@implements("linear", yields=linear_yields)
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, activation: str | None, residual: Tensor | None
) -> Tensor:
    return project(x, weight, None, bias, residual, activation)


@implements("gated_linear", yields=gated_yields)
def gated_linear(x: Tensor, gate_weight: Tensor, up_weight: Tensor, *, activation: str) -> Tensor:
    return project(x, gate_weight, up_weight, None, None, activation)


@implements_step
def projection_forward(
    x: Tensor,
    weight: Tensor,
    up_weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str,
    keeps_up: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    shape = (*x.shape[:-1], weight.shape[0])
    kept = (x.new_empty(shape), x.new_empty(shape) if keeps_up else None)
    return project(x, weight, up_weight, bias, residual, activation, kept), *kept


def project(
    x: Tensor,
    weight: Tensor,
    up_weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    kept: tuple[Tensor | None, Tensor | None] = (None, None),
) -> Tensor:
    m, (n, k) = math.prod(x.shape[:-1]), weight.shape
    result = x.new_empty((*x.shape[:-1], n))
    if m == 0 or n == 0:
        return result
    x, out = x.reshape(m, k), result.view(m, n)
    if k == 0:  # an array with no elements cannot be described to TMA, so sum one zero instead of nothing
        x, weight = x.new_zeros((m, 1)), x.new_zeros((n, 1))
        up_weight = None if up_weight is None else weight
    residual = None if residual is None else residual.reshape(m, n)
    if m <= MAX_ROWS and kept[0] is None:
        launch_skinny(x, weight, up_weight, bias, residual, out, activation)
    else:
        gpu, aligned = gpu_of(x), suits_tma(x, weight, up_weight, residual, out)
        tile = configs.gemm(gpu, m, n, x.element_size(), up_weight is not None, aligned)
        blocks = min(cdiv(m, tile.m) * cdiv(n, tile.n), tile.resident_blocks(gpu))
        matrices = (None if product is None else product.view(m, n) for product in kept)
        gemm_tiles.launch(blocks, tile, x, weight, up_weight, bias, residual, out, *matrices, activation, uses_tf32(x))
    return result
