"""The divergence between a student's softmax q and a teacher's p. A block streams one row of each head's logits.

The first pass finds both softmaxes' sums, the second adds up the divergence, and a third may write the gradient. Each
runs against the one before, to start with what that left in the L2 cache. Logarithms are to base 2, and `sharpness` is
`log2(e) / temperature`.

Every case is a weighted sum of `q * log(q / m)` and `p * log(p / m)`: for beta=0, m is q, and for beta=1 it is p.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tilegym.configs.triton import loss as configs
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared import constants
from tilegym.kernels.shared import loss_divergence as shared
from tilegym.kernels.triton.arrays import Array, Record, Size, Tile, address, store
from tilegym.kernels.triton.launch import Kernel
from tilegym.kernels.triton.loss import LN_2, load_capped, through_cap
from tilegym.kernels.triton.registration import BACKEND
from tilegym.kernels.triton.softmax import run_columns, start_runs
from tilegym.kernels.triton.sums import launch_sum
from tilegym.kernels.triton.tile_math import LOG2_E

_WIDEST_GAP = tl.constexpr(constants.WIDEST_GAP)


@Kernel
def divergence_rows(
    tile: tl.constexpr,
    student: Array,
    teacher: Array,
    sums: Array,
    divergences: Array,
    student_softcap: float,
    teacher_softcap: float,
    sharpness: float,
    share: float,
    variant: tl.constexpr,
    width: Size,
) -> None:
    """`share` is the smaller of beta and 1 - beta."""
    row, steps, caps = tl.program_id(0), tl.cdiv(width, tile.columns), (student_softcap, teacher_softcap)
    q_maxima, q_totals = start_runs(tile)
    p_maxima, p_totals = start_runs(tile)
    for step in range(steps):
        q_logits, p_logits = _load_both(student, teacher, row, run_columns(step, tile), width, caps, variant)
        q_maxima, q_totals = _extend_runs(q_maxima, q_totals, q_logits, sharpness)
        p_maxima, p_totals = _extend_runs(p_maxima, p_totals, p_logits, sharpness)
    q_top, q_log_total = _merge_runs(q_maxima, q_totals, sharpness)
    p_top, p_log_total = _merge_runs(p_maxima, p_totals, sharpness)

    q_sums, p_sums = tl.zeros_like(q_totals), tl.zeros_like(p_totals)
    for step in range(steps):
        q_logits, p_logits = _load_both(
            student, teacher, row, run_columns(steps - 1 - step, tile), width, caps, variant
        )
        log_q, log_p = (q_logits - q_top) * sharpness - q_log_total, (p_logits - p_top) * sharpness - p_log_total
        q_ratios, p_ratios = _log_ratios(log_q, log_p, share, variant)
        q_sums += tl.sum(_weighted(log_q, q_ratios), 1)
        p_sums += tl.sum(_weighted(log_p, p_ratios), 1)
    q_sum, p_sum = tl.sum(q_sums, 0), tl.sum(p_sums, 0)

    leading, other = (q_sum, p_sum) if variant.student_leads else (p_sum, q_sum)
    divergence = (1 - share) * leading + share * other if variant.mixes else other
    tl.store(address(divergences, (row,)), divergence * LN_2)
    row_sums = (q_top, q_log_total, p_top, p_log_total, q_sum)
    for column in tl.static_range(5):
        tl.store(address(sums, (row, column)), row_sums[column])
    if variant.overwrites:
        _write_gradient(tile, student, teacher, row_sums, 1.0, caps, sharpness, share, variant, width)


@Kernel
def divergence_gradients(
    tile: tl.constexpr,
    student: Array,
    teacher: Array,
    sums: Array,
    grads: Array,
    student_softcap: float,
    teacher_softcap: float,
    sharpness: float,
    share: float,
    variant: tl.constexpr,
    width: Size,
) -> None:
    """The logits may be only some of the columns."""
    row, caps = tl.program_id(0), (student_softcap, teacher_softcap)
    at = address(sums, (row, 0))
    row_sums = (tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4))
    grad = tl.load(address(grads, (row,)))
    _write_gradient(tile, student, teacher, row_sums, grad, caps, sharpness, share, variant, width)


@triton.jit
def _write_gradient(
    tile: tl.constexpr,
    student: Array,
    teacher: Array,
    row_sums: Record,
    grad: Tile,
    caps: Record,
    sharpness: Tile,
    share: Tile,
    variant: tl.constexpr,
    width: Size,
) -> None:
    """For beta=0 it is `q - p`. Otherwise it is q's weight times `q * (log(q / m) - KL(q, m))`."""
    q_top, q_log_total, p_top, p_log_total, q_sum = row_sums
    row, scale = tl.program_id(0), grad * (sharpness * LN_2)
    if variant.mixes:  # the last term keeps a teacher's NaN, which the clamp would hide
        scale = scale * (1 - share if variant.student_leads else share) + 0 * p_log_total
    for step in range(tl.cdiv(width, tile.columns)):
        columns = run_columns(step, tile)
        q_logits, p_logits = _load_both(student, teacher, row, columns, width, caps, variant)
        log_q, log_p = (q_logits - q_top) * sharpness - q_log_total, (p_logits - p_top) * sharpness - p_log_total
        if variant.student_leads and not variant.mixes:
            gradient = (tl.exp2(log_q) - tl.exp2(log_p)) * scale
        else:
            gradient = _weighted(log_q, _log_ratios(log_q, log_p, share, variant)[0] - q_sum) * (scale * LN_2)
        gradient = through_cap(gradient, q_logits, caps[0], variant.student_softcapped)
        store(student, (row, columns), gradient, columns < width)


