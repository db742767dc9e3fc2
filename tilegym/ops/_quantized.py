"""Products with quantised weights. Their kernels unpack a weight on the chip; where none pays, it is unpacked first."""

import math
from typing import Any

from torch import Tensor

from tilegym._quantized import FLAT_SCHEMA, QuantizedWeight, most_few_rows
from tilegym.backend.dispatcher import built_in
from tilegym.backend.implementation import Args, Options, needs_gradient
from tilegym.backend.op import Op, get_op
from tilegym.ops._activation import gated_activation
from tilegym.ops._checks import (
    autocast,
    check_activation,
    check_like,
    check_shape,
    check_tensor,
)
from tilegym.ops._gradients.quantized import LINEAR_TRAINING, unpacked_linear
from tilegym.ops._moe import check_routing, checked_gate
from tilegym.ops._quantized_checks import check_weight
from tilegym.ops._quantized_inputs import AS_THEY_ARE, INPUTS_SCHEMA, checked_inputs, prepared, prepared_unless_fused
from tilegym.ops._quantized_unpacking import (
    WEIGHTS,
    dense_backend,
    goes_to_cuda,
    unpacked_gated_linear,
    unpacked_moe,
)

_LINEAR = get_op("quantized_linear")
_GATED_LINEAR = get_op("quantized_gated_linear")
_QKV = get_op("quantized_qkv")
_MOE = get_op("quantized_moe")


def _projection(x: Tensor, weight: QuantizedWeight, *_: Any, **__: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.out_features))


