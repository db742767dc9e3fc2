"""Quantising groups of a row: one read and one narrower write, in small tiles so that many blocks keep memory busy.

A group stays in registers while its largest magnitude is found. Its elements are then multiplied by the reciprocal of
the scale, as a division for each would take more instructions than all else together.
"""

import math

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym._layout import empty_fp8_groups
from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import quantize as configs
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.rms_norm import normalize
from tilegym.kernels.cutile.tile_math import Tile, fetch_rows, load_rows, load_vector, store_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.constants import E4M3_MAX, SMALLEST_SCALE
from tilegym.kernels.shared.operands import cdiv, float8_problem

_LARGEST_GROUP = 32768


def scales_for(magnitudes: Tile) -> Tile:
    largest = ct.max(magnitudes, 1, keepdims=True, propagate_nan=True).astype(ct.float32)
    return ct.maximum(largest * (1 / E4M3_MAX), SMALLEST_SCALE, propagate_nan=True)


def quantize_rows(x: Tile) -> tuple[Tile, Tile]:
    """An fp32 tile in float8, and a column with the scale of each row. A NaN makes its row's scale NaN."""
    scales = scales_for(ct.abs(x))
    return (x * (1 / scales)).astype(ct.float8_e4m3fn), scales


@Kernel
def fp8_groups(
    first_block: int,
    tile: ct.Constant[RowTile],
    x: ct.Array,
    values: ct.Array,
    scales: ct.Array,
    group_size: ct.Constant[int],
) -> None:
    index, group = divmod(first_block + ct.bid(0), scales.shape[1])
    rows = ct.int64(index) * tile.rows + ct.arange(tile.rows, dtype=ct.int64)[:, None]
    within = ct.arange(tile.columns, dtype=ct.int64)[None, :]
    at = (rows, ct.int64(group) * group_size + within)
    is_own = True if group_size == tile.columns else within < group_size
    quantized, own_scales = quantize_rows(ct.gather(x, at, mask=is_own).astype(ct.float32))
    ct.scatter(values, at, quantized, mask=is_own)
    ct.scatter(scales, (rows, ct.int64(group)), own_scales)


@Kernel
def long_fp8_rows(
    first_block: int,
    tile: ct.Constant[RowTile],
    x: ct.Array,
    values: ct.Array,
    scales: ct.Array,
    count: ct.Constant[int],
) -> None:
    """A row is one group, held as `count` tiles in its own dtype. One tile, a power of two, could be half padding."""
    row = first_block + ct.bid(0)
    pieces = tuple(fetch_rows(x, (row, column), tile) for column in ct.static_iter(range(count)))
    magnitudes = ct.zeros((tile.rows, tile.columns), x.dtype)
    for column in ct.static_iter(range(count)):
        magnitudes = ct.maximum(magnitudes, ct.abs(pieces[column]), propagate_nan=True)
    scale = scales_for(magnitudes)
    for column in ct.static_iter(range(count)):
        store_rows(values, (row, column), pieces[column].astype(ct.float32) * (1 / scale))
    store_rows(scales, (row, 0), scale)


@Kernel
def normed_fp8_groups(
    first_block: int,
    tile: ct.Constant[RowTile],
    x: ct.Array,
    weight: ct.Array,
    values: ct.Array,
    scales: ct.Array,
    eps: float,
    offset: float,
    group_size: ct.Constant[int],
) -> None:
    """A tile holds whole rows, which `group_size` divides."""
    at = (first_block + ct.bid(0), 0)
    rows = load_rows(x, at, tile)
    inverse_rms = ct.rsqrt(ct.sum(rows * rows, 1, keepdims=True) / x.shape[1] + eps)
    gained = rows * (load_vector(weight, 0, tile.columns) + offset)
    quantized, own_scales = quantize_rows((gained * inverse_rms).reshape((-1, group_size)))
    store_rows(values, at, quantized.reshape(rows.shape))
    store_rows(scales, at, own_scales.reshape((tile.rows, -1)))


def launch_fp8_groups(x: Tensor, values: Tensor, scales: Tensor, group_size: int) -> None:
    """Fill `values` and `scales` from `x`. All three are matrices with elements, at any strides."""
    size = min(group_size, x.shape[1])
    if x.shape[1] % size == 0 and all(matrix.is_contiguous() for matrix in (x, values, scales)):
        x, values, scales = x.view(-1, size), values.view(-1, size), scales.view(-1, 1)  # a tile is one run of memory
    if size == x.shape[1] > configs.LONG_ROW:
        tile = configs.long_fp8_rows(gpu_of(x), size)
        long_fp8_rows.launch(x.shape[0], tile, x, values, scales, cdiv(size, tile.columns))
    else:
        tile = configs.fp8_groups(gpu_of(x), size)
        fp8_groups.launch(cdiv(x.shape[0], tile.rows) * scales.shape[1], tile, x, values, scales, size)


def _declines_fp8_groups(x: Tensor, group_size: int) -> str | None:
    if group_size > _LARGEST_GROUP and x.shape[-1] > _LARGEST_GROUP:
        return f"its kernel holds groups of up to {_LARGEST_GROUP}"
    return float8_problem(x)


@BACKEND.implements("per_token_group_quant_fp8", declines=_declines_fp8_groups)
def per_token_group_quant_fp8(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    values, scales = empty_fp8_groups(x, group_size)
    if x.numel():
        rows = math.prod(x.shape[:-1])
        launch_fp8_groups(x.reshape(rows, -1), values.view(rows, -1), scales.view(rows, -1), group_size)
    return values, scales


@BACKEND.implements("rms_norm_quant_fp8", declines=lambda x, weight, eps, size, **_: _declines_fp8_groups(x, size))
def rms_norm_quant_fp8(
    x: Tensor, weight: Tensor, eps: float, group_size: int, *, offset: float
) -> tuple[Tensor, Tensor]:
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    if not x.numel():
        return empty_fp8_groups(x, group_size)
    tile = configs.normed_fp8_groups(gpu_of(x), width)
    size = tile.columns if group_size >= width else group_size
    if width > tile.columns or tile.columns % size:  # in two passes
        normed = x.new_empty(x.shape, dtype=torch.float32)
        normalize(width, (x, None, normed, None), weight, None, eps, offset)
        return per_token_group_quant_fp8(normed, group_size)
    values, scales = empty_fp8_groups(x, group_size)
    operands = (x.reshape(rows, width), weight, values.view(rows, width), scales.view(rows, -1))
    normed_fp8_groups.launch(cdiv(rows, tile.rows), tile, *operands, eps, offset, size)
    return values, scales
