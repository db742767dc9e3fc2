"""Softmax. It is bound by memory, so the aim is to read each row once.

A row that fits in a block's registers is held there. A longer one is streamed twice: first for its maximum and sum,
then backwards, so that the second pass starts with what the first left in the L2 cache.

Each run of 8 neighbours is weighed against its own maximum, which needs no other thread. So the exponentials are taken
while loads are still arriving, and only one correction per run has to wait for the row's maximum.
"""

import math
from collections.abc import Callable

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs import cutile as configs
from tilegym.configs.cutile import RowTile
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import implements, implements_step
from tilegym.kernels.cutile.tile_math import LOG2_E, Tile, cdiv, divide, exp2, load_rows, store_rows

LOWEST = torch.finfo(torch.float32).min  # a finite maximum to start from, so that a run of -inf gives 0 and not NaN
RUN = 8  # neighbours that one thread loads at once


@Kernel
def softmax_resident(first_block: int, tile: ct.Constant[RowTile], x: ct.Array, out: ct.Array) -> None:
    at = (first_block + ct.bid(0), 0)
    peaks, weights = weigh_runs(load_rows(x, at, tile, -math.inf), LOWEST)
    peak, total = merge_runs(peaks, ct.sum(weights, 2, keepdims=True))
    share = divide(1.0, total)
    store_rows(out, at, (weights * (exp2((peaks - peak) * LOG2_E) * share)).reshape((tile.rows, tile.columns)))


@Kernel
def softmax_streamed(first_block: int, tile: ct.Constant[RowTile], x: ct.Array, out: ct.Array) -> None:
    row = first_block + ct.bid(0)
    steps = ct.num_tiles(x, 1, (tile.rows, tile.columns))
    runs = (tile.rows, tile.columns // RUN, 1)
    peaks, totals = ct.full(runs, LOWEST, ct.float32), ct.zeros(runs, ct.float32)
    for step in range(steps):
        new_peaks, weights = weigh_runs(load_rows(x, (row, step), tile, -math.inf), peaks)
        totals = totals * exp2((peaks - new_peaks) * LOG2_E) + ct.sum(weights, 2, keepdims=True)
        peaks = new_peaks
    peak, total = merge_runs(peaks, totals)
    peak, share = peak.reshape((tile.rows, 1)), divide(1.0, total).reshape((tile.rows, 1))
    for step in range(steps):
        at = (row, steps - 1 - step)
        store_rows(out, at, exp2((load_rows(x, at, tile) - peak) * LOG2_E) * share)


@Kernel
def softmax_gradients(
    first_block: int,
    tile: ct.Constant[RowTile],
    grad: ct.Array,
    out: ct.Array,
    grad_x: ct.Array,
    resident: ct.Constant[bool],
) -> None:
    """`out * (grad - sum(grad * out))`."""
    row = first_block + ct.bid(0)
    if resident:
        shares, grads = load_rows(out, (row, 0), tile), load_rows(grad, (row, 0), tile)
        store_rows(grad_x, (row, 0), shares * (grads - ct.sum(grads * shares, 1, keepdims=True)))
    else:
        steps = ct.num_tiles(out, 1, (tile.rows, tile.columns))
        products = ct.zeros((tile.rows, tile.columns), ct.float32)
        for step in range(steps):
            products += load_rows(out, (row, step), tile) * load_rows(grad, (row, step), tile)
        mean = ct.sum(products, 1, keepdims=True)
        for step in range(steps):
            at = (row, steps - 1 - step)
            store_rows(grad_x, at, load_rows(out, at, tile) * (load_rows(grad, at, tile) - mean))


def weigh_runs(values: Tile, peaks: Tile) -> tuple[Tile, Tile]:
    """Each run's maximum so far, and its exponentials relative to that."""
    runs = values.reshape((values.shape[0], values.shape[1] // RUN, RUN))
    peaks = ct.maximum(peaks, ct.max(runs, 2, keepdims=True))
    return peaks, exp2((runs - peaks) * LOG2_E)


def merge_runs(peaks: Tile, totals: Tile) -> tuple[Tile, Tile]:
    """Each row's maximum, and its sum of exponentials relative to that."""
    peak = ct.max(peaks, 1, keepdims=True)
    return peak, ct.sum(totals * exp2((peaks - peak) * LOG2_E), 1, keepdims=True)


def _yields(x: Tensor, *, dim: int) -> str | None:
    if not x.is_cuda or x.ndim == 0:
        return None
    if x.stride(dim) != 1:
        return "its kernel reads along dense rows, and PyTorch's needs no transpose"
    width = x.shape[dim]
    return "its kernel is tuned for rows of 128 or more, in multiples of 16" if width < 128 or width % 16 else None


@implements("softmax", yields=_yields)
def softmax(x: Tensor, *, dim: int) -> Tensor:
    def launch(rows: Tensor, out: Tensor) -> None:
        tile = configs.softmax(rows.shape[1])
        kernel = softmax_resident if configs.holds_softmax_rows(rows.shape[1]) else softmax_streamed
        kernel.launch(cdiv(rows.shape[0], tile.rows), tile, rows, out)

    return _along(dim, launch, x)


@implements_step
def softmax_backward(grad: Tensor, out: Tensor, dim: int) -> Tensor:
    def launch(grad: Tensor, out: Tensor, grad_x: Tensor) -> None:
        tile, resident = configs.softmax_backward(out.shape[1])
        softmax_gradients.launch(cdiv(out.shape[0], tile.rows), tile, grad, out, grad_x, resident)

    return _along(dim, launch, grad, out)


def _along(dim: int, launch: Callable[..., None], *inputs: Tensor) -> Tensor:
    """Call `launch` on the inputs and then a new result, each as a matrix whose rows run along `dim`."""
    out = inputs[0].new_empty(inputs[0].shape)
    if out.numel() == 0:
        return out
    width = out.shape[dim] if out.ndim else 1
    is_last = math.prod(out.shape[dim:]) == width
    rows = [(x if is_last else x.movedim(dim, -1)).reshape(-1, width) for x in inputs]
    result = out.view(-1, width) if is_last else out.new_empty(rows[0].shape)
    launch(*rows, result)
    if not is_last:
        moved = out.movedim(dim, -1)
        moved.copy_(result.view(moved.shape))
    return out
