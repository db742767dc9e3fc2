"""Softmax. It is bound by memory, so the aim is to read each row once.

A row that fits in a block's registers is held there. A longer one is streamed twice: first for its maximum and sum,
then backwards, so that the second pass starts with what the first left in the L2 cache.

Each run of 8 neighbours is weighed against its own maximum, which needs no other thread. So the exponentials are taken
while loads are still arriving, and only one correction per run has to wait for the row's maximum.
"""

import math

import cuda.tile as ct
from torch import Tensor

from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import softmax as configs
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.tile_math import Tile, divide, exp2, load_rows, store_rows
from tilegym.kernels.shared import softmax as shared
from tilegym.kernels.shared.constants import LOG2_E, LOWEST
from tilegym.kernels.shared.operands import cdiv, with_dense_rows

RUN = 8  # neighbours that one thread loads at once


@Kernel
def softmax_resident(first_block: int, tile: ct.Constant[RowTile], x: ct.Array, out: ct.Array) -> None:
    at = (first_block + ct.bid(0), 0)
    maxima, weights = weigh_runs(load_rows(x, at, tile, -math.inf), LOWEST)
    row_max, total = merge_runs(maxima, ct.sum(weights, 2, keepdims=True))
    share = divide(1.0, total)
    store_rows(out, at, (weights * (exp2((maxima - row_max) * LOG2_E) * share)).reshape((tile.rows, tile.columns)))


@Kernel
def softmax_streamed(first_block: int, tile: ct.Constant[RowTile], x: ct.Array, out: ct.Array) -> None:
    row = first_block + ct.bid(0)
    steps = ct.num_tiles(x, 1, (tile.rows, tile.columns))
    runs = (tile.rows, tile.columns // RUN, 1)
    maxima, totals = ct.full(runs, LOWEST, ct.float32), ct.zeros(runs, ct.float32)
    for step in range(steps):
        new_maxima, weights = weigh_runs(load_rows(x, (row, step), tile, -math.inf), maxima)
        totals = totals * exp2((maxima - new_maxima) * LOG2_E) + ct.sum(weights, 2, keepdims=True)
        maxima = new_maxima
    row_max, total = merge_runs(maxima, totals)
    row_max, share = row_max.reshape((tile.rows, 1)), divide(1.0, total).reshape((tile.rows, 1))
    for step in range(steps):
        at = (row, steps - 1 - step)
        store_rows(out, at, exp2((load_rows(x, at, tile) - row_max) * LOG2_E) * share)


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


def weigh_runs(values: Tile, maxima: Tile) -> tuple[Tile, Tile]:
    """Each run's maximum so far, and its exponentials relative to that."""
    runs = values.reshape((values.shape[0], values.shape[1] // RUN, RUN))
    maxima = ct.maximum(maxima, ct.max(runs, 2, keepdims=True))
    return maxima, exp2((runs - maxima) * LOG2_E)


def merge_runs(maxima: Tile, totals: Tile) -> tuple[Tile, Tile]:
    """Each row's maximum, and its sum of exponentials relative to that."""
    row_max = ct.max(maxima, 1, keepdims=True)
    return row_max, ct.sum(totals * exp2((maxima - row_max) * LOG2_E), 1, keepdims=True)


def _launch(rows: Tensor, out: Tensor) -> None:
    tile = configs.softmax(rows.shape[1])
    kernel = softmax_resident if configs.holds_softmax_rows(rows.shape[1]) else softmax_streamed
    kernel.launch(cdiv(rows.shape[0], tile.rows), tile, with_dense_rows(rows), out)


def _launch_backward(grad: Tensor, out: Tensor, grad_x: Tensor) -> None:
    tile, resident = configs.softmax_backward(out.shape[1])
    grad, out = with_dense_rows(grad), with_dense_rows(out)
    softmax_gradients.launch(cdiv(out.shape[0], tile.rows), tile, grad, out, grad_x, resident)


shared.register(BACKEND, _launch, _launch_backward)
