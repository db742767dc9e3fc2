"""Softmax. It is bound by memory, so the aim is to read each row once.

A row that fits in a block's registers is held there. A longer one is streamed twice: first for its maximum and sum,
then backwards, so that the second pass starts with what the first left in the L2 cache.

Each run of 8 neighbours is weighed against its own maximum, which needs no other thread. So the exponentials are taken
while loads are still arriving, and only one correction per run has to wait for the row's maximum.
"""

import math

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs import cutile as configs
from tilegym.configs.cutile import RowTile
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import implements
from tilegym.kernels.cutile.tile_math import LOG2_E, Tile, cdiv, divide, exp2, load_rows, store_rows

LOWEST = torch.finfo(torch.float32).min  # a finite maximum to start from, so that a run of -inf gives 0 and not NaN
RUN = 8  # neighbours that one thread loads at once


@Kernel
def softmax_resident(first_block: int, tile: ct.Constant[RowTile], x: ct.Array, out: ct.Array) -> None:
    at = (first_block + ct.bid(0), 0)
    peaks, weights = _weigh_runs(x, at, LOWEST, tile)
    peak, share = _merge_runs(peaks, ct.sum(weights, 2, keepdims=True))
    store_rows(out, at, (weights * (exp2((peaks - peak) * LOG2_E) * share)).reshape((tile.rows, tile.columns)))


@Kernel
def softmax_streamed(first_block: int, tile: ct.Constant[RowTile], x: ct.Array, out: ct.Array) -> None:
    row = first_block + ct.bid(0)
    steps = ct.num_tiles(x, 1, (tile.rows, tile.columns))
    runs = (tile.rows, tile.columns // RUN, 1)
    peaks, totals = ct.full(runs, LOWEST, ct.float32), ct.zeros(runs, ct.float32)
    for step in range(steps):
        new_peaks, weights = _weigh_runs(x, (row, step), peaks, tile)
        totals = totals * exp2((peaks - new_peaks) * LOG2_E) + ct.sum(weights, 2, keepdims=True)
        peaks = new_peaks
    peak, share = _merge_runs(peaks, totals)
    peak, share = peak.reshape((tile.rows, 1)), share.reshape((tile.rows, 1))
    for step in range(steps):
        at = (row, steps - 1 - step)
        store_rows(out, at, exp2((load_rows(x, at, tile) - peak) * LOG2_E) * share)


def _weigh_runs(x: ct.Array, at: tuple[Tile, Tile], peaks: Tile, tile: RowTile) -> tuple[Tile, Tile]:
    """Each run's maximum so far, and its exponentials relative to that."""
    values = load_rows(x, at, tile, -math.inf).reshape((tile.rows, tile.columns // RUN, RUN))
    peaks = ct.maximum(peaks, ct.max(values, 2, keepdims=True))
    return peaks, exp2((values - peaks) * LOG2_E)


def _merge_runs(peaks: Tile, totals: Tile) -> tuple[Tile, Tile]:
    """Each row's maximum, and one over its sum of exponentials."""
    peak = ct.max(peaks, 1, keepdims=True)
    return peak, divide(1.0, ct.sum(totals * exp2((peaks - peak) * LOG2_E), 1, keepdims=True))


def _yields(x: Tensor, *, dim: int) -> str | None:
    if not x.is_cuda or x.ndim == 0:
        return None
    if x.stride(dim) != 1:
        return "its kernel reads along dense rows, and PyTorch's needs no transpose"
    width = x.shape[dim]
    return "its kernel is tuned for rows of 128 or more, in multiples of 16" if width < 128 or width % 16 else None


@implements("softmax", yields=_yields)
def softmax(x: Tensor, *, dim: int) -> Tensor:
    out = x.new_empty(x.shape)
    if out.numel() == 0:
        return out
    width = x.shape[dim] if x.ndim else 1
    is_last = math.prod(x.shape[dim:]) == width
    rows = (x if is_last else x.movedim(dim, -1)).reshape(-1, width)
    result = out.view(rows.shape) if is_last else rows.new_empty(rows.shape)
    tile = configs.softmax(width)
    kernel = softmax_resident if configs.holds_softmax_rows(width) else softmax_streamed
    kernel.launch(cdiv(rows.shape[0], tile.rows), tile, rows, result)
    if not is_last:
        moved = out.movedim(dim, -1)
        moved.copy_(result.view(moved.shape))
    return out
