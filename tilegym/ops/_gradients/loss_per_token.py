"""The gradients of the log-probabilities and of the divergence, whose results each bring a gradient of their own.

A token's result depends on its own row of x alone. So with a frozen head, the forward pass makes that row's *slopes*
while it has the logits, and the backward pass only scales them: no logits are computed twice. A head's gradient sums
over the tokens and has to wait for their gradients, so the backward pass then computes the logits again.
"""

from typing import Any

import torch
from torch import Tensor

from tilegym._layout import empty_if
from tilegym._losses import (
    IGNORED,
    chunk_tokens,
    divergence_chunk,
    empty_divergences,
    empty_log_probs,
    stop_at_wrong_targets,
)
from tilegym.backend.training import Choice, KernelFunction, Training, first_order, training_op

_HEAD = "Tensor x, Tensor weight, Tensor? bias, Tensor target, SymInt chunk, float temperature, float? softcap"
_HEADS = (
    "Tensor x, Tensor weight, Tensor teacher_x, Tensor teacher_weight, SymInt chunk, float beta, float temperature, "
    "float? student_softcap, float? teacher_softcap"
)


@training_op(f"(bool with_slopes, bool with_entropy, {_HEAD}) -> (Tensor, Tensor?, Tensor, Tensor?)")
def log_probs_forward(with_slopes: bool, with_entropy: bool, x: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    """The log-probabilities, the entropies, the rows' sums, and the slopes of the first."""
    return *empty_log_probs(x, with_entropy), empty_if(with_slopes, x)


@training_op(f"(bool[] wanted, Tensor grad, Tensor? grad_entropy, Tensor sums, {_HEAD}) -> (Tensor?, Tensor?, Tensor?)")
def log_probs_backward(
    wanted: list[bool], grad: Tensor, grad_entropy: Tensor | None, sums: Tensor, *inputs: Any
) -> tuple[Tensor | None, ...]:
    return tuple(map(empty_if, wanted, inputs))


@training_op(f"(bool with_slopes, {_HEADS}) -> (Tensor, Tensor, Tensor?)")
def divergence_forward(with_slopes: bool, x: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    """The divergences, the rows' sums, and the slopes."""
    return *empty_divergences(x), empty_if(with_slopes, x)


@training_op(f"(bool[] wanted, Tensor grad, Tensor sums, {_HEADS}) -> (Tensor?, Tensor?)")
def divergence_backward(wanted: list[bool], grad: Tensor, sums: Tensor, *inputs: Any) -> tuple[Tensor | None, ...]:
    return tuple(map(empty_if, wanted, inputs))


def _takes_slopes(x: Tensor, wanted: tuple[bool, ...]) -> bool:
    """fp16 slopes would underflow without the loss scale, which only the backward pass brings."""
    return not any(wanted[1:]) and x.dtype != torch.float16


def _scaled(slopes: Tensor, grad: Tensor) -> Tensor:
    return torch.mul(slopes, grad[:, None], out=torch.empty_like(slopes))  # with no fp32 copy


class LinearLogProbs(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any,
        choice: Choice,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        with_entropy: bool,
        numbers: tuple[Any, ...],
    ) -> tuple[Tensor, Tensor | None]:
        with_slopes, chunk = _takes_slopes(x, ctx.needs_input_grad[1:4]), chunk_tokens(x.shape[0], weight)
        log_probs, entropy, sums, slopes = log_probs_forward(
            choice, with_slopes, with_entropy, x, weight, bias, target, chunk, *numbers
        )
        ctx.save_for_backward(slopes, target, *(() if with_slopes and not with_entropy else (sums, x, weight, bias)))
        ctx.set_materialize_grads(False)  # an entropy that is only logged then costs the backward pass nothing
        ctx.choice, ctx.numbers = choice, numbers
        return log_probs, entropy

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        slopes, target, *saved = ctx.saved_tensors
        if grad is None:
            grad = target.new_zeros(target.shape, dtype=torch.float32)
        if slopes is not None and grad_entropy is None:
            return None, _scaled(slopes, grad.masked_fill(target == IGNORED, 0)), None, None, None, None, None
        # The weight's gradient now takes memory too, so the chunks are half as large as in the forward pass.
        wanted, chunk = list(ctx.needs_input_grad[1:4]), chunk_tokens(target.shape[0], saved[2], parts=6)
        gradients = log_probs_backward(ctx.choice, wanted, grad, grad_entropy, *saved, target, chunk, *ctx.numbers)
        return None, *gradients, None, None, None


class LinearDivergence(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any,
        choice: Choice,
        x: Tensor,
        weight: Tensor,
        teacher_x: Tensor,
        teacher_weight: Tensor,
        numbers: tuple[Any, ...],
    ) -> Tensor:
        heads, with_slopes = (x, weight, teacher_x, teacher_weight), _takes_slopes(x, ctx.needs_input_grad[1:3])
        divergences, sums, slopes = divergence_forward(choice, with_slopes, *heads, *numbers)
        ctx.save_for_backward(slopes, *(() if with_slopes else (sums, *heads)))
        ctx.choice, ctx.numbers = choice, numbers
        return divergences

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        slopes, *saved = ctx.saved_tensors
        if slopes is not None:
            return None, _scaled(slopes, grad), None, None, None, None
        gradients = divergence_backward(ctx.choice, list(ctx.needs_input_grad[1:3]), grad, *saved, *ctx.numbers)
        return None, *gradients, None, None, None


def _log_probs(
    choice: Choice,
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    *,
    temperature: float,
    softcap: float | None,
    return_entropy: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    stop_at_wrong_targets(target, weight.shape[0], IGNORED)
    x, numbers = hidden.reshape(target.numel(), hidden.shape[-1]), (temperature, softcap)
    log_probs, entropy = LinearLogProbs.apply(choice, x, weight, bias, target.flatten(), return_entropy, numbers)
    log_probs = log_probs.view(target.shape)
    return log_probs if entropy is None else (log_probs, entropy.view(target.shape))


def _divergence(
    choice: Choice,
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
    x, teacher_x = (hidden.unsqueeze(0).flatten(0, -2) for hidden in (student_hidden, teacher_hidden))
    numbers = (divergence_chunk(x.shape[0], student_weight), beta, temperature, student_softcap, teacher_softcap)
    divergences = LinearDivergence.apply(choice, x, student_weight, teacher_x, teacher_weight, numbers)
    return divergences.view(student_hidden.shape[:-1])


LOG_PROBS_TRAINING = Training(_log_probs, (log_probs_forward, log_probs_backward))
DIVERGENCE_TRAINING = Training(_divergence, (divergence_forward, divergence_backward))
