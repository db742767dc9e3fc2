"""Matrix products, with the epilogues that LLM layers use."""

from typing import Any

from torch import Tensor

from tilegym._layout import empty_product
from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._buckets import BY_PROJECTION, Buckets, Sizes
from tilegym.ops._checks import (
    ACTIVATIONS,
    FLOAT8S,
    FLOATS,
    autocast,
    check_activation,
    check_flag,
    check_has_features,
    check_like,
    check_shape,
    check_tensor,
    check_variants,
)
from tilegym.ops._gradients.gemm import GATED_LINEAR_TRAINING, LINEAR_TRAINING, MATMUL_TRAINING

_MATMUL = get_op("matmul")
_LINEAR = get_op("linear")
_GATED_LINEAR = get_op("gated_linear")

_FACTORS = FLOATS | FLOAT8S


def _projection(x: Tensor, weight: Tensor, *_: Any, **__: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _matmul_sizes(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Sizes | None:
    return None if trans_a or trans_b else Sizes((a.shape[0],), (b.shape[1], b.shape[0]), (a, b))


@built_in(
    _MATMUL,
    "Tensor a, Tensor b, bool trans_a, bool trans_b",
    empty_product,
    training=MATMUL_TRAINING,
    buckets=Buckets(_matmul_sizes),
)
def matmul(
    a: Tensor,
    b: Tensor,
    trans_a: bool | None = False,
    trans_b: bool | None = False,
    static_persistent: bool | None = True,
    use_tma: bool | None = None,
    *,
    backend: str | None = None,
    **variant: Any,
) -> Tensor:
    """The product of two matrices.

    Args:
        a: `[M,K]`, or `[K,M]` if `trans_a`; in any float dtype or in float8.
        b: `[K,N]`, or `[N,K]` if `trans_b`; in a's dtype.
        static_persistent, use_tma: NVIDIA's, with no effect.

    Returns:
        `[M,N]` in a's dtype. In float8 it saturates.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> ops.matmul(torch.ones(1, 3), torch.ones(2, 3), trans_b=True)
        tensor([[3., 3.]])
    """
    check_variants("matmul", variant)
    a, b = autocast(a, b)
    trans_a, trans_b = checked_transpose("trans_a", trans_a), checked_transpose("trans_b", trans_b)
    check_tensor("a", a, _FACTORS)
    check_shape("a", a, *("KM" if trans_a else "MK"))
    check_factors("b", b, a, trans_a, trans_b)
    return _MATMUL(backend, (a, b, trans_a, trans_b), {})


@built_in(
    _LINEAR,
    "Tensor x, Tensor weight, Tensor? bias, str? activation, Tensor? residual",
    _projection,
    training=LINEAR_TRAINING,
    buckets=BY_PROJECTION,
)
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual`.

    Args:
        x: `[...,K]`, in any float dtype.
        weight, bias: `[N,K]` and `[N]`, in x's dtype.
        activation: None, "silu", "gelu" or "gelu_tanh".
        residual: `[...,N]` in x's dtype. Under autocast it may be wider, and the result then is too.

    Returns:
        `[...,N]` in x's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or the activation is unknown.

    Example:
        >>> ops.linear(torch.ones(1, 3), torch.ones(2, 3), residual=torch.tensor([[10.0, 20.0]]))
        tensor([[13., 23.]])
    """
    x, weight, bias = autocast(x, weight, bias)
    _check_projection(x, "weight", weight)
    if bias is not None:
        check_like("bias", bias, x)
        check_shape("bias", bias, weight.shape[0])
    if activation is not None:
        check_activation(activation)
    if residual is not None:
        check_tensor("residual", residual, beside=x)
        check_shape("residual", residual, *x.shape[:-1], weight.shape[0])
        if residual.dtype != x.dtype and autocast(residual)[0].dtype == x.dtype:
            # Under autocast a residual stream keeps its own precision, as it does with torch's `+`.
            return _LINEAR(backend, (x, weight, bias), {"activation": activation, "residual": None}) + residual
        check_like("residual", residual, x)
    return _LINEAR(backend, (x, weight, bias), {"activation": activation, "residual": residual})


@built_in(
    _GATED_LINEAR,
    "Tensor x, Tensor gate_weight, Tensor up_weight, str activation",
    _projection,
    training=GATED_LINEAR_TRAINING,
    buckets=BY_PROJECTION,
)
def gated_linear(
    x: Tensor, gate_weight: Tensor, up_weight: Tensor, *, activation: str = "silu", backend: str | None = None
) -> Tensor:
    """`activation(x @ gate_weight.T) * (x @ up_weight.T)`: the first half of a gated MLP.

    Args:
        x: `[...,K]`, in any float dtype.
        gate_weight, up_weight: `[N,K]` in x's dtype.
        activation: "silu", "gelu", "gelu_tanh" or "relu".

    Returns:
        `[...,N]` in x's dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or the activation is unknown.

    Example:
        >>> ops.gated_linear(torch.ones(1, 3), torch.ones(2, 3), torch.ones(2, 3), activation="relu")
        tensor([[9., 9.]])
    """
    x, gate_weight, up_weight = autocast(x, gate_weight, up_weight)
    _check_projection(x, "gate_weight", gate_weight)
    check_like("up_weight", up_weight, x)
    check_shape("up_weight", up_weight, *gate_weight.shape)
    check_activation(activation, (*ACTIVATIONS, "relu"))
    return _GATED_LINEAR(backend, (x, gate_weight, up_weight), {"activation": activation})


def checked_transpose(name: str, flag: bool | None) -> bool:
    if flag is not None:
        check_flag(name, flag)
    return bool(flag)


def check_factors(name: str, b: Tensor, a: Tensor, transpose_a: bool, transpose_b: bool, *stack: int | str) -> None:
    """`a` can be multiplied by `b`, which is a matrix or, with `stack`, that many of them."""
    check_like(name, b, a)
    depth = a.shape[-2 if transpose_a else -1]
    check_shape(name, b, *stack, "N" if transpose_b else depth, depth if transpose_b else "N")


def _check_projection(x: Tensor, name: str, weight: Tensor) -> None:
    check_tensor("x", x)
    check_has_features("x", x)
    check_like(name, weight, x)
    check_shape(name, weight, "N", x.shape[-1])
