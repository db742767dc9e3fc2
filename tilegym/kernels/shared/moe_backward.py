"""The experts' backward pass. The incoming gradient is spread over the same rows as the tokens were.

The routing weight is applied between the two products, where a row is narrowest. The gradient of a weight or of a bias
sums over its expert's rows, which are consecutive. Float8 weights are frozen, and are unpacked one layer at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilegym._layout import SCALE_BLOCK, empty_if, is_transposed
from tilegym._quantized import QuantizedWeight
from tilegym.backend.op import get_op
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.registration import KernelBackend
from tilegym.kernels.shared.moe import Launchers, Projection, experts_in_training, rows_in_training
from tilegym.kernels.shared.operands import with_dense_rows

_DEQUANTIZE = get_op("dequantize")


@dataclass(frozen=True)
class GateArrays:
    """What the step between the two products reads, and then what it writes. Those that are not needed are None."""

    products: Any  # `[rows,2,I]`
    grad_gated: Any
    topk_weights: Any
    grad: Any  # the incoming one, by token
    down_bias: Any  # `[E,H]`, for its share of `grad_weights`
    grad_products: Any  # `[rows,2,I]`, or `[rows,1,2I]` where gate and up alternate
    gated: Any  # the gated rows again, times their routing weights
    grad_weights: Any
    row_weights: Any  # each row's routing weight


@dataclass(frozen=True)
class BackwardLaunchers(Launchers):
    """Here `tiles` is for the products with transposed weights, and for the weights' gradients."""

    gate_gradients: Callable[..., None]
    weight_gradient: Callable[..., Tensor]
    bias_gradient: Any = None  # these two are for a backend whose forward pass has those options
    float8_tile: Any = None


def register(backend: KernelBackend, launchers: BackwardLaunchers) -> None:
    def backwards(weights: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Projection:
        if scales is not None:
            packed = QuantizedWeight("e4m3", weights, scales, (SCALE_BLOCK, SCALE_BLOCK))
            weights = _DEQUANTIZE.implementations[backend.name].run(packed, dtype)
        return Projection(weights.mT[:, None])

    @backend.implements_training_op
    def fused_moe_backward(
        wanted: list[bool],
        grad: Tensor,
        products: Tensor,
        x: Tensor | None,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        *options: Any,
    ) -> tuple[Tensor | None, ...]:
        (count, _, inner), size, (w1_bias, w2_bias, w1_scale, w2_scale) = w2.shape, products.shape[0], options[:4]
        if topk_ids.numel() == 0 or w2.numel() == 0:
            inputs = zip(wanted, (grad, w1, w2, topk_weights, w1_bias, w2_bias), strict=True)
            return tuple(_zeros_for(like, like is w1 or like is w2) if flag else None for flag, like in inputs)
        wants_x, wants_w1, wants_w2, wants_weights, wants_w1_bias, wants_w2_bias = wanted
        passes_gate, experts = wants_x or wants_w1 or wants_w1_bias, experts_in_training(w1, w2, *options)
        sizes = (gpu_of(grad), rows_in_training(topk_ids.numel(), count), grad.element_size(), experts.is_aligned)
        back, outer = launchers.tiles(*sizes) if w1_scale is None else (launchers.float8_tile(*sizes), None)
        routing = launchers.routing(topk_ids, count, size, back.m)

        def weight_gradient(weights: Tensor, grad_outputs: Tensor | None, inputs: Tensor) -> Tensor:
            if is_transposed(weights):
                return launchers.weight_gradient(routing, outer, inputs, grad_outputs).mT
            return launchers.weight_gradient(routing, outer, grad_outputs, inputs)

        grad_rows, grad_gated = routing.spread(grad), None
        if passes_gate or wants_weights:
            grad_gated = grad.new_empty((size, inner))
            launchers.multiply(routing, back, grad_rows, backwards(w2, w2_scale, grad.dtype), grad_gated)

        grad_products, grad_weights = empty_if(passes_gate, products), empty_if(wants_weights, topk_weights)
        gated = grad.new_empty((size, inner)) if wants_w2 else None
        row_weights = grad.new_empty((size,), dtype=torch.float32) if wants_w2_bias else None
        arrays = GateArrays(
            products.unflatten(1, (2, inner)),
            grad_gated,
            topk_weights,
            with_dense_rows(grad) if wants_weights and w2_bias is not None else None,
            w2_bias if wants_weights else None,
            None if grad_products is None else grad_products.unflatten(1, (experts.up.weights.shape[1], -1)),
            gated,
            grad_weights,
            row_weights,
        )
        launchers.gate_gradients(routing, arrays, experts)

        grad_w2 = None if gated is None else weight_gradient(w2, grad_rows, gated)
        del arrays, grad_gated, gated
        grad_w2_bias = launchers.bias_gradient(routing, grad_rows, row_weights) if wants_w2_bias else None
        grad_w1_bias = launchers.bias_gradient(routing, grad_products, None) if wants_w1_bias else None
        grad_x, grad_w1 = None, None
        if wants_x:
            launchers.multiply(routing, back, grad_products, backwards(w1, w1_scale, grad.dtype), grad_rows)
            grad_x = routing.collect(grad_rows, None)
        del grad_rows
        if wants_w1:
            assert x is not None
            grad_w1 = weight_gradient(w1, grad_products, routing.spread(x))
        return grad_x, grad_w1, grad_w2, grad_weights, grad_w1_bias, grad_w2_bias


def _zeros_for(x: Tensor, is_weights: bool) -> Tensor:
    return x.new_zeros(x.mT.shape).mT if is_weights and is_transposed(x) else x.new_zeros(x.shape)
