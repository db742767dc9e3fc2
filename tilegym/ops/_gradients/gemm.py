"""The gradients of a product are products, for the backend's `matmul`, or under "auto" for cuBLAS where that yields.

Ahead of an activation, the forward kernel also writes what it was about to activate.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tilegym.backend.op import get_op
from tilegym.backend.training import Choice, Training, first_order, step
from tilegym.ops._gradients.activation import activation_backward
from tilegym.ops._gradients.norm import bias_backward

_MATMUL = get_op("matmul")
_LINEAR = get_op("linear")
_GATED_LINEAR = get_op("gated_linear")
_GATED_MLP = get_op("gated_mlp")
_GATED_ACTIVATION = get_op("gated_activation")


@step(
    "(Tensor x, Tensor weight, Tensor? up_weight, Tensor? bias, Tensor? residual, str activation) -> (Tensor, Tensor)"
)
def projection_forward(x: Tensor, weight: Tensor, up_weight: Tensor | None, *_: Any) -> tuple[Tensor, Tensor]:
    """The result, and `[1 or 2,M,N]`: the product with `weight`, bias included, and the one with `up_weight`."""
    products = (1 if up_weight is None else 2, math.prod(x.shape[:-1]), weight.shape[0])
    return x.new_empty((*x.shape[:-1], weight.shape[0])), x.new_empty(products)


class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, choice: Choice, a: Tensor, b: Tensor) -> Tensor:
        _, wants_a, wants_b = ctx.needs_input_grad
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None)
        ctx.choice = choice
        return _MATMUL.forward(choice, a, b, False, False)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        grad_a = None if b is None else _product(ctx.choice, grad, b.T)
        return None, grad_a, None if a is None else _product(ctx.choice, a.T, grad)


class Linear(torch.autograd.Function):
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
            out, products = projection_forward(choice, x, weight, None, bias, residual, activation)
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
        rows = _rows(grad)
        if products is not None:
            rows, _, _ = activation_backward(ctx.choice, rows, products[0], None, ctx.activation, [True, False, False])
        return (
            None,
            _product(ctx.choice, rows, weight).view(ctx.shape) if wants_x else None,
            _product(ctx.choice, rows.T, _rows(x)) if wants_weight else None,
            bias_backward(ctx.choice, rows, bias) if wants_bias else None,
            grad if wants_residual else None,
            None,
        )


class GatedMlp(torch.autograd.Function):
    """With no `down_weight`, it is `gated_linear`. With one, the gated rows are not kept but computed again."""

    @staticmethod
    def forward(
        ctx: Any,
        choice: Choice,
        x: Tensor,
        gate_weight: Tensor,
        up_weight: Tensor,
        down_weight: Tensor | None,
        activation: str,
    ) -> Tensor:
        gated, products = projection_forward(choice, x, gate_weight, up_weight, None, None, activation)
        ctx.save_for_backward(
            x if any(ctx.needs_input_grad[2:4]) else None, gate_weight, up_weight, down_weight, products
        )
        ctx.choice, ctx.activation, ctx.shape = choice, activation, x.shape
        if down_weight is None:
            return gated
        out = _product(choice, _rows(gated), down_weight.T)
        return out.view(*x.shape[:-1], out.shape[1]).detach()  # autograd forbids writing to a view that we return

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate_weight, up_weight, down_weight, (gate, up) = ctx.saved_tensors
        _, wants_x, wants_gate, wants_up, wants_down, _ = ctx.needs_input_grad
        choice, grad, wanted = ctx.choice, _rows(grad), [wants_x or wants_gate, wants_x or wants_up, wants_down]
        if not any(wanted[:2]):
            gated = _GATED_ACTIVATION.forward(choice, gate, up, activation=ctx.activation)
            return None, None, None, None, _product(choice, grad.T, gated), None
        grad_gated = grad if down_weight is None else _product(choice, grad, down_weight)
        grad_gate, grad_up, gated = activation_backward(choice, grad_gated, gate, up, ctx.activation, wanted)
        grad_down = _product(choice, grad.T, gated) if wants_down else None
        del grad_gated, gated
        grad_x = None
        if wants_x:
            grad_x = _product(choice, grad_up, up_weight, _product(choice, grad_gate, gate_weight)).view(ctx.shape)
        grad_gate_weight = _product(choice, grad_gate.T, _rows(x)) if wants_gate else None
        grad_up_weight = _product(choice, grad_up.T, _rows(x)) if wants_up else None
        return None, grad_x, grad_gate_weight, grad_up_weight, grad_down, None


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _product(choice: Choice, a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """`a @ b`, plus `total`, which it may overwrite."""
    yields = _MATMUL.implementations[choice.backend].yields
    if choice.is_auto and yields is not None and yields(a, b, False, False):
        return torch.mm(a, b) if total is None else total.addmm_(a, b)
    if total is None:
        return _MATMUL.forward(choice, a, b, False, False)
    return _LINEAR.forward(choice, a, b.T, None, activation=None, residual=total)


def _matmul(choice: Choice, a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Tensor:
    return Matmul.apply(choice, a.T if trans_a else a, b.T if trans_b else b)


_STEPS = (projection_forward, activation_backward, bias_backward)

_MATMUL.training = Training(_matmul, ())
_LINEAR.training = Training(lambda *args, activation, residual: Linear.apply(*args, residual, activation), _STEPS)
_GATED_LINEAR.training = Training(lambda *args, activation: GatedMlp.apply(*args, None, activation), _STEPS)
_GATED_MLP.training = Training(lambda *args, activation: GatedMlp.apply(*args, activation), _STEPS)
