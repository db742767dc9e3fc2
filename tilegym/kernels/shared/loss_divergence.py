"""The divergence between two heads, over two launchers that work on pairs of rows of logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilegym._losses import divergence_chunk, empty_divergences
from tilegym.kernels.registration import KernelBackend
from tilegym.kernels.shared.constants import LOG2_E
from tilegym.kernels.shared.loss_chunks import Head, add_within_product, by_classes, by_tokens
from tilegym.kernels.shared.rms_norm import SumRows


@dataclass(frozen=True)
class Variant:
    """What is compiled in."""

    student_softcapped: bool
    teacher_softcapped: bool
    mixes: bool  # beta is neither 0 nor 1
    student_leads: bool  # it has the larger share of the mixture, which for beta=0 is the student itself
    overwrites: bool  # the student's logits with their gradient


def _numbers(
    overwrites: bool, beta: float, temperature: float, student_softcap: float | None, teacher_softcap: float | None
) -> tuple[Any, ...]:
    """The kernels' last arguments. The smaller share is taken here, as fp32 cannot tell a beta near 1 from 1."""
    variant = Variant(student_softcap is not None, teacher_softcap is not None, 0 < beta < 1, beta <= 0.5, overwrites)
    return student_softcap or 1.0, teacher_softcap or 1.0, LOG2_E / temperature, min(beta, 1 - beta), variant


def register(
    backend: KernelBackend, launch_rows: Callable[..., None], launch_gradients: Callable[..., None], sum_rows: SumRows
) -> None:
    @backend.implements("fused_linear_divergence", experimental=True)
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
        x, teacher_x = (hidden.unsqueeze(0).flatten(0, -2) for hidden in (student_hidden, teacher_hidden))
        heads, chunk = (x, student_weight, teacher_x, teacher_weight), divergence_chunk(x.shape[0], student_weight)
        divergences = divergence_forward(False, *heads, chunk, beta, temperature, student_softcap, teacher_softcap)[0]
        return divergences.view(student_hidden.shape[:-1])

    @backend.implements_training_op
    def divergence_forward(
        with_slopes: bool, x: Tensor, weight: Tensor, teacher_x: Tensor, teacher_weight: Tensor, chunk: int, *rest: Any
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        (divergences, sums), numbers = empty_divergences(x), _numbers(with_slopes, *rest)

        def on_logits(own: slice, student: Tensor, teacher: Tensor) -> None:
            launch_rows(student, teacher, sums[own], divergences[own], *numbers)

        heads = [Head(x, weight), Head(teacher_x, teacher_weight)]
        return divergences, sums, by_tokens(heads, chunk, (with_slopes, False, False), on_logits, sum_rows)[0]

    @backend.implements_training_op
    def divergence_backward(
        wanted: list[bool],
        grad: Tensor,
        sums: Tensor,
        x: Tensor,
        weight: Tensor,
        teacher_x: Tensor,
        teacher_weight: Tensor,
        chunk: int,
        *rest: Any,
    ) -> tuple[Tensor | None, ...]:
        numbers = _numbers(True, *rest)

        def on_logits(_: int, student: Tensor, teacher: Tensor) -> None:
            launch_gradients(student, teacher, sums, grad, *numbers)

        heads = [Head(x, weight), Head(teacher_x, teacher_weight)]
        return by_classes(heads, chunk, (*wanted, False), on_logits, sum_rows, add_within_product)[:2]
