"""Rounding a product's inputs to float8's values, in their own dtype. It needs no float8 hardware.

The rows are mostly few, so latency counts: a block asks for all of its row at once, and keeps it in registers.
"""

import math

import cuda.tile as ct
from torch import Tensor

from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import quantized as configs
from tilegym.kernels.cutile.launch import ChainKernel
from tilegym.kernels.cutile.quantize import scales_for
from tilegym.kernels.cutile.quantize_nvfp4 import to_e4m3
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.tile_math import Tile, await_inputs, load_rows, load_vector, store_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.gemm import Norm
from tilegym.kernels.shared.operands import cdiv


def _rounded(x: Tile, scales: Tile) -> Tile:
    size, _ = to_e4m3(ct.abs(x) * (1 / scales))
    return ct.where(x < 0, -size, size) * scales


@ChainKernel
def rounded_rows(
    first_block: int,
    tile: ct.Constant[RowTile],
    x: ct.Array,
    weight: ct.Array | None,
    out: ct.Array,
    eps: float,
    offset: float,
    count: ct.Constant[int],
    group: ct.Constant[int | None],
) -> None:
    """A row is `count` tiles. `group` divides a tile, or is None if the row has one scale."""
    row = first_block + ct.bid(0)
    await_inputs(tile)
    pieces = tuple(load_rows(x, (row, i), tile) for i in ct.static_iter(range(count)))
    if weight is not None:
        squares = ct.zeros((1, tile.columns), ct.float32)
        for piece in ct.static_iter(pieces):
            squares += piece * piece
        inverse_rms = ct.rsqrt(ct.sum(squares, 1, keepdims=True) / x.shape[1] + eps)
        pieces = tuple(
            pieces[i] * (load_vector(weight, i, tile.columns) + offset) * inverse_rms
            for i in ct.static_iter(range(count))
        )
    if group is None:
        magnitudes = ct.zeros((1, tile.columns), ct.float32)
        for piece in ct.static_iter(pieces):
            magnitudes = ct.maximum(magnitudes, ct.abs(piece), propagate_nan=True)
        scale = scales_for(magnitudes)
        for i in ct.static_iter(range(count)):
            store_rows(out, (row, i), _rounded(pieces[i], scale))
    else:
        for i in ct.static_iter(range(count)):
            groups = pieces[i].reshape((-1, group))
            store_rows(out, (row, i), _rounded(groups, scales_for(ct.abs(groups))).reshape((1, -1)))


def round_rows(x: Tensor, norm: Norm | None, fp8_group: int) -> Tensor:
    out, rows, width = x.new_empty(x.shape), math.prod(x.shape[:-1]), x.shape[-1]
    if x.numel():
        tile, group = configs.rounded_rows(gpu_of(x), width), fp8_group if fp8_group < width else None
        gains, eps, offset = (None, 0.0, 0.0) if norm is None else (norm.weight, norm.eps, norm.offset)
        operands = (x.reshape(rows, width), gains, out.view(rows, width))
        rounded_rows.launch(rows, tile, *operands, eps, offset, cdiv(width, tile.columns), group)
    return out


def _declines(x: Tensor, *, fp8_group: int, **_: object) -> str | None:
    if fp8_group < x.shape[-1] and configs.rounded_rows(gpu_of(x), x.shape[-1]).columns % fp8_group:
        return "it rounds a whole row, or groups that are a power of 2 up to 4096"
    return None


@BACKEND.implements("round_to_fp8", declines=_declines)
def round_to_fp8(x: Tensor, *, norm_weight: Tensor | None, eps: float, offset: float, fp8_group: int) -> Tensor:
    return round_rows(x, None if norm_weight is None else Norm(norm_weight, eps, offset), fp8_group)
