"""The divergence between a student's softmax q and a teacher's p. A block streams one row of each head's logits.

The first pass finds both softmaxes' sums, the second adds up the divergence, and a third may write the gradient. Each
runs against the one before, to start with what that left in the L2 cache. Logarithms are to base 2, and `sharpness` is
`log2(e) / temperature`.

Every case is a weighted sum of `q * log(q / m)` and `p * log(p / m)`: for beta=0, m is q, and for beta=1 it is p.
"""

from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import loss as configs
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.loss import load_capped, through_cap
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.softmax import RUN
from tilegym.kernels.cutile.sums import launch_sum
from tilegym.kernels.cutile.tile_math import Tile, exp2, store_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.constants import LN_2, LOG2_E, LOWEST, WIDEST_GAP
from tilegym.kernels.shared.loss_divergence import Variant, register


@Kernel
def divergence_rows(
    first_block: int,
    tile: ct.Constant[RowTile],
    student: ct.Array,
    teacher: ct.Array,
    sums: ct.Array,
    divergences: ct.Array,
    student_softcap: float,
    teacher_softcap: float,
    sharpness: float,
    share: float,
    variant: ct.Constant[Variant],
) -> None:
    """`share` is the smaller of beta and 1 - beta."""
    row, steps = first_block + ct.bid(0), ct.num_tiles(student, 1, (1, tile.columns))
    q_cap = student_softcap if variant.student_softcapped else None
    p_cap = teacher_softcap if variant.teacher_softcapped else None

    runs = (1, tile.columns // RUN, 1)
    q_maxima, q_totals = ct.full(runs, LOWEST, ct.float32), ct.zeros(runs, ct.float32)
    p_maxima, p_totals = q_maxima, q_totals
    for step in range(steps):
        q_logits, p_logits = (
            load_capped(student, (row, step), tile, q_cap),
            load_capped(teacher, (row, step), tile, p_cap),
        )
        q_maxima, q_totals = _extend_runs(q_maxima, q_totals, q_logits, sharpness)
        p_maxima, p_totals = _extend_runs(p_maxima, p_totals, p_logits, sharpness)
    q_top, q_log_total = _merge_runs(q_maxima, q_totals, sharpness)
    p_top, p_log_total = _merge_runs(p_maxima, p_totals, sharpness)

    q_sums, p_sums = ct.zeros(runs, ct.float32), ct.zeros(runs, ct.float32)
    for back in range(steps):
        at = (row, steps - 1 - back)
        log_q = (load_capped(student, at, tile, q_cap) - q_top) * sharpness - q_log_total
        log_p = (load_capped(teacher, at, tile, p_cap) - p_top) * sharpness - p_log_total
        q_ratios, p_ratios = _log_ratios(log_q, log_p, share, variant)
        q_sums += ct.sum(_weighted(log_q, q_ratios).reshape((1, tile.columns // RUN, RUN)), 2, keepdims=True)
        p_sums += ct.sum(_weighted(log_p, p_ratios).reshape((1, tile.columns // RUN, RUN)), 2, keepdims=True)
    q_sum, p_sum = ct.sum(q_sums), ct.sum(p_sums)

    leading, other = (q_sum, p_sum) if variant.student_leads else (p_sum, q_sum)
    divergence = (1 - share) * leading + share * other if variant.mixes else other
    ct.scatter(divergences, row, divergence * LN_2)
    row_sums = (q_top, q_log_total, p_top, p_log_total, q_sum)
    for column in ct.static_iter(range(5)):
        ct.scatter(sums, (row, column), row_sums[column])
    if variant.overwrites:
        _write_gradient(tile, student, teacher, row, row_sums, 1.0, q_cap, p_cap, sharpness, share, variant)


@Kernel
def divergence_gradients(
    first_block: int,
    tile: ct.Constant[RowTile],
    student: ct.Array,
    teacher: ct.Array,
    sums: ct.Array,
    grads: ct.Array,
    student_softcap: float,
    teacher_softcap: float,
    sharpness: float,
    share: float,
    variant: ct.Constant[Variant],
) -> None:
    """The logits may be only some of the columns."""
    row = first_block + ct.bid(0)
    q_cap = student_softcap if variant.student_softcapped else None
    p_cap = teacher_softcap if variant.teacher_softcapped else None

    def saved(column: int) -> Tile:
        return ct.gather(sums, (row, column))

    row_sums = (saved(0), saved(1), saved(2), saved(3), saved(4))
    _write_gradient(
        tile, student, teacher, row, row_sums, ct.gather(grads, row), q_cap, p_cap, sharpness, share, variant
    )


def _write_gradient(
    tile: RowTile,
    student: ct.Array,
    teacher: ct.Array,
    row: Tile,
    row_sums: tuple[Tile, ...],
    grad: Tile,
    q_cap: Tile | None,
    p_cap: Tile | None,
    sharpness: Tile,
    share: Tile,
    variant: Variant,
) -> None:
    """For beta=0 it is `q - p`. Otherwise it is q's weight times `q * (log(q / m) - KL(q, m))`."""
    q_top, q_log_total, p_top, p_log_total, q_sum = row_sums
    scale = grad * (sharpness * LN_2)
    if variant.mixes:  # the last term keeps a teacher's NaN, which the clamp would hide
        scale = scale * (1 - share if variant.student_leads else share) + 0 * p_log_total
    for step in range(ct.num_tiles(student, 1, (1, tile.columns))):
        values = load_capped(student, (row, step), tile, q_cap)
        log_q = (values - q_top) * sharpness - q_log_total
        log_p = (load_capped(teacher, (row, step), tile, p_cap) - p_top) * sharpness - p_log_total
        if variant.student_leads and not variant.mixes:
            gradient = (exp2(log_q) - exp2(log_p)) * scale
        else:
            gradient = _weighted(log_q, _log_ratios(log_q, log_p, share, variant)[0] - q_sum) * (scale * LN_2)
        store_rows(student, (row, step), through_cap(gradient, values, q_cap))


def _log_ratios(log_q: Tile, log_p: Tile, share: Tile, variant: Variant) -> tuple[Tile, Tile]:
    """`log(q / m)` and `log(p / m)`, from `m / leading = 1 + share * (other / leading - 1)`.

    That keeps their relative precision however small the share is, which `log(m) - log(q)` would not.
    """
    gap = log_p - log_q if variant.student_leads else log_q - log_p
    lift = ct.zeros(gap.shape, ct.float32)
    if variant.mixes:
        gap = ct.minimum(ct.maximum(gap, -WIDEST_GAP), WIDEST_GAP)
        x = share * (exp2(gap) - 1)
        series = x * (LOG2_E + x * (-LOG2_E / 2 + x * (LOG2_E / 3 + x * (-LOG2_E / 4 + x * (LOG2_E / 5)))))
        lift = ct.where(ct.abs(x) < 1 / 16, series, ct.log2(1 + x))
    return (-lift, gap - lift) if variant.student_leads else (gap - lift, -lift)


def _weighted(logs: Tile, values: Tile) -> Tile:
    """A class that has no probability adds nothing, even if its value is not finite."""
    probabilities = exp2(logs)
    return ct.where(probabilities == 0, 0.0, probabilities * values)


def _extend_runs(maxima: Tile, totals: Tile, values: Tile, sharpness: Tile) -> tuple[Tile, Tile]:
    runs = values.reshape((1, values.shape[1] // RUN, RUN))
    new_maxima = ct.maximum(maxima, ct.max(runs, 2, keepdims=True))
    weights = exp2((runs - new_maxima) * sharpness)
    return new_maxima, totals * exp2((maxima - new_maxima) * sharpness) + ct.sum(weights, 2, keepdims=True)


def _merge_runs(maxima: Tile, totals: Tile, sharpness: Tile) -> tuple[Tile, Tile]:
    top = ct.max(maxima)
    return top, ct.log2(ct.sum(totals * exp2((maxima - top) * sharpness)))


def _launch(student: Tensor, *rest: Any) -> None:
    divergence_rows.launch(student.shape[0], configs.divergence(gpu_of(student)), student, *rest)


def _launch_gradients(student: Tensor, *rest: Any) -> None:
    divergence_gradients.launch(student.shape[0], configs.divergence_gradients(gpu_of(student)), student, *rest)


register(BACKEND, _launch, _launch_gradients, launch_sum)
