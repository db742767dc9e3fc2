from typing import Any

import torch
from torch import Tensor

from tilegym._layout import empty_if
from tilegym.backend.op import get_op
from tilegym.backend.training import Choice, Training, first_order, step

_GATED_ACTIVATION = get_op("gated_activation")
_SILU_AND_MUL = get_op("silu_and_mul")


@step("(Tensor grad, Tensor gate, Tensor? up, Tensor? out, str activation, bool[] wanted) -> (Tensor?, Tensor?)")
def activation_backward(grad: Tensor, gate: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    """The gradients of gate and up. An absent `up` is `out / activation(gate)`, or with no `out` either, 1."""
    return tuple(empty_if(flag, gate) for flag in rest[-1])


@step("(Tensor grad, Tensor input) -> Tensor")
def silu_and_mul_backward(grad: Tensor, input: Tensor) -> Tensor:
    return input.new_empty(input.shape)


class GatedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, choice: Choice, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.choice, ctx.activation = choice, activation
        return _GATED_ACTIVATION.forward(choice, gate, up, activation=activation)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = list(ctx.needs_input_grad[1:3])
        return None, *activation_backward(ctx.choice, grad, *ctx.saved_tensors, None, ctx.activation, wanted), None


class SiluAndMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, choice: Choice, input: Tensor) -> Tensor:
        ctx.save_for_backward(input)
        ctx.choice = choice
        return _SILU_AND_MUL.forward(choice, input, None)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, silu_and_mul_backward(ctx.choice, grad, *ctx.saved_tensors)


_GATED_ACTIVATION.training = Training(
    lambda choice, gate, up, activation: GatedActivation.apply(choice, gate, up, activation), (activation_backward,)
)
_SILU_AND_MUL.training = Training(lambda choice, input, out: SiluAndMul.apply(choice, input), (silu_and_mul_backward,))