@triton.jit
def _load_both(
    student: Array, teacher: Array, row: Tile, columns: Tile, width: Size, caps: Record, variant: tl.constexpr
) -> Record:
    q_logits = load_capped(student, (row, columns), columns < width, caps[0], variant.student_softcapped)
    return q_logits, load_capped(teacher, (row, columns), columns < width, caps[1], variant.teacher_softcapped)


@triton.jit
def _log_ratios(log_q: Tile, log_p: Tile, share: Tile, variant: tl.constexpr) -> Record:
    """`log(q / m)` and `log(p / m)`, from `m / leading = 1 + share * (other / leading - 1)`.

    That keeps their relative precision however small the share is, which `log(m) - log(q)` would not.
    """
    gap = log_p - log_q if variant.student_leads else log_q - log_p
    lift = tl.zeros_like(gap)
    if variant.mixes:
        gap = tl.minimum(tl.maximum(gap, -_WIDEST_GAP), _WIDEST_GAP)
        x = share * (tl.exp2(gap) - 1)
        series = x * (LOG2_E + x * (-LOG2_E / 2 + x * (LOG2_E / 3 + x * (-LOG2_E / 4 + x * (LOG2_E / 5)))))
        lift = tl.where(tl.abs(x) < 1 / 16, series, tl.log2(1 + x))
    return (-lift, gap - lift) if variant.student_leads else (gap - lift, -lift)


@triton.jit
def _weighted(logs: Tile, values: Tile) -> Tile:
    """A class that has no probability adds nothing, even if its value is not finite."""
    probabilities = tl.exp2(logs)
    return tl.where(probabilities == 0, 0.0, probabilities * values)


@triton.jit
def _extend_runs(maxima: Tile, totals: Tile, values: Tile, sharpness: Tile) -> Record:
    new_maxima = tl.maximum(maxima, tl.max(values, 1))
    weights = tl.exp2((values - new_maxima[:, None]) * sharpness)
    return new_maxima, totals * tl.exp2((maxima - new_maxima) * sharpness) + tl.sum(weights, 1)


@triton.jit
def _merge_runs(maxima: Tile, totals: Tile, sharpness: Tile) -> Record:
    top = tl.max(maxima, 0)
    return top, tl.log2(tl.sum(totals * tl.exp2((maxima - top) * sharpness), 0))


def _launch(student: Tensor, *rest: Any) -> None:
    count, width = student.shape
    divergence_rows.launch(count, configs.divergence(gpu_of(student)), student, *rest, width)


def _launch_gradients(student: Tensor, *rest: Any) -> None:
    count, width = student.shape
    divergence_gradients.launch(count, configs.divergence_gradients(gpu_of(student)), student, *rest, width)


shared.register(BACKEND, _launch, _launch_gradients, launch_sum)
