"""An RMSNorm fused with the projections that follow it. They are made for decoding, and have no backward kernels."""

from typing import Any

from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._buckets import Buckets, Sizes, projection_sizes
from tilegym.ops._checks import (
    autocast,
    check_activation,
    check_has_features,
    check_like,
    check_shape,
    check_tensor,
    checked_float,
)

_NORM_LINEAR = get_op("norm_linear")
_NORM_GATED_LINEAR = get_op("norm_gated_linear")
_NORM_QKV = get_op("norm_qkv")

_NORM = "Tensor x, Tensor norm_weight, float eps"


def _projection(x: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _normed_sizes(x: Tensor, norm_weight: Tensor, eps: float, weight: Tensor, *_: Any, **__: Any) -> Sizes:
    return projection_sizes(x, weight)


@built_in(
    _NORM_LINEAR, f"{_NORM}, Tensor weight, Tensor? bias, float offset", _projection, buckets=Buckets(_normed_sizes)
)
def norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    eps: float,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    offset: float = 0.0,
    backend: str | None = None,
) -> Tensor:
    """`linear(rms_norm(x, None, norm_weight, eps, offset=offset), weight, bias)`, for the few rows of decoding.

    It has no backward kernel.

    Args:
        x: `[...,K]`, in any float dtype.
        norm_weight: `[K]`, in any float dtype.
        weight, bias: `[N,K]` and `[N]`, in x's dtype.

    Returns:
        `[...,N]` in x's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or `eps` is negative.

    Example:
        >>> ops.norm_linear(torch.full((1, 4), 8.0), torch.ones(4), 0.0, torch.ones(2, 4))
        tensor([[4., 4.]])
    """
    x, weight, bias = autocast(x, weight, bias)
    norm = _checked_norm(x, norm_weight, eps)
    _check_layer("", weight, bias, x)
    return _NORM_LINEAR(backend, (*norm, weight, bias), {"offset": checked_float("offset", offset)})


@built_in(
    _NORM_GATED_LINEAR,
    f"{_NORM}, Tensor gate_weight, Tensor up_weight, float offset, str activation",
    _projection,
    buckets=Buckets(_normed_sizes),
)
def norm_gated_linear(
    x: Tensor,
    norm_weight: Tensor,
    eps: float,
    gate_weight: Tensor,
    up_weight: Tensor,
    *,
    offset: float = 0.0,
    activation: str = "silu",
    backend: str | None = None,
) -> Tensor:
    """`gated_linear` of `rms_norm(x, None, norm_weight, eps, offset=offset)`, for the few rows of decoding.

    It has no backward kernel.

    Args:
        x: `[...,K]`, in any float dtype.
        norm_weight: `[K]`, in any float dtype.
        gate_weight, up_weight: `[N,K]` in x's dtype.
        activation: "silu", "gelu" or "gelu_tanh".

    Returns:
        `[...,N]` in x's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or `eps` is negative.

    Example:
        >>> ops.norm_gated_linear(torch.randn(1, 64), torch.ones(64), 1e-6, *torch.randn(2, 128, 64)).shape
        torch.Size([1, 128])
    """
    x, gate_weight, up_weight = autocast(x, gate_weight, up_weight)
    norm = _checked_norm(x, norm_weight, eps)
    _check_layer("gate_", gate_weight, None, x)
    check_like("up_weight", up_weight, x)
    check_shape("up_weight", up_weight, *gate_weight.shape)
    check_activation(activation)
    options = {"offset": checked_float("offset", offset), "activation": activation}
    return _NORM_GATED_LINEAR(backend, (*norm, gate_weight, up_weight), options)


@built_in(
    _NORM_QKV,
    f"{_NORM}, Tensor q_weight, Tensor k_weight, Tensor v_weight, Tensor? q_bias, Tensor? k_bias, Tensor? v_bias, "
    "float offset",
    lambda *args, **_: tuple(_projection(*args[:3], weight) for weight in args[3:6]),
    buckets=Buckets(_normed_sizes),
)
def norm_qkv(
    x: Tensor,
    norm_weight: Tensor,
    eps: float,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    *,
    offset: float = 0.0,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`norm_linear` with each of three weights, which need not be joined.

    It has no backward kernel.

    Args:
        x, norm_weight, eps, offset: as in `norm_linear`; x is `[...,K]`.
        q_weight, k_weight, v_weight: `[N,K]` in x's dtype, each with its own N.
        q_bias, k_bias, v_bias: `[N]` in x's dtype, or None.

    Returns:
        q, k and v, each `[...,N]` in x's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or `eps` is negative.

    Example:
        >>> weights = torch.randn(96, 64).split((64, 16, 16))
        >>> [part.shape[1] for part in ops.norm_qkv(torch.randn(1, 64), torch.ones(64), 1e-6, *weights)]
        [64, 16, 16]
    """
    x, *parameters = autocast(x, q_weight, k_weight, v_weight, q_bias, k_bias, v_bias)
    norm = _checked_norm(x, norm_weight, eps)
    for prefix, weight, bias in zip(("q_", "k_", "v_"), parameters[:3], parameters[3:], strict=True):
        _check_layer(prefix, weight, bias, x)
    return _NORM_QKV(backend, (*norm, *parameters), {"offset": checked_float("offset", offset)})


def _checked_norm(x: Tensor, norm_weight: Tensor, eps: float) -> tuple[Tensor, Tensor, float]:
    check_tensor("x", x)
    check_has_features("x", x)
    check_tensor("norm_weight", norm_weight, beside=x)
    check_shape("norm_weight", norm_weight, x.shape[-1])
    return x, norm_weight, checked_float("eps", eps, 0.0)


def _check_layer(prefix: str, weight: Tensor, bias: Tensor | None, x: Tensor) -> None:
    check_like(f"{prefix}weight", weight, x)
    check_shape(f"{prefix}weight", weight, "N", x.shape[-1])
    if bias is not None:
        check_like(f"{prefix}bias", bias, x)
        check_shape(f"{prefix}bias", bias, weight.shape[0])
