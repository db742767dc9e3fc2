"""Cross entropy. A block streams one row of logits for its softmax's sums, and again, backwards, for its gradient.

The second pass starts with what the first left in the L2 cache. The fused loss makes both passes in one launch and
writes the gradient over the logits, so a chunk needs one buffer. Its matrix products are cuBLAS's.
"""

import math
from dataclasses import dataclass
from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym._layout import empty_if
from tilegym._losses import chunk_tokens, empty_statistics, reduce_losses
from tilegym.configs import cutile as configs
from tilegym.configs.cutile import RowTile
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import implements, implements_step
from tilegym.kernels.cutile.softmax import LOWEST, RUN, merge_runs, weigh_runs
from tilegym.kernels.cutile.sums import sum_into
from tilegym.kernels.cutile.tile_math import LOG2_E, Tile, cdiv, divide, exp2, load_rows, store_rows
from tilegym.kernels.devices import gpu_of


@dataclass(frozen=True)
class Variant:
    """What is compiled in."""

    softcapped: bool
    smoothed: bool
    overwrites: bool  # the logits with their gradient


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
        if not variant.softcapped:
            return values
        if logits.dtype == ct.float32:
            return softcap * ct.tanh(values / softcap)
        # The hardware's tanh errs by 5e-4 of the cap, which would show in an fp32 loss.
        return softcap - divide(2 * softcap, 1 + exp2(values * (2 * LOG2_E / softcap)))

    if losses is None:
        peak, log_total = ct.gather(sums, (row, 0)), ct.gather(sums, (row, 1))
    else:
        own = capped(ct.gather(logits, (row, own_column)).astype(ct.float32))
        runs = (1, tile.columns // RUN, 1)
        peaks, totals, all_logits = (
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
            new_peaks, weights = weigh_runs(values, peaks)
            totals = totals * exp2((peaks - new_peaks) * LOG2_E) + ct.sum(weights, 2, keepdims=True)
            peaks = new_peaks
        peak, total = merge_runs(peaks, totals)
        peak, log_total = peak.reshape(()), ct.log(total).reshape(())
        if variant.smoothed:
            own = (1 - smoothing) * own + smoothing * ct.sum(all_logits) / classes
        ct.scatter(losses, row, ct.where(is_ignored, 0.0, ct.where(is_valid, peak - own + log_total, math.nan)))
        ct.scatter(sums, (row, 0), peak)
        ct.scatter(sums, (row, 1), log_total)

    if scales is not None:
        out = logits if variant.overwrites else grad_logits
        scale = ct.where(is_valid, ct.gather(scales, row), math.nan)
        for back in range(steps):
            step = steps - 1 - back
            gradient = ct.zeros((1, tile.columns), ct.float32)
            if not is_ignored:
                values = capped(load_rows(logits, (row, step), tile))
                gradient = exp2((values - peak) * LOG2_E - log_total * LOG2_E)
                gradient = ct.where(columns(step) == own_column, gradient - (1 - smoothing), gradient)
                if variant.smoothed:
                    gradient -= smoothing / classes
                if variant.softcapped:
                    gradient *= 1 - values * values * (1 / (softcap * softcap))
                gradient *= scale
            store_rows(out, (row, step), gradient)


@Kernel
def scale_elements(first_block: int, tile: ct.Constant[RowTile], x: ct.Array, factor: ct.Array, blocks: int) -> None:
    scale = ct.gather(factor, 0)
    if scale != 1:
        for column in range(first_block + ct.bid(0), ct.num_tiles(x, 1, (1, tile.columns)), blocks):
            store_rows(x, (0, column), load_rows(x, (0, column), tile) * scale)


def _launch(
    logits: Tensor,
    target: Tensor,
    sums: Tensor,
    numbers: tuple[Any, ...],
    *,
    losses: Tensor | None = None,
    scales: Tensor | None = None,
    grad_logits: Tensor | None = None,
    part: tuple[int, int] | None = None,
) -> None:
    ignore_index, softcap, smoothing = numbers
    first_class, classes = part or (0, logits.shape[1])
    variant = Variant(softcap is not None, smoothing > 0, scales is not None and grad_logits is None)
    arrays = (logits, target, sums, losses, scales, grad_logits)
    rest = (first_class, classes, ignore_index, softcap or 1.0, smoothing, variant)
    cross_entropy_rows.launch(logits.shape[0], configs.cross_entropy(logits.shape[1]), *arrays, *rest)


@implements("cross_entropy")
def cross_entropy(
    logits: Tensor, target: Tensor, *, ignore_index: int, reduction: str, softcap: float | None, label_smoothing: float
) -> Tensor:
    rows = logits.reshape(target.numel(), logits.shape[-1])
    losses, _ = cross_entropy_forward(rows, target.flatten(), ignore_index, softcap, label_smoothing)
    return reduce_losses(losses, target, ignore_index, reduction)


@implements_step
def cross_entropy_forward(logits: Tensor, target: Tensor, *numbers: Any) -> tuple[Tensor, Tensor]:
    losses, sums = empty_statistics(logits)
    _launch(logits, target, sums, numbers, losses=losses)
    return losses, sums


@implements_step
def cross_entropy_backward(grad: Tensor, sums: Tensor, logits: Tensor, target: Tensor, *numbers: Any) -> Tensor:
    grad_logits = logits.new_empty(logits.shape)
    _launch(logits, target, sums, numbers, scales=grad, grad_logits=grad_logits)
    return grad_logits


@implements("fused_linear_cross_entropy")
def fused_linear_cross_entropy(
    hidden_states: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    chunk_size: int | None,
    reduction: str,
    *,
    softcap: float | None,
    label_smoothing: float,
) -> Tensor:
    x, chunk = hidden_states.reshape(target.numel(), weight.shape[1]), chunk_tokens(target.numel(), weight, chunk_size)
    numbers = (ignore_index, softcap, label_smoothing)
    losses = linear_loss_forward([False] * 3, None, x, weight, bias, target.flatten(), chunk, *numbers)[0]
    return reduce_losses(losses, target, ignore_index, reduction)


@implements_step
def linear_loss_forward(
    wanted: list[bool],
    scale: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    chunk: int,
    *numbers: Any,
) -> tuple[Any, ...]:
    """By chunks of tokens."""
    tokens, classes = x.shape[0], weight.shape[0]
    (losses, sums), (grad_x, grad_weight, grad_bias) = empty_statistics(x), map(empty_if, wanted, (x, weight, bias))
    bias_parts = None if grad_bias is None else sums.new_empty((cdiv(tokens, chunk), classes))
    buffer = _logits_buffer(x, min(chunk, tokens), classes)
    for index, start in enumerate(range(0, tokens, chunk)):
        own = slice(start, start + chunk)
        logits = _project(x[own], weight, bias, buffer)
        scales = None if scale is None else scale.expand(logits.shape[0])
        _launch(logits, target[own], sums[own], numbers, losses=losses[own], scales=scales)
        if grad_x is not None:
            torch.mm(logits, weight, out=grad_x[own])
        if grad_weight is not None:
            grad_weight.addmm_(logits.T, x[own], beta=min(index, 1))
        if bias_parts is not None:
            sum_into(bias_parts[index], logits)
    if grad_weight is not None and tokens == 0:
        grad_weight.zero_()
    if grad_bias is not None and bias_parts is not None:
        sum_into(grad_bias, bias_parts)
    return losses, sums, grad_x, grad_weight, grad_bias


@implements_step
def linear_loss_backward(
    wanted: list[bool],
    grad: Tensor,
    sums: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    chunk: int,
    *numbers: Any,
) -> tuple[Tensor | None, ...]:
    """By chunks of the vocabulary, with as many logits each. Only x's gradient is then a sum, and it is small."""
    tokens, classes = x.shape[0], weight.shape[0]
    grad_weight, grad_bias = empty_if(wanted[1], weight), empty_if(wanted[2], bias)
    grad_x = sums.new_zeros(x.shape) if wanted[0] else None
    width = 16 * cdiv(classes * min(chunk, tokens) // max(tokens, 1) or 1, 16)
    buffer = _logits_buffer(x, tokens, width)
    for start in range(0, classes, width):
        own = slice(start, start + width)
        logits = _project(x, weight[own], None if bias is None else bias[own], buffer)
        _launch(logits, target, sums, numbers, scales=grad, part=(start, classes))
        if grad_x is not None:
            grad_x += logits @ weight[own]
        if grad_weight is not None:
            torch.mm(logits.T, x, out=grad_weight[own])
        if grad_bias is not None:
            sum_into(grad_bias[own], logits)
    return None if grad_x is None else grad_x.to(x.dtype), grad_weight, grad_bias


@implements_step
def scale_in_place(x: Tensor, factor: Tensor) -> None:
    tile = configs.SCALING
    blocks = min(cdiv(x.numel(), tile.columns), tile.resident_blocks(gpu_of(x)))
    scale_elements.launch(blocks, tile, x.view(1, x.numel()), factor.reshape(1), blocks)


def _logits_buffer(x: Tensor, rows: int, columns: int) -> Tensor:
    """Its rows start on 16-byte boundaries whatever the vocabulary, which cuBLAS's fast kernels need."""
    return x.new_empty((rows, 8 * cdiv(columns, 8)))


def _project(x: Tensor, weight: Tensor, bias: Tensor | None, buffer: Tensor) -> Tensor:
    out = buffer[: x.shape[0], : weight.shape[0]]
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)
