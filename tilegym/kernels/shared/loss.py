"""The cross entropy, alone and after a projection, over one launcher that works on rows of logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilegym._losses import chunk_tokens, empty_statistics, reduce_losses
from tilegym.kernels.registration import KernelBackend
from tilegym.kernels.shared.loss_chunks import Gradients, Head, add_after_product, by_classes, by_tokens
from tilegym.kernels.shared.rms_norm import SumRows


@dataclass(frozen=True)
class Variant:
    """What is compiled in."""

    softcapped: bool
    smoothed: bool
    overwrites: bool  # the logits with their gradient


def register(backend: KernelBackend, launch_rows: Callable[..., None], sum_rows: SumRows) -> None:
    def launch(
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
        launch_rows(*arrays, first_class, classes, ignore_index, softcap or 1.0, smoothing, variant)

    @backend.implements("cross_entropy")
    def cross_entropy(
        logits: Tensor,
        target: Tensor,
        *,
        ignore_index: int,
        reduction: str,
        softcap: float | None,
        label_smoothing: float,
    ) -> Tensor:
        rows = logits.reshape(target.numel(), logits.shape[-1])
        losses, _ = cross_entropy_forward(rows, target.flatten(), ignore_index, softcap, label_smoothing)
        return reduce_losses(losses, target, ignore_index, reduction)

    @backend.implements_training_op
    def cross_entropy_forward(logits: Tensor, target: Tensor, *numbers: Any) -> tuple[Tensor, Tensor]:
        losses, sums = empty_statistics(logits)
        launch(logits, target, sums, numbers, losses=losses)
        return losses, sums

    @backend.implements_training_op
    def cross_entropy_backward(grad: Tensor, sums: Tensor, logits: Tensor, target: Tensor, *numbers: Any) -> Tensor:
        grad_logits = logits.new_empty(logits.shape)
        launch(logits, target, sums, numbers, scales=grad, grad_logits=grad_logits)
        return grad_logits

    @backend.implements("fused_linear_cross_entropy")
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
        x, chunk = (
            hidden_states.reshape(target.numel(), weight.shape[1]),
            chunk_tokens(target.numel(), weight, chunk_size),
        )
        numbers = (ignore_index, softcap, label_smoothing)
        losses = linear_loss_forward([False] * 3, None, x, weight, bias, target.flatten(), chunk, *numbers)[0]
        return reduce_losses(losses, target, ignore_index, reduction)

    @backend.implements_training_op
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
        losses, sums = empty_statistics(x)

        def on_logits(own: slice, logits: Tensor) -> None:
            scales = None if scale is None else scale.expand(logits.shape[0])
            launch(logits, target[own], sums[own], numbers, losses=losses[own], scales=scales)

        return losses, sums, *by_tokens([Head(x, weight, bias)], chunk, wanted, on_logits, sum_rows)

    @backend.implements_training_op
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
    ) -> Gradients:
        def on_logits(first_class: int, logits: Tensor) -> None:
            launch(logits, target, sums, numbers, scales=grad, part=(first_class, weight.shape[0]))

        return by_classes([Head(x, weight, bias)], chunk, wanted, on_logits, sum_rows, add_after_product)
