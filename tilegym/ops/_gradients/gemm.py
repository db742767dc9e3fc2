"""The gradients of a product are products, for the backend's `matmul`, or under "auto" for cuBLAS where that defers.

Ahead of an activation, the forward kernel also writes what it was about to activate. A gated product need not write
`up` as well: that is its result over `activation(gate)`, and a float keeps its relative precision through a multiply
and a divide. The next layer keeps the result anyway, so an MLP holds two wide tensors and not three.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tilegym.backend.op import Op, get_op
from tilegym.backend.training import Choice, KernelFunction, Training, first_order, training_op
from tilegym.ops._gradients.activation import activation_backward
from tilegym.ops._gradients.rms_norm import bias_backward

_MATMUL = get_op("matmul")
_BMM = get_op("bmm")
_LINEAR = get_op("linear")
_GATED_LINEAR = get_op("gated_linear")


@training_op(
    "(Tensor x, Tensor weight, Tensor? up_weight, Tensor? bias, Tensor? residual, str activation, bool keeps_up) "
    "-> (Tensor, Tensor, Tensor?)"
)
def projection_forward(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    """The result, the product with `weight` plus the bias, and the product with `up_weight` if that is to be kept.

    If it is not, a gate of zero is moved to 2^-60, so that the result still holds `up`.
    """
    return tuple(x.new_empty((*x.shape[:-1], weight.shape[0])) if flag else None for flag in (True, True, rest[-1]))


@training_op(
    "(Tensor x, Tensor gate_weight, Tensor up_weight, Tensor gate_shrunk, Tensor gate_lora, Tensor up_shrunk, "
    "Tensor up_lora, str activation, bool[] keeps) -> (Tensor, Tensor?, Tensor?)"
)
def adapted_gate_forward(x: Tensor, gate_weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    """`projection_forward` of a gate, with `shrunk @ lora.T` added to each of the two products."""
    return tuple(x.new_empty((*x.shape[:-1], len(gate_weight))) if flag else None for flag in (True, *rest[-1]))


def keeps_up(dtype: torch.dtype, activation: str) -> bool:
    """fp16's range is too narrow for a product with a tiny gate, and ReLU's slope would change with the gate's move."""
    return dtype == torch.float16 or activation == "relu"


class Matmul(KernelFunction):
    """Of two matrices, or of two batches of them."""

    @staticmethod
    def forward(ctx: Any, choice: Choice, a: Tensor, b: Tensor) -> Tensor:
        _, wants_a, wants_b = ctx.needs_input_grad
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None)
        ctx.choice = choice
        return _op_for(a).forward(choice, a, b, False, False)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        grad_a = None if b is None else _product(ctx.choice, grad, b.mT)
        return None, grad_a, None if a is None else _product(ctx.choice, a.mT, grad)


class Linear(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any,
        choice: Choice,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        activation: str | None,
    ) -> Tensor:
        if activation is not None and any(ctx.needs_input_grad[1:4]):
            out, products, _ = projection_forward(choice, x, weight, None, bias, residual, activation, False)
        else:
            out, products = _LINEAR.forward(choice, x, weight, bias, activation=activation, residual=residual), None
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight, bias, products)
        ctx.choice, ctx.activation, ctx.shape = choice, activation, x.shape
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, products = ctx.saved_tensors
        _, wants_x, wants_weight, wants_bias, wants_residual, _ = ctx.needs_input_grad
        through = grad
        if products is not None:
            through, _ = activation_backward(ctx.choice, grad, products, None, None, ctx.activation, [True, False])
        rows = _rows(through)
        return (
            None,
            _product(ctx.choice, rows, weight).view(ctx.shape) if wants_x else None,
            _product(ctx.choice, rows.T, _rows(x)) if wants_weight else None,
            bias_backward(ctx.choice, rows, bias) if wants_bias else None,
            grad if wants_residual else None,
            None,
        )


class GatedLinear(KernelFunction):
    @staticmethod
    def forward(ctx: Any, choice: Choice, x: Tensor, gate_weight: Tensor, up_weight: Tensor, activation: str) -> Tensor:
        keeps = keeps_up(x.dtype, activation)
        out, gate, up = projection_forward(choice, x, gate_weight, up_weight, None, None, activation, keeps)
        kept = (gate, up, None if keeps else out)
        ctx.save_for_backward(x if any(ctx.needs_input_grad[2:4]) else None, gate_weight, up_weight, *kept)
        ctx.choice, ctx.activation, ctx.shape = choice, activation, x.shape
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate_weight, up_weight, gate, up, out = ctx.saved_tensors
        choice, (_, wants_x, wants_gate, wants_up, _) = ctx.choice, ctx.needs_input_grad
        wanted, grad_x = [wants_x or wants_gate, wants_x or wants_up], None
        gradients = activation_backward(choice, grad, gate, up, out, ctx.activation, wanted)
        x, grad_gate, grad_up = map(_rows, (x, *gradients))
        if wants_x:
            grad_x = _product(choice, grad_up, up_weight, _product(choice, grad_gate, gate_weight)).view(ctx.shape)
        grad_gate_weight = _product(choice, grad_gate.T, x) if wants_gate else None
        return None, grad_x, grad_gate_weight, _product(choice, grad_up.T, x) if wants_up else None, None


def _rows(x: Any) -> Any:
    return None if x is None else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _op_for(a: Tensor) -> Op:
    return _MATMUL if a.ndim == 2 else _BMM


def _product(choice: Choice, a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """`a @ b`, plus `total`, which it may overwrite."""
    defers = _op_for(a).implementations[choice.backend].defers
    if choice.is_auto and defers is not None and defers(a, b, False, False):
        return a @ b if total is None else total.addmm_(a, b)
    if total is None:
        return _op_for(a).forward(choice, a, b, False, False)
    return _LINEAR.forward(choice, a, b.T, None, activation=None, residual=total)


def _matmul(choice: Choice, a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Tensor:
    return Matmul.apply(choice, a.mT if trans_a else a, b.mT if trans_b else b)


_TRAINING_OPS = (projection_forward, activation_backward, bias_backward)

MATMUL_TRAINING = Training(_matmul, ())
LINEAR_TRAINING = Training(lambda *args, activation, residual: Linear.apply(*args, residual, activation), _TRAINING_OPS)
GATED_LINEAR_TRAINING = Training(lambda *args, activation: GatedLinear.apply(*args, activation), _TRAINING_OPS)
