"""RMSNorm, alone, after a residual add, before one, and under a gate."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.failures import give_up_on
from tilegym.backend.implementation import needs_gradient
from tilegym.backend.op import Op, get_op
from tilegym.backend.plans import planned
from tilegym.backend.recording import replayed
from tilegym.backend.selector import AUTO, get_current_backend
from tilegym.backend.tracing import is_traced
from tilegym.backend.training import Choice
from tilegym.ops._buckets import BY_ROWS
from tilegym.ops._checks import (
    as_keywords,
    check_has_features,
    check_like,
    check_shape,
    check_tensor,
    check_variants,
    checked_float,
    format_shape,
)
from tilegym.ops._gradients.rms_norm import (
    ADD_RMS_NORM_TRAINING,
    GATED_RMS_NORM_TRAINING,
    RMS_NORM_TRAINING,
    AddRmsNorm,
)

_RMS_NORM = get_op("rms_norm")
_ADD_RMS_NORM = get_op("add_rms_norm")
_RMS_NORM_ADD = get_op("rms_norm_add")
_GATED_RMS_NORM = get_op("gated_rms_norm")


@built_in(
    _RMS_NORM,
    "Tensor input, SymInt[] normalized_shape, Tensor? weight, float eps, Tensor? bias, float offset",
    lambda input, *_, **__: input.new_empty(input.shape),
    training=RMS_NORM_TRAINING,
    buckets=BY_ROWS,
)
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int] | None,
    weight: Tensor | None,
    eps: float,
    bias: Tensor | None = None,
    *placed: Any,
    offset: float = 0.0,
    backend: str | None = None,
    **variant: Any,
) -> Tensor:
    """`input * rsqrt(mean(input ** 2) + eps) * (weight + offset) + bias`, in fp32, rounded once to input's dtype.

    Args:
        input: `[..., *normalized_shape]`, in any float dtype.
        normalized_shape: the trailing sizes that the mean is over. None is the last.
        weight, bias: have those sizes, in any float dtype, or are None.
        placed: as in NVIDIA's, `mode`, which has no effect, and then `offset` may follow the bias.
        offset: Gemma's norm has 1.

    Returns:
        A tensor of input's shape and dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or `eps` is negative, or an
            `offset` comes without a weight.

    Example:
        >>> ops.rms_norm(torch.tensor([[4.0, -4.0]]), None, torch.tensor([1.0, 2.0]), 0.0)
        tensor([[ 1., -2.]])
    """
    if placed:
        named = as_keywords("rms_norm", 5, placed, ("mode", "offset"), [*variant, "offset"] if offset else variant)
        if named["mode"] is not None and not isinstance(named["mode"], str):
            raise TypeError(f"mode: expected a str or None, got {type(named['mode']).__name__}; offset comes after it")
        offset = named.get("offset", offset)
    check_variants("rms_norm", variant)
    check_tensor("input", input)
    shape = trailing_shape(input, normalized_shape)
    offset = _check_scale(input, shape, weight, offset)
    if bias is not None:
        _check_parameter("bias", bias, input, shape)
    args = (input, shape, weight, checked_float("eps", eps, 0.0), bias)
    return _RMS_NORM(backend, args, {"offset": offset})


@built_in(
    _ADD_RMS_NORM,
    "Tensor x, Tensor residual, Tensor? weight, float eps, float offset",
    lambda x, *_, **__: (x.new_empty(x.shape), x.new_empty(x.shape)),
    training=ADD_RMS_NORM_TRAINING,
    buckets=BY_ROWS,
)
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, *, offset: float = 0.0, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(x + residual), x + residual)` over the last dimension, in one pass.

    Args:
        x, residual: `[...,K]`, in one float dtype.
        weight, eps, offset: as in `rms_norm`; the weight is `[K]` or None.

    Returns:
        The normalised sum and the sum, both like x.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or `eps` is negative.

    Example:
        >>> ops.add_rms_norm(torch.tensor([1.0, -1.0]), torch.tensor([3.0, -3.0]), torch.ones(2), 0.0)
        (tensor([ 1., -1.]), tensor([ 4., -4.]))
    """
    return _with_residual(_ADD_RMS_NORM, x, residual, weight, eps, offset, backend)


