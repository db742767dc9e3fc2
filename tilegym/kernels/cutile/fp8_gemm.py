"""Matrix products `x @ weight.T` of float8, plain or with a scale for each block of the operands.

Hopper's tensor cores sum float8 products with about 14 bits. So each stretch of the depth starts from zero, and its
result is added to an fp32 accumulator. With scales a stretch is one step, and two accumulators leave room for only
64x128 on four warps. So a multiprocessor runs two blocks, of which one scales while the other multiplies. A plain
product ends in float8, and can afford long stretches. With those, eight warps make 128x128, and ask less of the L2
cache.

The tensor cores need both operands dense along the depth, and TMA needs a step's scales of x side by side. What is not
so is transposed first.
"""

import dataclasses
import math

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs.cutile import GemmTile
from tilegym.configs.cutile import fp8_gemm as configs
from tilegym.kernels.cutile.epilogue import finish_product
from tilegym.kernels.cutile.launch import AnyLengthKernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.tile_math import ZERO, Tile
from tilegym.kernels.cutile.tile_order import place_in_band
from tilegym.kernels.cutile.transpose import transpose
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.fp8_gemm import ScaledProduct, register
from tilegym.kernels.shared.operands import cdiv, float8_problem, suits_tma

STRETCH = 1024  # terms; what 14 bits lose over that many is far less than float8's own rounding


