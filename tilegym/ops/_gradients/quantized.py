"""The gradients of a product with a frozen, quantised weight. Neither x nor an unpacked weight is kept for them.

That of x is `grad @ weight`. It is an op of its own, though no public one, as a kernel may decline it or defer: each
pass then unpacks the weight into scratch memory, or not, by itself.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tilegym._quantized import FLAT_SCHEMA, QuantizedWeight
from tilegym._torch_internals import is_graph_retained, is_transformed
from tilegym.backend.dispatcher import built_in
from tilegym.backend.implementation import REFERENCE, Options, needs_gradient
from tilegym.backend.op import get_op
from tilegym.backend.recording import forbid_plan
from tilegym.backend.selector import AUTO
from tilegym.backend.training import Choice, KernelFunction, Training
from tilegym.ops._quantized_unpacking import WEIGHTS, goes_to_cuda, linear_in_parts, transposed_in_parts

_LINEAR = get_op("quantized_linear")
_INPUT_GRADIENT = get_op("quantized_input_gradient")


@built_in(
    _INPUT_GRADIENT,
    f"Tensor grad, Tensor?[] weight, Tensor? total, {FLAT_SCHEMA}",
    lambda grad, weight, total: grad.new_empty((grad.shape[0], weight.in_features)),
    records=WEIGHTS,
)
def quantized_input_gradient(
    grad: Tensor, weight: QuantizedWeight, total: Tensor | None, *, backend: str | None = None
) -> Tensor:
    """`total + grad @ dequantize(weight)`, for `grad` `[M,N]` and a `total` `[M,K]` of its dtype."""
    return _INPUT_GRADIENT(backend, (grad, weight, total), {})


def gradient_stays_packed(grad: Tensor, weight: QuantizedWeight, backend: str | None) -> bool:
    return goes_to_cuda(_INPUT_GRADIENT, backend, (grad, weight, None), {})


def unpacked_linear(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, residual: Tensor | None, backend: str | None
) -> Tensor:
    if not needs_gradient(x, bias, residual) or needs_gradient(weight) or is_transformed():
        return linear_in_parts(x, weight, bias, residual, backend)
    if torch.compiler.is_compiling():  # which cannot trace the ops' checks in a backward pass
        return checkpoint(linear_in_parts, x, weight, bias, residual, backend, use_reentrant=False)
    forbid_plan("its backward pass is no kernel's")
    return _UnpackedLinear.apply(backend, x, bias, residual, weight)


class _UnpackedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str | None, x: Tensor, bias: Tensor | None, residual: Tensor | None, weight: QuantizedWeight
    ) -> Tensor:
        ctx.weight, ctx.backend = weight, backend
        # With a bias `F.linear` returns a view, which autograd would forbid the caller to change in place.
        return linear_in_parts(x, weight, bias, residual, backend).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, grad), None


class _PackedLinear(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any,
        choice: Choice,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        weight: QuantizedWeight,
        inputs: Options,
    ) -> Tensor:
        ctx.weight, ctx.backend = weight, AUTO if choice.is_auto else choice.backend
        return _LINEAR.forward(choice, x, weight, bias, residual=residual, **inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_gradients(ctx, grad), None, None


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Of x, the bias and the residual."""
    weight, (wants_x, wants_bias, wants_residual) = ctx.weight, ctx.needs_input_grad[1:4]
    if weight is None:
        raise RuntimeError("to run backward through the graph a second time, pass retain_graph=True the first time")
    if not is_graph_retained():  # or a spent loss would hold the model
        ctx.weight = None
    rows, grad_x = grad.unsqueeze(0).flatten(0, -2), None
    if wants_x:
        if gradient_stays_packed(rows, weight, ctx.backend):
            grad_x = quantized_input_gradient(rows, weight, None, backend=ctx.backend)
        else:
            grad_x = transposed_in_parts(rows, weight, ctx.backend)
        grad_x = grad_x.view(*grad.shape[:-1], weight.in_features)
    return grad_x, rows.sum(0) if wants_bias else None, grad if wants_residual else None


def _linear(
    choice: Choice, x: Tensor, weight: QuantizedWeight, bias: Tensor | None, *, residual: Tensor | None, **inputs: Any
) -> Tensor:
    return _PackedLinear.apply(choice, x, bias, residual, weight, inputs)


def _declines(x: Tensor, weight: QuantizedWeight, *_: Any, norm_weight: Tensor | None, **__: Any) -> str | None:
    if needs_gradient(weight):
        return "it has no gradients for a weight's scales"
    return "it has no gradients through a norm" if norm_weight is not None and needs_gradient(x, norm_weight) else None


class _WithInputGradient(Training):
    def has_kernels_on(self, backend: str) -> bool:
        return backend != REFERENCE and backend in _INPUT_GRADIENT.implementations


LINEAR_TRAINING = _WithInputGradient(_linear, (), _declines)
