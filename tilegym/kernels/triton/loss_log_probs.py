"""A target's log-probability and its row's entropy. A block streams one row of logits, as for the cross entropy.

With `sharpness = log2(e) / temperature`, a class has the weight `2^d`, where `d = (logit - top logit) * sharpness`. The
entropy in bits is `log2(sum(2^d)) - sum(d * 2^d) / sum(2^d)`, so one pass gives both, and its two terms never cancel.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tilegym import _losses
from tilegym.configs.triton import loss as configs
from tilegym.configs.triton.rows import streamed_row
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared import constants
from tilegym.kernels.shared import loss_log_probs as shared
from tilegym.kernels.triton.arrays import Array, MaybeArray, Record, Size, Tile, address, store
from tilegym.kernels.triton.launch import Kernel
from tilegym.kernels.triton.loss import LN_2, load_capped, through_cap
from tilegym.kernels.triton.registration import BACKEND
from tilegym.kernels.triton.softmax import run_columns, start_runs
from tilegym.kernels.triton.sums import launch_sum
from tilegym.kernels.triton.tile_math import not_a_number

_IGNORED = tl.constexpr(_losses.IGNORED)
_VANISHING = tl.constexpr(constants.VANISHING)


@Kernel
def log_prob_rows(
    tile: tl.constexpr,
    logits: Array,
    targets: Array,
    sums: Array,
    log_probs: Array,
    entropies: MaybeArray,
    softcap: float,
    sharpness: float,
    variant: tl.constexpr,
    width: Size,
) -> None:
    """If it `overwrites`, it goes on to the log-probability's gradient: backwards, to start in the L2 cache."""
    row, steps = tl.program_id(0), tl.cdiv(width, tile.columns)
    target = tl.load(address(targets, (row,))).to(tl.int64)
    is_counted, is_valid = target != _IGNORED, (target >= 0) & (target < width)
    own = load_capped(logits, (row, target), is_valid, softcap, variant.softcapped)

    maxima, totals = start_runs(tile)
    moments = tl.zeros_like(totals)
    for step in range(tl.where(is_counted | (entropies is not None), steps, 0)):
        columns = run_columns(step, tile)
        values = load_capped(logits, (row, columns), columns < width, softcap, variant.softcapped)
        new_maxima = tl.maximum(maxima, tl.max(values, 1))
        totals, moments = _shifted(totals, moments, (maxima - new_maxima) * sharpness)
        depths = (values - new_maxima[:, None]) * sharpness
        weights = tl.exp2(depths)
        totals += tl.sum(weights, 1)
        if entropies is not None:
            moments += tl.sum(weights * tl.maximum(depths, _VANISHING), 1)
        maxima = new_maxima
    top = tl.max(maxima, 0)
    totals, moments = _shifted(totals, moments, (maxima - top) * sharpness)
    total = tl.sum(totals, 0)
    log_total = tl.log2(total)

    log_prob = tl.where(is_valid, ((own - top) * sharpness - log_total) * LN_2, not_a_number())
    tl.store(address(log_probs, (row,)), tl.where(is_counted, log_prob, 0.0))
    tl.store(address(sums, (row, 0)), top)
    tl.store(address(sums, (row, 1)), log_total)
    if entropies is not None:
        entropy = (log_total - tl.sum(moments, 0) / total) * LN_2
        tl.store(address(entropies, (row,)), entropy)
        tl.store(address(sums, (row, 2)), entropy)

    if variant.overwrites:
        grad = sharpness * LN_2  # 1 over the temperature
        for step in range(steps):
            columns = run_columns(steps - 1 - step, tile)
            values = load_capped(logits, (row, columns), (columns < width) & is_counted, softcap, variant.softcapped)
            gradient = tl.exp2((values - top) * sharpness - log_total) * -grad
            gradient = tl.where(columns == target, gradient + grad, gradient)
            gradient = through_cap(gradient, values, softcap, variant.softcapped)
            store(logits, (row, columns), tl.where(is_counted, gradient, 0.0), columns < width)


@triton.jit
def _shifted(totals: Tile, moments: Tile, shift: Tile) -> Record:
    """The sums of `2^d` and of `d * 2^d`, once each d has `shift` added."""
    shift = tl.maximum(shift, _VANISHING)
    factor = tl.exp2(shift)
    return totals * factor, (moments + totals * shift) * factor


@Kernel
def log_prob_gradients(
    tile: tl.constexpr,
    logits: Array,
    targets: Array,
    sums: Array,
    grads: Array,
    entropy_grads: MaybeArray,
    first_class: int,
    softcap: float,
    sharpness: float,
    variant: tl.constexpr,
    width: Size,
) -> None:
    """Over the logits from `first_class` on: `grad * (is_target - p) - entropy_grad * p * (log(p) + entropy)`."""
    row = tl.program_id(0)
    target = tl.load(address(targets, (row,))).to(tl.int64)
    top, log_total = tl.load(address(sums, (row, 0))), tl.load(address(sums, (row, 1)))
    grad = tl.where(target == _IGNORED, 0.0, tl.load(address(grads, (row,))) * (sharpness * LN_2))
    if entropy_grads is not None:
        entropy_grad = tl.load(address(entropy_grads, (row,))) * (sharpness * LN_2)
        entropy = tl.load(address(sums, (row, 2)))
    for step in range(tl.cdiv(width, tile.columns)):
        columns = run_columns(step, tile)
        values = load_capped(logits, (row, columns), columns < width, softcap, variant.softcapped)
        logs = (values - top) * sharpness - log_total
        factor = -grad
        if entropy_grads is not None:
            factor = factor - entropy_grad * (tl.maximum(logs, _VANISHING) * LN_2 + entropy)
        gradient = tl.exp2(logs) * factor
        gradient = tl.where(columns == target - first_class, gradient + grad, gradient)
        gradient = through_cap(gradient, values, softcap, variant.softcapped)
        if entropy_grads is None:  # the row may then have no sums
            gradient = tl.where(target == _IGNORED, 0.0, gradient)
        store(logits, (row, columns), gradient, columns < width)


def _launch(logits: Tensor, *rest: Any) -> None:
    count, width = logits.shape
    log_prob_rows.launch(count, streamed_row(gpu_of(logits), width), logits, *rest, width)


def _launch_gradients(logits: Tensor, *rest: Any) -> None:
    count, width = logits.shape
    log_prob_gradients.launch(count, configs.log_prob_gradients(gpu_of(logits)), logits, *rest, width)


shared.register(BACKEND, _launch, _launch_gradients, launch_sum)
