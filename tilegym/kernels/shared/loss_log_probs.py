"""Log-probabilities after a projection, over two launchers that work on rows of logits."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tilegym._losses import chunk_tokens, empty_log_probs
from tilegym.kernels.registration import KernelBackend
from tilegym.kernels.shared.constants import LOG2_E
from tilegym.kernels.shared.loss_chunks import Gradients, Head, add_within_product, by_classes, by_tokens
from tilegym.kernels.shared.rms_norm import SumRows


@dataclass(frozen=True)
class Variant:
    """What is compiled in."""

    softcapped: bool
    overwrites: bool  # the logits with their gradient


def register(
    backend: KernelBackend, launch_rows: Callable[..., None], launch_gradients: Callable[..., None], sum_rows: SumRows
) -> None:
    @backend.implements("fused_linear_log_probs", experimental=True)
    def fused_linear_log_probs(
        hidden: Tensor,
        weight: Tensor,
        target: Tensor,
        bias: Tensor | None,
        *,
        temperature: float,
        softcap: float | None,
        return_entropy: bool,
    ) -> Tensor | tuple[Tensor, Tensor]:
        x, chunk = hidden.reshape(target.numel(), weight.shape[1]), chunk_tokens(target.numel(), weight)
        inputs = (x, weight, bias, target.flatten(), chunk, temperature, softcap)
        log_probs, entropy, _, _ = log_probs_forward(False, return_entropy, *inputs)
        log_probs = log_probs.view(target.shape)
        return log_probs if entropy is None else (log_probs, entropy.view(target.shape))

    @backend.implements_training_op
    def log_probs_forward(
        with_slopes: bool,
        with_entropy: bool,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        chunk: int,
        temperature: float,
        softcap: float | None,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
        log_probs, entropy, sums = empty_log_probs(x, with_entropy)
        numbers = (softcap or 1.0, LOG2_E / temperature, Variant(softcap is not None, with_slopes))

        def on_logits(own: slice, logits: Tensor) -> None:
            launch_rows(
                logits, target[own], sums[own], log_probs[own], None if entropy is None else entropy[own], *numbers
            )

        slopes, _, _ = by_tokens([Head(x, weight, bias)], chunk, (with_slopes, False, False), on_logits, sum_rows)
        return log_probs, entropy, sums, slopes

    @backend.implements_training_op
    def log_probs_backward(
        wanted: list[bool],
        grad: Tensor,
        grad_entropy: Tensor | None,
        sums: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        chunk: int,
        temperature: float,
        softcap: float | None,
    ) -> Gradients:
        numbers = (softcap or 1.0, LOG2_E / temperature, Variant(softcap is not None, True))

        def on_logits(first_class: int, logits: Tensor) -> None:
            launch_gradients(logits, target, sums, grad, grad_entropy, first_class, *numbers)

        return by_classes([Head(x, weight, bias)], chunk, wanted, on_logits, sum_rows, add_within_product)