@built_in(
    _RMS_NORM_ADD,
    "Tensor x, Tensor residual, Tensor? weight, float eps, float offset",
    lambda x, *_, **__: x.new_empty(x.shape),
)
def rms_norm_add(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, *, offset: float = 0.0, backend: str | None = None
) -> Tensor:
    """`rms_norm(x) + residual` over the last dimension, as Gemma 2 ends a branch. It has no backward kernel.

    Args:
        x, residual: `[...,K]`, in one float dtype.
        weight, eps, offset: as in `rms_norm`; the weight is `[K]` or None.

    Returns:
        A tensor of x's shape and dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or `eps` is negative.

    Example:
        >>> ops.rms_norm_add(torch.tensor([4.0, -4.0]), torch.tensor([10.0, 10.0]), torch.ones(2), 0.0)
        tensor([11.,  9.])
    """
    return _with_residual(_RMS_NORM_ADD, x, residual, weight, eps, offset, backend)


@built_in(
    _GATED_RMS_NORM,
    "Tensor x, Tensor gate, Tensor? weight, float eps",
    lambda x, *_: x.new_empty(x.shape),
    training=GATED_RMS_NORM_TRAINING,
)
def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, *, backend: str | None = None) -> Tensor:
    """`rms_norm(x) * silu(gate)` over the last dimension, as in Qwen3.5: in fp32, rounded once to x's dtype.

    Args:
        x, gate: `[...,K]`, each in any float dtype.
        weight, eps: as in `rms_norm`; the weight is `[K]` or None.

    Returns:
        A tensor of x's shape and dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or `eps` is negative.

    Example:
        >>> ops.gated_rms_norm(torch.tensor([4.0, 4.0]), torch.tensor([0.0, 20.0]), None, 0.0)
        tensor([ 0., 20.])
    """
    check_tensor("x", x)
    check_has_features("x", x)
    _check_parameter("gate", gate, x, x.shape)
    _check_scale(x, (x.shape[-1],), weight, 0.0)
    return _GATED_RMS_NORM(backend, (x, gate, weight, checked_float("eps", eps, 0.0)), {})


def _with_residual(
    op: Op, x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, offset: float, backend: str | None
) -> Any:
    check_tensor("x", x)
    check_has_features("x", x)
    check_like("residual", residual, x)
    check_shape("residual", residual, *x.shape)
    offset = _check_scale(x, (x.shape[-1],), weight, offset)
    return op(backend, (x, residual, weight, checked_float("eps", eps, 0.0)), {"offset": offset})


@planned
def branch_rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """`(rms_norm(x), x)`, where a branch leaves the residual stream. The two gradients of x then meet in one kernel."""
    if is_traced() or not needs_gradient(x):
        return rms_norm(x, None, weight, eps, offset=offset), x
    _check_parameter("weight", weight, x, (x.shape[-1],))
    args, options = (x, (x.shape[-1],), weight, checked_float("eps", eps, 0.0), None), {"offset": offset}
    chosen = _RMS_NORM.select(None, args, options)
    if not chosen.opaque:
        return replayed(chosen.run, *args, **options), x
    choice = Choice(chosen.backend, get_current_backend() == AUTO)
    try:
        return AddRmsNorm.apply(choice, x, None, weight, float(eps), offset)
    except Exception as error:
        if not (choice.is_auto and give_up_on(_RMS_NORM.name, choice.backend, error)):
            raise
    return branch_rms_norm(x, weight, eps, offset)


def trailing_shape(input: Tensor, normalized_shape: int | Sequence[int] | None) -> tuple[int, ...]:
    if isinstance(normalized_shape, (tuple, list)):
        shape = tuple(normalized_shape)
    elif normalized_shape is None:
        check_has_features("input", input)
        return (input.shape[-1],)
    elif isinstance(normalized_shape, int):
        shape = (normalized_shape,)
    else:
        raise TypeError(f"normalized_shape: expected a tuple, an int or None, got {type(normalized_shape).__name__}")
    if not shape or tuple(input.shape)[-len(shape) :] != shape:
        raise ValueError(
            f"normalized_shape: expected the last sizes of input {format_shape(input.shape)}, got {format_shape(shape)}"
        )
    return shape


def _check_scale(x: Tensor, shape: tuple[int, ...], weight: Tensor | None, offset: float) -> float:
    offset = checked_float("offset", offset)
    if weight is not None:
        _check_parameter("weight", weight, x, shape)
    elif offset != 0:
        raise ValueError(f"offset: expected 0 when weight is None, as there is nothing to add it to, got {offset}")
    return offset


def _check_parameter(name: str, parameter: Tensor, x: Tensor, shape: tuple[int, ...]) -> None:
    check_tensor(name, parameter, beside=x)
    if parameter.shape != shape:
        raise ValueError(f"{name}: expected shape {format_shape(shape)}, got {format_shape(parameter.shape)}")
