import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tilegym._losses import IGNORED, MAX_ROUNDINGS, chunk_tokens, divergence_chunk, reduce_losses, stop_at_wrong_targets
from tilegym._torch_internals import is_transformed
from tilegym.backend.implementation import needs_gradient
from tilegym.kernels.pytorch.common import can_check_values, reference, widened


@reference
def cross_entropy(
    logits: Tensor, target: Tensor, *, ignore_index: int, reduction: str, softcap: float | None, label_smoothing: float
) -> Tensor:
    classes, flat = logits.shape[-1], target.flatten().long()
    rows = _capped(logits.reshape(flat.shape[0], classes), softcap)
    if can_check_values(flat):
        stop_at_wrong_targets(flat, classes, ignore_index)
    is_wrong = (flat != ignore_index) & ((flat < 0) | (flat >= classes))
    # torch stops at a target out of range, which on a GPU ends the CUDA context. Only training is worth that.
    trains = needs_gradient(logits)
    safe = flat if trains else torch.where(is_wrong, 1 if ignore_index == 0 and classes > 1 else 0, flat)
    losses = F.cross_entropy(rows, safe, ignore_index=ignore_index, reduction="none", label_smoothing=label_smoothing)
    return reduce_losses(losses * torch.where(is_wrong, math.nan, 1.0), target, ignore_index, reduction)


@reference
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
    rows, flat = hidden_states.reshape(target.numel(), hidden_states.shape[-1]), target.flatten()
    options: dict[str, Any] = {"ignore_index": ignore_index, "softcap": softcap, "label_smoothing": label_smoothing}

    def losses_of(logits: Tensor, target: Tensor) -> tuple[Tensor]:
        return (cross_entropy(logits, target, reduction="none", **options),)

    (losses,) = _by_chunks(losses_of, chunk_tokens(flat.shape[0], weight, chunk_size), rows, weight, bias, flat)
    return reduce_losses(losses, target, ignore_index, reduction)


@reference
def fused_linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    *,
    temperature: float,
    softcap: float | None,
    return_entropy: bool,
) -> Tensor | tuple[Tensor, ...]:
    rows, flat = hidden.reshape(target.numel(), hidden.shape[-1]), target.flatten()

    def results_of(logits: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        scores = _capped(logits, softcap) / temperature
        losses = cross_entropy(scores, target, ignore_index=IGNORED, reduction="none", softcap=None, label_smoothing=0)
        if not return_entropy:
            return (0 - losses,)  # which is never -0
        logs = scores.log_softmax(1)
        return 0 - losses, 0 - _expectation(logs, logs)

    results = _by_chunks(results_of, chunk_tokens(flat.shape[0], weight), rows, weight, bias, flat)
    return tuple(x.view(target.shape) for x in results) if return_entropy else results[0].view(target.shape)


@reference
def fused_linear_divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    beta: float,
    temperature: float,
    student_softcap: float | None,
    teacher_softcap: float | None,
) -> Tensor:
    rows, teacher_rows = (hidden.unsqueeze(0).flatten(0, -2) for hidden in (student_hidden, teacher_hidden))

    def divergences_of(logits: Tensor, teacher_rows: Tensor) -> tuple[Tensor]:
        student = (_capped(logits, student_softcap) / temperature).log_softmax(1)
        teacher = (_capped(F.linear(teacher_rows, teacher_weight), teacher_softcap) / temperature).log_softmax(1)
        return (_divergence(student, teacher, beta) if beta <= 0.5 else _divergence(teacher, student, 1 - beta),)

    chunk = divergence_chunk(rows.shape[0], student_weight)
    (divergences,) = _by_chunks(divergences_of, chunk, rows, student_weight, None, teacher_rows)
    return divergences.view(student_hidden.shape[:-1])


def _divergence(leading: Tensor, other: Tensor, share: float) -> Tensor:
    """Between two log-softmaxes, of which the second has that `share` of the mixture m."""
    gap = other - leading
    if share == 0:
        return _expectation(other, gap)
    gap = gap.masked_fill(other.isneginf() & leading.isneginf(), 0).clamp(-80, 80)  # or its exponential overflows
    lift = torch.log1p(share * torch.expm1(gap))  # log(m / leading), precise however small the share is
    return share * _expectation(other, gap - lift) - (1 - share) * _expectation(leading, lift)


def _expectation(logs: Tensor, values: Tensor) -> Tensor:
    """A class that has no probability adds nothing, even if its value is not finite."""
    probabilities = logs.exp()
    return (probabilities * values.masked_fill(probabilities == 0, 0)).sum(1)


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    return widened(logits) if softcap is None else softcap * torch.tanh(widened(logits) / softcap)


def _by_chunks(
    results_of: Callable[[Tensor, Tensor], tuple[Tensor, ...]],
    chunk: int,
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    extra: Tensor,
) -> tuple[Tensor, ...]:
    """`results_of(logits, extra)`, for a chunk of the rows at a time. The backward pass computes each chunk again."""

    def run(rows: Tensor, extra: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        return results_of(F.linear(rows, weight.to(rows.dtype), None if bias is None else bias.to(rows.dtype)), extra)

    if rows.shape[0] <= chunk:
        return run(rows, extra, weight, bias)
    if rows.shape[0] > MAX_ROUNDINGS * chunk and needs_gradient(weight, bias):  # autograd then sums the chunks in fp32
        weight, bias = widened(weight), None if bias is None else widened(bias)
    recomputes = needs_gradient(rows, weight, bias) and not is_transformed()  # torch.func has no checkpoints
    results = [
        checkpoint(run, *part, weight, bias, use_reentrant=False) if recomputes else run(*part, weight, bias)
        for part in zip(rows.split(chunk), extra.split(chunk), strict=True)
    ]
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))
