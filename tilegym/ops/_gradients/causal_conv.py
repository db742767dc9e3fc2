"""Only the inputs are kept. What went into the activation is computed again."""

from typing import Any

from torch import Tensor

from tilegym._layout import empty_channels_last, empty_if
from tilegym.backend.op import get_op
from tilegym.backend.training import Choice, KernelFunction, Training, first_order, training_op

_CONV = get_op("causal_conv1d")


@training_op(
    "(bool[] wanted, Tensor grad, Tensor x, Tensor weight, Tensor? bias, Tensor? initial_state, Tensor? seq_idx, "
    "str? activation) -> (Tensor?, Tensor?, Tensor?, Tensor?)"
)
def causal_conv_backward(wanted: list[bool], grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    return empty_channels_last(x) if wanted[0] else None, *map(empty_if, wanted[1:], rest[:3])


class CausalConv(KernelFunction):
    @staticmethod
    def forward(ctx: Any, choice: Choice, activation: str | None, *tensors: Tensor | None) -> Tensor:
        *arguments, initial_state, seq_idx = tensors
        ctx.save_for_backward(*tensors)
        ctx.choice, ctx.activation = choice, activation
        return _CONV.forward(choice, *arguments, activation=activation, initial_state=initial_state, seq_idx=seq_idx)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = list(ctx.needs_input_grad[2:6])
        return None, None, *causal_conv_backward(ctx.choice, wanted, grad, *ctx.saved_tensors, ctx.activation), None


def _train(
    choice: Choice, *arguments: Any, activation: str | None, initial_state: Tensor | None, seq_idx: Tensor | None
) -> Tensor:
    return CausalConv.apply(choice, activation, *arguments, initial_state, seq_idx)


CAUSAL_CONV1D_TRAINING = Training(_train, (causal_conv_backward,))
