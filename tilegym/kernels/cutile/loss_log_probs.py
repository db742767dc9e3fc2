"""A target's log-probability and its row's entropy. A block streams one row of logits, as for the cross entropy.

With `sharpness = log2(e) / temperature`, a class has the weight `2^d`, where `d = (logit - top logit) * sharpness`. The
entropy in bits is `log2(sum(2^d)) - sum(d * 2^d) / sum(2^d)`, so one pass gives both, and its two terms never cancel.
"""

import math
from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym._losses import IGNORED
from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import loss as configs
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.loss import load_capped, soft_capped, through_cap
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.softmax import RUN
from tilegym.kernels.cutile.sums import launch_sum
from tilegym.kernels.cutile.tile_math import Tile, across, exp2, store_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.constants import LN_2, LOWEST, VANISHING
from tilegym.kernels.shared.loss_log_probs import Variant, register


@Kernel
def log_prob_rows(
    first_block: int,
    tile: ct.Constant[RowTile],
    logits: ct.Array,
    targets: ct.Array,
    sums: ct.Array,
    log_probs: ct.Array,
    entropies: ct.Array | None,
    softcap: float,
    sharpness: float,
    variant: ct.Constant[Variant],
) -> None:
    """If it `overwrites`, it goes on to the log-probability's gradient: backwards, to start in the L2 cache."""
    row, steps = first_block + ct.bid(0), ct.num_tiles(logits, 1, (1, tile.columns))
    target, cap = ct.gather(targets, row), softcap if variant.softcapped else None
    is_ignored, is_valid = target == IGNORED, (target >= 0) & (target < logits.shape[1])
    own_column = ct.int32(ct.where(is_valid, target, -1))
    own = soft_capped(ct.gather(logits, (row, own_column)).astype(ct.float32), cap, logits.dtype)

    runs = (1, tile.columns // RUN, 1)
    maxima, totals, moments = ct.full(runs, LOWEST, ct.float32), ct.zeros(runs, ct.float32), ct.zeros(runs, ct.float32)
    for step in range(ct.where(is_ignored, 0, steps) if entropies is None else steps):
        values = load_capped(logits, (row, step), tile, cap).reshape((1, tile.columns // RUN, RUN))
        new_maxima = ct.maximum(maxima, ct.max(values, 2, keepdims=True))
        totals, moments = _shifted(totals, moments, (maxima - new_maxima) * sharpness)
        depths = (values - new_maxima) * sharpness
        weights = exp2(depths)
        totals += ct.sum(weights, 2, keepdims=True)
        if entropies is not None:
            moments += ct.sum(weights * ct.maximum(depths, VANISHING), 2, keepdims=True)
        maxima = new_maxima
    top = ct.max(maxima)
    totals, moments = _shifted(totals, moments, (maxima - top) * sharpness)
    total = ct.sum(totals)
    log_total = ct.log2(total)

    log_prob = ((own - top) * sharpness - log_total) * LN_2
    ct.scatter(log_probs, row, ct.where(is_ignored, 0.0, ct.where(is_valid, log_prob, math.nan)))
    ct.scatter(sums, (row, 0), top)
    ct.scatter(sums, (row, 1), log_total)
    if entropies is not None:
        entropy = (log_total - ct.sum(moments) / total) * LN_2
        ct.scatter(entropies, row, entropy)
        ct.scatter(sums, (row, 2), entropy)

    if variant.overwrites:
        grad = sharpness * LN_2  # 1 over the temperature
        for back in range(steps):
            step, gradient = steps - 1 - back, ct.zeros((1, tile.columns), ct.float32)
            if not is_ignored:
                values = load_capped(logits, (row, step), tile, cap)
                gradient = exp2((values - top) * sharpness - log_total) * -grad
                gradient = ct.where(across(step, tile.columns) == own_column, gradient + grad, gradient)
                gradient = through_cap(gradient, values, cap)
            store_rows(logits, (row, step), gradient)


def _shifted(totals: Tile, moments: Tile, shift: Tile) -> tuple[Tile, Tile]:
    """The sums of `2^d` and of `d * 2^d`, once each d has `shift` added."""
    shift = ct.maximum(shift, VANISHING)
    factor = exp2(shift)
    return totals * factor, (moments + totals * shift) * factor


@Kernel
def log_prob_gradients(
    first_block: int,
    tile: ct.Constant[RowTile],
    logits: ct.Array,
    targets: ct.Array,
    sums: ct.Array,
    grads: ct.Array,
    entropy_grads: ct.Array | None,
    first_class: int,
    softcap: float,
    sharpness: float,
    variant: ct.Constant[Variant],
) -> None:
    """Over the logits from `first_class` on: `grad * (is_target - p) - entropy_grad * p * (log(p) + entropy)`."""
    row = first_block + ct.bid(0)
    target, cap = ct.gather(targets, row), softcap if variant.softcapped else None
    is_ignored, own_column = target == IGNORED, ct.int32(target - first_class)
    top, log_total = ct.gather(sums, (row, 0)), ct.gather(sums, (row, 1))
    grad = ct.where(is_ignored, 0.0, ct.gather(grads, row) * (sharpness * LN_2))
    if entropy_grads is not None:
        entropy_grad, entropy = ct.gather(entropy_grads, row) * (sharpness * LN_2), ct.gather(sums, (row, 2))
    for step in range(ct.num_tiles(logits, 1, (1, tile.columns))):
        values = load_capped(logits, (row, step), tile, cap)
        logs, factor = (values - top) * sharpness - log_total, -grad
        if entropy_grads is not None:
            factor = factor - entropy_grad * (ct.maximum(logs, VANISHING) * LN_2 + entropy)
        gradient = exp2(logs) * factor
        gradient = through_cap(
            ct.where(across(step, tile.columns) == own_column, gradient + grad, gradient), values, cap
        )
        if entropy_grads is None:  # the row may then have no sums
            gradient = ct.where(is_ignored, 0.0, gradient)
        store_rows(logits, (row, step), gradient)


def _launch(logits: Tensor, *rest: Any) -> None:
    log_prob_rows.launch(logits.shape[0], configs.log_probs(gpu_of(logits), logits.shape[1]), logits, *rest)


def _launch_gradients(logits: Tensor, *rest: Any) -> None:
    log_prob_gradients.launch(logits.shape[0], configs.log_prob_gradients(gpu_of(logits)), logits, *rest)


register(BACKEND, _launch, _launch_gradients, launch_sum)
