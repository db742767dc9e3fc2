"""Cross entropy. A block streams one row of logits for its softmax's sums, and again, backwards, for its gradient.

The second pass starts with what the first left in the L2 cache. The fused loss makes both passes in one launch.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tilegym.configs.triton import loss as configs
from tilegym.configs.triton.rows import streamed_row
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared import constants
from tilegym.kernels.shared import loss as shared
from tilegym.kernels.shared.operands import cdiv
from tilegym.kernels.triton.arrays import (
    Array,
    MaybeArray,
    Pointer,
    Record,
    Size,
    Tile,
    address,
    fetch,
    load,
    span,
    store,
)
from tilegym.kernels.triton.launch import Kernel
from tilegym.kernels.triton.registration import BACKEND
from tilegym.kernels.triton.softmax import RUN, extend_runs, merge_runs, run_columns, start_runs
from tilegym.kernels.triton.sums import launch_sum
from tilegym.kernels.triton.tile_math import LOG2_E, NEG_INF, not_a_number, tanh

LN_2 = tl.constexpr(constants.LN_2)


@Kernel
def cross_entropy_rows(
    tile: tl.constexpr,
    logits: Array,
    targets: Array,
    sums: Array,
    losses: MaybeArray,
    scales: MaybeArray,
    grad_logits: MaybeArray,
    first_class: int,
    classes: int,
    ignore_index: int,
    softcap: float,
    smoothing: float,
    variant: tl.constexpr,
    width: Size,
) -> None:
    """With `losses` it writes those and `sums`. With `scales`, the losses' gradients, it writes that of the logits.

    In the second case alone, `logits` may be only some of the columns, from `first_class` on.
    """
    row, steps = tl.program_id(0), tl.cdiv(width, tile.columns)
    target = tl.load(address(targets, (row,))).to(tl.int64)
    is_counted, is_valid = target != ignore_index, (target >= 0) & (target < classes)
    own_column = tl.where(is_valid, target - first_class, -1)

    if losses is None:
        row_max, log_total = tl.load(address(sums, (row, 0))), tl.load(address(sums, (row, 1)))
    else:
        own = _capped(fetch(logits, (row, own_column), is_valid), softcap, variant)
        maxima, totals = start_runs(tile)
        all_logits = tl.zeros((tile.columns // RUN,), tl.float32)
        for step in range(tl.where(is_counted, steps, 0)):
            columns = run_columns(step, tile)
            values = _capped(fetch(logits, (row, columns), columns < width), softcap, variant)
            if variant.smoothed:
                all_logits += tl.sum(values, 1)
            maxima, totals = extend_runs(maxima, totals, tl.where(columns < width, values, NEG_INF))
        row_max, total = merge_runs(maxima, totals)
        log_total = tl.log(total)
        if variant.smoothed:
            own = (1 - smoothing) * own + smoothing * tl.sum(all_logits, 0) / classes
        loss = tl.where(is_valid, row_max - own + log_total, not_a_number())
        tl.store(address(losses, (row,)), tl.where(is_counted, loss, 0.0))
        tl.store(address(sums, (row, 0)), row_max)
        tl.store(address(sums, (row, 1)), log_total)

    if scales is not None:
        scale = tl.where(is_valid, tl.load(address(scales, (row,))).to(tl.float32), not_a_number())
        for step in range(steps):
            columns = run_columns(steps - 1 - step, tile)
            values = _capped(fetch(logits, (row, columns), (columns < width) & is_counted), softcap, variant)
            gradient = tl.exp2((values - row_max) * LOG2_E - log_total * LOG2_E)
            gradient = tl.where(columns == own_column, gradient - (1 - smoothing), gradient)
            if variant.smoothed:
                gradient -= smoothing / classes
            if variant.softcapped:
                gradient *= 1 - values * values * (1 / (softcap * softcap))
            out = logits if variant.overwrites else grad_logits
            store(out, (row, columns), tl.where(is_counted, gradient * scale, 0.0), columns < width)


@triton.jit
def _capped(logits: Tile, softcap: Tile, variant: tl.constexpr) -> Tile:
    values = logits.to(tl.float32)
    if variant.softcapped:
        values = softcap * tanh(values / softcap, True)
    return values


@triton.jit
def load_capped(logits: Array, index: Record, mask: Tile, softcap: Tile, softcapped: tl.constexpr) -> Tile:
    """-inf outside the mask."""
    values = tl.load(address(logits, index), mask, NEG_INF).to(tl.float32)
    if softcapped:
        values = tl.where(mask, softcap * tanh(values / softcap, True), NEG_INF)
    return values


@triton.jit
def through_cap(gradient: Tile, capped: Tile, softcap: Tile, softcapped: tl.constexpr) -> Tile:
    """The logits' gradient, from that of their `capped` values."""
    if softcapped:
        gradient *= 1 - capped * capped * (1 / (softcap * softcap))
    return gradient


@Kernel
def scale_elements(tile: tl.constexpr, x: Array, factor: Pointer, size: Size) -> None:
    scale = tl.load(factor).to(tl.float32)
    if scale != 1:
        for index in range(tl.program_id(0), (size - 1) // tile.columns + 1, tl.num_programs(0)):
            at = span(index, tile.columns)
            values = load(x, (at,), at < size).to(tl.float32)
            store(x, (at,), tl.where(values == 0, 0.0, values * scale), at < size)


@BACKEND.implements_training_op
def scale_in_place(x: Tensor, factor: Tensor) -> None:
    tile = configs.SCALING
    blocks = min(cdiv(x.numel(), tile.columns), tile.resident_blocks(gpu_of(x)))
    scale_elements.launch(blocks, tile, x.view(x.numel()), factor, x.numel())


def _launch(logits: Tensor, *rest: Any) -> None:
    count, width = logits.shape
    cross_entropy_rows.launch(count, streamed_row(gpu_of(logits), width), logits, *rest, width)


shared.register(BACKEND, _launch, launch_sum)
