"""The coefficients keep their products over the RMS. Sinkhorn keeps its input, and goes through its rounds again."""

from typing import Any

import torch
from torch import Tensor

from tilegym._layout import empty_if
from tilegym.backend.op import get_op
from tilegym.backend.training import Choice, KernelFunction, Training, first_order, training_op

_SINKHORN = get_op("mhc_sinkhorn")
_APPLY_RESIDUAL = get_op("mhc_apply_residual")
_SCALING = "Tensor alpha_pre, Tensor alpha_post, Tensor alpha_res, Tensor bias, int n"


@training_op(f"(Tensor x, Tensor w, {_SCALING}) -> (Tensor, Tensor, Tensor)")
def mhc_coefficients_forward(x: Tensor, w: Tensor, *scaling: Any) -> tuple[Tensor, Tensor, Tensor]:
    """y, the RMS, and `x @ w` over the RMS in fp32."""
    shape = (x.shape[0], w.shape[1])
    rms, normed = (x.new_empty(size, dtype=torch.float32) for size in ((x.shape[0], 1), shape))
    return scaling[3].new_empty(shape), rms, normed


@training_op(
    f"(bool[] wanted, Tensor grad, Tensor grad_rms, Tensor rms, Tensor normed, Tensor? x, Tensor w, {_SCALING}) "
    f"-> ({', '.join(['Tensor?'] * 6)})"
)
def mhc_coefficients_backward(wanted: list[bool], *arguments: Any) -> tuple[Tensor | None, ...]:
    """The gradients of x, w, the three alphas and the bias. Only the first two need x."""
    return tuple(map(empty_if, wanted, arguments[4:-1]))


@training_op("(Tensor grad, Tensor y, int n) -> Tensor")
def mhc_sinkhorn_backward(grad: Tensor, y: Tensor, n: int) -> Tensor:
    return y.new_empty(y.shape)


@training_op(
    "(bool[] wanted, ScalarType f_dtype, Tensor grad, Tensor? x, Tensor? f_out, Tensor y, int n) "
    "-> (Tensor?, Tensor?, Tensor?)"
)
def mhc_residual_backward(
    wanted: list[bool], f_dtype: torch.dtype, grad: Tensor, x: Tensor | None, f_out: Tensor | None, y: Tensor, n: int
) -> tuple[Tensor | None, ...]:
    """The gradients of x, f_out and y. Only y's needs the other two."""
    grad_f = grad.new_empty((grad.shape[0], grad.shape[1] // n), dtype=f_dtype) if wanted[1] else None
    return empty_if(wanted[0], grad), grad_f, empty_if(wanted[2], y)


class MhcCoefficients(KernelFunction):
    @staticmethod
    def forward(ctx: Any, choice: Choice, n: int, x: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
        y, rms, normed = mhc_coefficients_forward(choice, x, *parameters, n)
        wants_x, wants_w = ctx.needs_input_grad[2:4]
        ctx.save_for_backward(rms, normed, x if wants_x or wants_w else None, *parameters)
        ctx.choice, ctx.n = choice, n
        if not wants_x:
            ctx.mark_non_differentiable(rms)
        return y, rms

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted = list(ctx.needs_input_grad[2:])
        return None, None, *mhc_coefficients_backward(ctx.choice, wanted, *grads, *ctx.saved_tensors, ctx.n)


class MhcSinkhorn(KernelFunction):
    @staticmethod
    def forward(ctx: Any, choice: Choice, y: Tensor, n: int) -> Tensor:
        ctx.save_for_backward(y)
        ctx.choice, ctx.n = choice, n
        return _SINKHORN.forward(choice, y, n, inplace=False)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, mhc_sinkhorn_backward(ctx.choice, grad, *ctx.saved_tensors, ctx.n), None


class MhcResidual(KernelFunction):
    @staticmethod
    def forward(ctx: Any, choice: Choice, x: Tensor, f_out: Tensor, y: Tensor, n: int) -> Tensor:
        ctx.save_for_backward(*((x, f_out) if ctx.needs_input_grad[3] else (None, None)), y)
        ctx.choice, ctx.f_dtype, ctx.n = choice, f_out.dtype, n
        return _APPLY_RESIDUAL.forward(choice, x, f_out, y, n)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = list(ctx.needs_input_grad[1:4])
        return None, *mhc_residual_backward(ctx.choice, wanted, ctx.f_dtype, grad, *ctx.saved_tensors, ctx.n), None


def _coefficients(choice: Choice, x: Tensor, w: Tensor, n: int, *scaling: Any) -> tuple[Tensor, Tensor]:
    tensors = (each if isinstance(each, Tensor) else x.new_full((1,), each, dtype=torch.float32) for each in scaling)
    return MhcCoefficients.apply(choice, n, x, w, *tensors)


COEFFICIENTS_TRAINING = Training(_coefficients, (mhc_coefficients_forward, mhc_coefficients_backward))
SINKHORN_TRAINING = Training(lambda *args, inplace: MhcSinkhorn.apply(*args), (mhc_sinkhorn_backward,))
RESIDUAL_TRAINING = Training(MhcResidual.apply, (mhc_residual_backward,))