@built_in(
    _LINEAR,
    f"Tensor x, Tensor?[] weight, Tensor? bias, {FLAT_SCHEMA}, Tensor? residual, {INPUTS_SCHEMA}",
    _projection,
    training=LINEAR_TRAINING,
    records=WEIGHTS,
)
def quantized_linear(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    fp8_group: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """`x @ dequantize(weight).T + bias + residual`.

    Args:
        x: `[...,K]`, in any float dtype.
        weight: a `QuantizedWeight` that stands for `[N,K]`.
        bias, residual: `[N]` and `[...,N]`, in x's dtype.
        norm_weight: `[K]`. With it, x first goes through `rms_norm(x, None, norm_weight, eps, offset=offset)`.
        fp8_group: with it, x is then rounded to float8 as by `per_token_group_quant_fp8(x, fp8_group)`, for a
            checkpoint that quantises its activations. Gradients pass the rounding unchanged.

    Returns:
        `[...,N]` in x's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or the weight's fields do not fit
            its format.

    Example:
        >>> weight = ops.QuantizedWeight("int8", torch.ones(2, 256, dtype=torch.int8), torch.ones(2, 2) / 2, (1, 128))
        >>> ops.quantized_linear(torch.ones(1, 256), weight)
        tensor([[128., 128.]])
    """
    x, bias = autocast(x, bias)
    inputs = checked_inputs(x, norm_weight, eps, offset, fp8_group)
    _check_layer("", weight, bias, x)
    if residual is not None:
        check_tensor("residual", residual, beside=x)
        check_shape("residual", residual, *x.shape[:-1], weight.out_features)
        if residual.dtype != x.dtype and autocast(residual)[0].dtype == x.dtype:
            # Under autocast a residual stream keeps its own precision, as it does with torch's `+`.
            return quantized_linear(x, weight, bias, **inputs, backend=backend) + residual
        check_like("residual", residual, x)
    x, inputs = prepared_unless_fused(x, inputs, backend)
    args, options = (x, weight, bias), {"residual": residual, **inputs}
    if _stays_packed(_LINEAR, backend, args, options, _rows(x)):
        return _LINEAR(backend, args, options)
    return unpacked_linear(prepared(x, inputs, backend), weight, bias, residual, backend)


@built_in(
    _GATED_LINEAR,
    f"Tensor x, Tensor?[] gate_weight, Tensor?[] up_weight, {FLAT_SCHEMA}, str activation, {INPUTS_SCHEMA}",
    _projection,
    records=WEIGHTS,
)
def quantized_gated_linear(
    x: Tensor,
    gate_weight: QuantizedWeight,
    up_weight: QuantizedWeight,
    *,
    activation: str = "silu",
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    fp8_group: int | None = None,
    backend: str | None = None,
) -> Tensor:
    """`gated_linear` with quantised weights.

    Args:
        x: `[...,K]`, in any float dtype.
        gate_weight, up_weight: each a `QuantizedWeight` that stands for `[N,K]`. They may differ in format.
        activation: "silu", "gelu" or "gelu_tanh".
        norm_weight, eps, offset, fp8_group: an RMSNorm of x and its rounding, as in `quantized_linear`.

    Returns:
        `[...,N]` in x's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or a weight's fields do not fit
            its format.

    Example:
        >>> weight = ops.QuantizedWeight("int8", torch.ones(2, 256, dtype=torch.int8), torch.ones(2, 2) / 2, (1, 128))
        >>> ops.quantized_gated_linear(torch.ones(1, 256), weight, weight)
        tensor([[16384., 16384.]])
    """
    (x,) = autocast(x)
    inputs = checked_inputs(x, norm_weight, eps, offset, fp8_group)
    _check_layer("gate_", gate_weight, None, x)
    check_weight("up_weight", up_weight, x, *gate_weight.shape)
    check_activation(activation)
    x, inputs = prepared_unless_fused(x, inputs, backend)
    if gate_weight.kind != up_weight.kind or needs_gradient(x):
        gate, up = (quantized_linear(x, weight, **inputs, backend=backend) for weight in (gate_weight, up_weight))
        return gated_activation(gate, up, activation=activation, backend=dense_backend(backend))
    args, options = (x, gate_weight, up_weight), {"activation": activation, **inputs}
    if _stays_packed(_GATED_LINEAR, backend, args, options, _rows(x)):
        return _GATED_LINEAR(backend, args, options)
    return unpacked_gated_linear(prepared(x, inputs, backend), gate_weight, up_weight, activation, backend)


@built_in(
    _QKV,
    "Tensor x, Tensor?[] q_weight, Tensor?[] k_weight, Tensor?[] v_weight, Tensor? q_bias, Tensor? k_bias, "
    f"Tensor? v_bias, {FLAT_SCHEMA}, {INPUTS_SCHEMA}",
    lambda x, *args, **_: tuple(_projection(x, weight) for weight in args[:3]),
    records=WEIGHTS,
)
def quantized_qkv(
    x: Tensor,
    q_weight: QuantizedWeight,
    k_weight: QuantizedWeight,
    v_weight: QuantizedWeight,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    fp8_group: int | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`quantized_linear` of the same rows with each of three weights.

    Args:
        x: `[...,K]`, in any float dtype.
        q_weight, k_weight, v_weight: each a `QuantizedWeight` that stands for `[N,K]`, with its own N and format.
        q_bias, k_bias, v_bias: `[N]` in x's dtype, or None.
        norm_weight, eps, offset, fp8_group: an RMSNorm of x and its rounding, as in `quantized_linear`.

    Returns:
        q, k and v, each `[...,N]` in x's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or a weight's fields do not fit
            its format.

    Example:
        >>> joined = ops.QuantizedWeight("int8", torch.ones(96, 128, dtype=torch.int8), torch.rand(96, 1), (1, 128))
        >>> weights = [joined.narrow_rows(*rows) for rows in ((0, 64), (64, 80), (80, 96))]
        >>> [part.shape[1] for part in ops.quantized_qkv(torch.randn(1, 128), *weights)]
        [64, 16, 16]
    """
    x, *biases = autocast(x, q_bias, k_bias, v_bias)
    inputs, weights = checked_inputs(x, norm_weight, eps, offset, fp8_group), (q_weight, k_weight, v_weight)
    for prefix, weight, bias in zip(("q_", "k_", "v_"), weights, biases, strict=True):
        _check_layer(prefix, weight, bias, x)
    x, inputs = prepared_unless_fused(x, inputs, backend)
    args = (x, *weights, *biases)
    kinds = [(weight.kind, bias is None) for weight, bias in zip(weights, biases, strict=True)]
    if kinds[0] == kinds[1] == kinds[2] and _stays_packed(_QKV, backend, args, inputs, _rows(x)):
        return _QKV(backend, args, inputs)
    q, k, v = (quantized_linear(x, weights[i], biases[i], **inputs, backend=backend) for i in range(3))
    return q, k, v


@built_in(
    _MOE,
    f"Tensor x, Tensor?[] w1, Tensor?[] w2, Tensor topk_weights, Tensor topk_ids, {FLAT_SCHEMA}, str activation, "
    "Tensor? w1_bias, Tensor? w2_bias, bool interleaved, float? limit, float alpha, float up_offset",
    lambda x, *_, **__: x.new_empty(x.shape),
    records=WEIGHTS,
)
def quantized_moe(
    x: Tensor,
    w1: QuantizedWeight,
    w2: QuantizedWeight,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    backend: str | None = None,
) -> Tensor:
    """`fused_moe` with quantised experts.

    Args:
        x: `[T,H]`, in any float dtype.
        w1, w2: each a `QuantizedWeight`; they stand for `[E,2I,H]` and `[E,H,I]`.
        topk_weights, topk_ids: `[T,K]`, floats and int32 or int64.
        activation: as in `fused_moe`, and so are `w1_bias`, `w2_bias`, `interleaved`, `limit`, `alpha` and `up_offset`.

    Returns:
        `[T,H]` in x's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or a weight's fields do not fit
            its format.

    Example:
        >>> w1 = ops.QuantizedWeight("int8", torch.ones(4, 64, 32, dtype=torch.int8), torch.rand(4, 64, 1), (1, 32))
        >>> w2 = ops.QuantizedWeight("int8", torch.ones(4, 32, 32, dtype=torch.int8), torch.rand(4, 32, 1), (1, 32))
        >>> ops.quantized_moe(torch.randn(5, 32), w1, w2, *ops.topk_router(torch.randn(5, 4), 2)).shape
        torch.Size([5, 32])
    """
    x, w1_bias, w2_bias = autocast(x, w1_bias, w2_bias)
    check_tensor("x", x)
    check_shape("x", x, "T", "H")
    check_weight("w1", w1, x, "E", "2I", x.shape[1])
    experts, rows, hidden = w1.shape
    if rows % 2:
        raise ValueError(f"w1: expected an even number of rows per expert (gate, then up), got {rows}")
    check_weight("w2", w2, x, experts, hidden, rows // 2)
    check_routing(x, topk_weights, topk_ids)
    for name, bias, width in (("w1_bias", w1_bias, rows), ("w2_bias", w2_bias, hidden)):
        if bias is not None:
            check_like(name, bias, x)
            check_shape(name, bias, experts, width)
    options = checked_gate(activation, interleaved, limit, alpha, up_offset) | {"w1_bias": w1_bias, "w2_bias": w2_bias}
    args = (x, w1, w2, topk_weights, topk_ids)
    if experts * rows > 0 and _stays_packed(_MOE, backend, args, options, topk_ids.numel() // experts):
        return _MOE(backend, args, options)
    return unpacked_moe(*args, options, backend)


def linear_stays_packed(x: Tensor, weight: QuantizedWeight) -> bool:
    """Whether `quantized_linear(x, weight)` needs no scratch memory."""
    return _stays_packed(_LINEAR, None, (x, weight, None), {"residual": None, **AS_THEY_ARE}, _rows(x))


def _stays_packed(op: Op, backend: str | None, args: Args, options: Options, rows: int) -> bool:
    """On a GPU where no kernel takes the call, one may still do the unpacking."""
    if args[0].shape[-1] == 0:
        return False
    if needs_gradient(*args, *options.values()):
        return op is _LINEAR and goes_to_cuda(op, backend, args, options)
    if rows > most_few_rows(args[1]):
        return op is not _MOE and goes_to_cuda(op, backend, args, options)
    return not args[0].is_cuda or op.choose(backend, args, options).backend != "pytorch"


def _rows(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _check_layer(prefix: str, weight: QuantizedWeight, bias: Tensor | None, x: Tensor) -> None:
    check_weight(f"{prefix}weight", weight, x, "N", x.shape[-1])
    if bias is not None:
        check_like(f"{prefix}bias", bias, x)
        check_shape(f"{prefix}bias", bias, weight.out_features)