@AnyLengthKernel
def fp8_tiles(first_block: int, tile: ct.Constant[GemmTile], x: ct.Array, weight: ct.Array, out: ct.Array) -> None:
    rows, columns = ct.num_tiles(out, 0, (tile.m, tile.n)), ct.num_tiles(out, 1, (tile.m, tile.n))
    steps = ct.num_tiles(x, 1, (tile.m, tile.k))
    for index in range(first_block + ct.bid(0), rows * columns, ct.num_blocks(0)):
        row, column = place_in_band(index, rows, columns)
        product = ct.zeros((tile.m, tile.n), ct.float32)
        for first in range(0, steps, STRETCH // tile.k):
            part = ct.zeros((tile.m, tile.n), ct.float32)
            for step in range(first, ct.minimum(first + STRETCH // tile.k, steps)):
                inputs, weights = _load_step(x, row, step, tile.m, tile), _load_step(weight, column, step, tile.n, tile)
                part = ct.mma(inputs, weights.transpose(), part, use_fast_acc=True)
            product += part
        ct.store(out, (row, column), product.astype(out.dtype))


@AnyLengthKernel
def scaled_fp8_tiles(
    first_block: int,
    tile: ct.Constant[GemmTile],
    x: ct.Array,
    x_scales: ct.Array,
    weight: ct.Array,
    weight_scales: ct.Array,
    up_weight: ct.Array | None,
    up_scales: ct.Array | None,
    bias: ct.Array | None,
    residual: ct.Array | None,
    out: ct.Array,
    block_n: ct.Constant[int],
    block_k: ct.Constant[int | None],
    activation: ct.Constant[str | None],
) -> None:
    """A `block_k` of None is all of the depth. Its scales are applied once, at the end."""

    def multiply(inputs: Tile, matrix: ct.Array, column: Tile, step: Tile) -> Tile:
        weights = _load_step(matrix, column, step, tile.n, tile)
        if out.dtype == ct.float32:  # it would show the 14 bits
            inputs, weights = inputs.astype(ct.float16), weights.astype(ct.float16)
        part = ct.zeros((tile.m, tile.n), ct.float32)
        return ct.mma(inputs, weights.transpose(), part, use_fast_acc=inputs.dtype != ct.float16)

    def load_scales(row: Tile, column: Tile, block: Tile) -> tuple[Tile, Tile]:
        weight_rows = column * tile.n
        if block_n % tile.n != 0:  # the tile's columns do not share a scale
            weight_rows += ct.arange(tile.n, dtype=ct.int32)[None, :]
        at = (weight_rows // block_n, block)
        of_x = ct.load(x_scales, (row, block), (tile.m, 1), padding_mode=ZERO, latency=tile.latency)
        return of_x * ct.gather(weight_scales, at), 1.0 if up_scales is None else of_x * ct.gather(up_scales, at)

    rows, columns = ct.num_tiles(out, 0, (tile.m, tile.n)), ct.num_tiles(out, 1, (tile.m, tile.n))
    for index in range(first_block + ct.bid(0), rows * columns, ct.num_blocks(0)):
        row, column = place_in_band(index, rows, columns)
        product, up = ct.zeros((tile.m, tile.n), ct.float32), ct.zeros((tile.m, tile.n), ct.float32)
        for step in range(ct.num_tiles(x, 1, (tile.m, tile.k))):
            inputs = _load_step(x, row, step, tile.m, tile)
            scales = (1.0, 1.0) if block_k is None else load_scales(row, column, step // (block_k // tile.k))
            product += scales[0] * multiply(inputs, weight, column, step)
            if up_weight is not None:
                up += scales[1] * multiply(inputs, up_weight, column, step)
        if block_k is None:
            of_product, of_up = load_scales(row, column, 0)
            product, up = product * of_product, up * of_up
        result = finish_product(product, None if up_weight is None else up, bias, residual, row, column, activation)
        ct.store(out, (row, column), result.astype(out.dtype))


def _load_step(matrix: ct.Array, index: Tile, step: Tile, size: int, tile: GemmTile) -> Tile:
    return ct.load(matrix, (index, step), (size, tile.k), padding_mode=ZERO, latency=tile.latency)


def _dense_along_depth(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else transpose(matrix.T, None)


def _blocks(tile: GemmTile, out: Tensor) -> int:
    return min(cdiv(out.shape[0], tile.m) * cdiv(out.shape[1], tile.n), tile.resident_blocks(gpu_of(out)))


def multiply_fp8(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    if not (x.numel() and weight.numel()):
        return out.zero_()
    x, weight, (m, n) = _dense_along_depth(x), _dense_along_depth(weight), out.shape
    tile = configs.fp8_gemm(gpu_of(x), m, n, 128, out.element_size(), suits_tma(x, weight, out))
    fp8_tiles.launch(_blocks(tile, out), tile, x, weight, out)
    return out


def _by_column(scales: Tensor) -> Tensor:
    """The same matrix, with dense columns that start on 16-byte boundaries. For one tile of rows that would not pay."""
    rows, blocks = scales.shape
    if rows <= configs.FP8_FEW_ROWS or (scales.stride(0) == 1 and suits_tma(scales)):
        return scales
    return transpose(scales, scales.new_empty((blocks, cdiv(rows, 4) * 4))[:, :rows]).T


def _multiply_scaled(product: ScaledProduct, out: Tensor) -> None:
    x, (m, n) = _dense_along_depth(product.x.values), out.shape
    block_n = product.block[0] if product.block[0] < n else cdiv(n, 256) * 256  # all rows may as well be whole tiles
    block_k = product.block[1] if product.block[1] < x.shape[1] else None
    weights = [(_dense_along_depth(values), scales.float()) for values, scales in product.weights]
    is_gated = len(weights) == 2
    aligned = suits_tma(x, *(values for values, _ in weights), product.residual, out)
    tile = configs.fp8_gemm(gpu_of(x), m, n, math.gcd(block_k or 128, 128), out.element_size(), aligned)
    if is_gated:  # two products share the registers
        tile = dataclasses.replace(tile, n=max(tile.n // 2, 32))
    operands = (x, _by_column(product.x.scales.float()), *weights[0], *(weights[1] if is_gated else (None, None)))
    epilogue = (product.bias, product.residual, out)
    scaled_fp8_tiles.launch(_blocks(tile, out), tile, *operands, *epilogue, block_n, block_k, product.activation)


def _declines(x: Tensor, weight: Tensor, block: list[int], _: torch.dtype) -> str | None:
    if block[1] % 32 and block[1] < x.shape[-1]:
        return "its kernel takes blocks whose depth is a multiple of 32, or all of K"
    return float8_problem(x)


register(BACKEND, _multiply_scaled, _declines)
