"""Products with quantised weights. The ops see to more rows than a kernel takes, to gradients, and to mixed formats."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilegym._quantized import QuantizedWeight
from tilegym.backend.implementation import tensors_in
from tilegym.kernels.registration import KernelBackend
from tilegym.kernels.shared.gemm import Norm, Product
from tilegym.kernels.shared.moe import Gate

Layer = tuple[QuantizedWeight, QuantizedWeight | None, Tensor | None]  # a weight, an up weight and a bias


@dataclass(frozen=True)
class Experts:
    """`quantized_moe`'s weights and options. The two weights may be of different kinds."""

    w1: QuantizedWeight
    w2: QuantizedWeight
    w1_bias: Tensor | None
    w2_bias: Tensor | None
    gate: Gate


@dataclass(frozen=True)
class Launchers:
    """None of them meets an empty tensor. Every `out` is new, and dense."""

    dequantize: Callable[[QuantizedWeight, Tensor], None]  # fills `out`, which is `[N,K]` or `[E,N,K]`
    # x `[m,K]`, a norm and an `fp8_group` (both only with one row), up to three products of one kind with the same
    # optional tensors, and the activation.
    project: Callable[[Tensor, Norm | None, int | None, list[Product], str | None], None]
    experts: Callable[[Tensor, Experts, Tensor, Tensor], Tensor]  # x, the experts, topk_weights and topk_ids
    most_rows: int  # that `project` takes
    # Both are given the experts, and how many ids there are. `Implementation` says what they do.
    declines_experts: Callable[[Experts, int], str | None]
    defers_experts: Callable[[Experts, int], str | None] = lambda *_: None
    leads: bool = False
    defers_projection: Callable[[Tensor, list[QuantizedWeight]], str | None] = lambda *_: None


def register(backend: KernelBackend, launchers: Launchers, declines: Callable[..., str | None]) -> None:
    """`declines(x, *weights)` gives why the kernels cannot serve these, or None.

    For `dequantize`, x is the result's dtype. Experts are the weights with three dimensions.
    """

    def declines_weights(x: Tensor | torch.dtype, *weights: QuantizedWeight) -> str | None:
        if x is torch.float64 or torch.float64 in [tensor.dtype for tensor in tensors_in(*weights)]:
            return "it has no float64 kernels"
        return declines(x, *weights)

    def declines_rows(x: Tensor, *args: Any, **_: Any) -> str | None:
        if math.prod(x.shape[:-1]) > launchers.most_rows:
            return f"its kernel takes up to {launchers.most_rows} rows"
        return declines_weights(x, *_weights_among(args))

    def defers_rows(x: Tensor, *args: Any, **_: Any) -> str | None:
        return launchers.defers_projection(x, _weights_among(args))

    def project(
        x: Tensor,
        layers: list[Layer],
        *,
        norm_weight: Tensor | None,
        eps: float,
        offset: float,
        fp8_group: int | None,
        residual: Tensor | None = None,
        activation: str | None = None,
    ) -> tuple[Tensor, ...]:
        m, k = math.prod(x.shape[:-1]), x.shape[-1]
        results = tuple(x.new_empty((*x.shape[:-1], layer[0].out_features)) for layer in layers)
        products = [
            Product(*layer, None if residual is None else residual.reshape(m, -1), out.view(m, -1))
            for layer, out in zip(layers, results, strict=True)
            if out.numel()
        ]
        if products:
            norm = None if norm_weight is None else Norm(norm_weight, eps, offset)
            launchers.project(x.reshape(m, k), norm, fp8_group, products, activation)
        return results

    implements = functools.partial(backend.implements, leads=launchers.leads)

    @implements("dequantize", declines=lambda weight, dtype: declines_weights(dtype, weight))
    def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        out = weight.codes.new_empty(weight.shape, dtype=dtype)
        if out.numel():
            launchers.dequantize(weight, out)
        return out

    @implements("quantized_linear", declines=declines_rows, defers=defers_rows)
    def quantized_linear(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, **options: Any) -> Tensor:
        return project(x, [(weight, None, bias)], **options)[0]

    @implements("quantized_gated_linear", declines=declines_rows, defers=defers_rows)
    def quantized_gated_linear(
        x: Tensor, gate_weight: QuantizedWeight, up_weight: QuantizedWeight, **options: Any
    ) -> Tensor:
        return project(x, [(gate_weight, up_weight, None)], **options)[0]

    @implements("quantized_qkv", declines=declines_rows, defers=defers_rows)
    def quantized_qkv(x: Tensor, *parameters: Any, **options: Any) -> tuple[Tensor, ...]:
        return project(x, [(parameters[i], None, parameters[3 + i]) for i in range(3)], **options)

    def declines_experts(
        x: Tensor, w1: QuantizedWeight, w2: QuantizedWeight, *routing: Tensor, **options: Any
    ) -> str | None:
        experts, choices = _as_experts(w1, w2, **options), routing[1].numel()
        return declines_weights(x, w1, w2) or launchers.declines_experts(experts, choices)

    def defers_experts(
        x: Tensor, w1: QuantizedWeight, w2: QuantizedWeight, *routing: Tensor, **options: Any
    ) -> str | None:
        return launchers.defers_experts(_as_experts(w1, w2, **options), routing[1].numel())

    @implements("quantized_moe", declines=declines_experts, defers=defers_experts)
    def quantized_moe(
        x: Tensor, w1: QuantizedWeight, w2: QuantizedWeight, topk_weights: Tensor, topk_ids: Tensor, **options: Any
    ) -> Tensor:
        if topk_ids.numel() == 0:
            return x.new_zeros(x.shape)
        return launchers.experts(x, _as_experts(w1, w2, **options), topk_weights, topk_ids)


def _weights_among(args: tuple[Any, ...]) -> list[QuantizedWeight]:
    return [value for value in args if isinstance(value, QuantizedWeight)]


def _as_experts(
    w1: QuantizedWeight, w2: QuantizedWeight, w1_bias: Tensor | None, w2_bias: Tensor | None, **gate: Any
) -> Experts:
    return Experts(w1, w2, w1_bias, w2_bias, Gate(**gate))
