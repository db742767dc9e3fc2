"""Cross entropy. A block streams one row of logits for its softmax's sums, and again, backwards, for its gradient.

The second pass starts with what the first left in the L2 cache. The fused loss makes both passes in one launch.
"""

import math
from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import loss as configs
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.softmax import RUN, merge_runs, weigh_runs
from tilegym.kernels.cutile.sums import launch_sum
from tilegym.kernels.cutile.tile_math import Tile, across, divide, exp2, load_rows, store_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.constants import LOG2_E, LOWEST
from tilegym.kernels.shared.loss import Variant, register
from tilegym.kernels.shared.operands import cdiv


@Kernel
def cross_entropy_rows(
    first_block: int,
    tile: ct.Constant[RowTile],
    logits: ct.Array,
    targets: ct.Array,
    sums: ct.Array,
    losses: ct.Array | None,
    scales: ct.Array | None,
    grad_logits: ct.Array | None,
    first_class: int,
    classes: int,
    ignore_index: int,
    softcap: float,
    smoothing: float,
    variant: ct.Constant[Variant],
) -> None:
    """With `losses` it writes those and `sums`. With `scales`, the losses' gradients, it writes that of the logits.

    In the second case alone, `logits` may be only some of the columns, from `first_class` on.
    """
    row, steps = first_block + ct.bid(0), ct.num_tiles(logits, 1, (1, tile.columns))
    target = ct.gather(targets, row)
    is_ignored, is_valid = target == ignore_index, (target >= 0) & (target < classes)
    own_column = ct.int32(ct.where(is_valid, target - first_class, -1))

    def columns(step: Tile) -> Tile:
        return step * tile.columns + ct.arange(tile.columns, dtype=ct.int32)[None, :]

    def capped(values: Tile) -> Tile:
        return soft_capped(values, softcap if variant.softcapped else None, logits.dtype)

    if losses is None:
        row_max, log_total = ct.gather(sums, (row, 0)), ct.gather(sums, (row, 1))
    else:
        own = capped(ct.gather(logits, (row, own_column)).astype(ct.float32))
        runs = (1, tile.columns // RUN, 1)
        maxima, totals, all_logits = (
            ct.full(runs, LOWEST, ct.float32),
            ct.zeros(runs, ct.float32),
            ct.zeros(runs, ct.float32),
        )
        for step in range(ct.where(is_ignored, 0, steps)):
            values = capped(load_rows(logits, (row, step), tile, -math.inf))
            if variant.softcapped:  # the cap has made the padding finite
                values = ct.where(columns(step) < classes, values, -math.inf)
            if variant.smoothed:
                real = ct.where(columns(step) < classes, values, 0.0)
                all_logits += ct.sum(real.reshape((1, tile.columns // RUN, RUN)), 2, keepdims=True)
            new_maxima, weights = weigh_runs(values, maxima)
            totals = totals * exp2((maxima - new_maxima) * LOG2_E) + ct.sum(weights, 2, keepdims=True)
            maxima = new_maxima
        row_max, total = merge_runs(maxima, totals)
        row_max, log_total = row_max.reshape(()), ct.log(total).reshape(())
        if variant.smoothed:
            own = (1 - smoothing) * own + smoothing * ct.sum(all_logits) / classes
        ct.scatter(losses, row, ct.where(is_ignored, 0.0, ct.where(is_valid, row_max - own + log_total, math.nan)))
        ct.scatter(sums, (row, 0), row_max)
        ct.scatter(sums, (row, 1), log_total)

    if scales is not None:
        out = logits if variant.overwrites else grad_logits
        scale = ct.where(is_valid, ct.gather(scales, row), math.nan)
        for back in range(steps):
            step = steps - 1 - back
            gradient = ct.zeros((1, tile.columns), ct.float32)
            if not is_ignored:
                values = capped(load_rows(logits, (row, step), tile))
                gradient = exp2((values - row_max) * LOG2_E - log_total * LOG2_E)
                gradient = ct.where(columns(step) == own_column, gradient - (1 - smoothing), gradient)
                if variant.smoothed:
                    gradient -= smoothing / classes
                if variant.softcapped:
                    gradient *= 1 - values * values * (1 / (softcap * softcap))
                gradient *= scale
            store_rows(out, (row, step), gradient)


def soft_capped(values: Tile, softcap: Tile | None, dtype: ct.DType) -> Tile:
    """`softcap * tanh(values / softcap)`, for fp32 values that were stored in `dtype`."""
    if softcap is None:
        return values
    if dtype == ct.float32:
        return softcap * ct.tanh(values / softcap)
    # The hardware's tanh errs by 5e-4 of the cap, which would show in an fp32 loss. Near 0 the formula cancels.
    squares = values * values * (1 / (softcap * softcap))
    formula = softcap - divide(2 * softcap, 1 + exp2(values * (2 * LOG2_E / softcap)))
    return ct.where(squares < 0.01, values + values * squares * (squares * (2 / 15) - 1 / 3), formula)


def load_capped(logits: ct.Array, at: tuple[Tile, Tile], tile: RowTile, softcap: Tile | None) -> Tile:
    """A step of a row, with -inf past its end."""
    values = soft_capped(load_rows(logits, at, tile, -math.inf), softcap, logits.dtype)
    return values if softcap is None else ct.where(across(at[1], tile.columns) < logits.shape[1], values, -math.inf)


def through_cap(gradient: Tile, capped: Tile, softcap: Tile | None) -> Tile:
    """The logits' gradient, from that of their `capped` values."""
    return gradient if softcap is None else gradient * (1 - capped * capped * (1 / (softcap * softcap)))


@Kernel
def scale_elements(first_block: int, tile: ct.Constant[RowTile], x: ct.Array, factor: ct.Array, blocks: int) -> None:
    scale = ct.gather(factor, 0)
    if scale != 1:
        for column in range(first_block + ct.bid(0), ct.num_tiles(x, 1, (1, tile.columns)), blocks):
            values = load_rows(x, (0, column), tile)
            store_rows(x, (0, column), ct.where(values == 0, 0.0, values * scale))


@BACKEND.implements_training_op
def scale_in_place(x: Tensor, factor: Tensor) -> None:
    tile = configs.SCALING
    blocks = min(cdiv(x.numel(), tile.columns), tile.resident_blocks(gpu_of(x)))
    scale_elements.launch(blocks, tile, x.view(1, x.numel()), factor.reshape(1), blocks)


def _launch(logits: Tensor, *rest: Any) -> None:
    cross_entropy_rows.launch(logits.shape[0], configs.cross_entropy(gpu_of(logits), logits.shape[1]), logits, *rest)


register(BACKEND, _launch, launch_sum)
