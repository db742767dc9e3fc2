"""LayerNorm, over any run of neighbouring dimensions."""

import math
from typing import Any

import torch
from torch import Tensor

from tilegym._layout import empty_statistics, kept_shape
from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import (
    check_flag,
    check_has_features,
    check_int,
    check_shape,
    check_tensor,
    checked_float,
    format_shape,
)
from tilegym.ops._gradients.layer_norm import LAYER_NORM_TRAINING

_LAYER_NORM = get_op("layer_norm")
_STATISTICS = frozenset((torch.float32, torch.float64))


def _results(x: Tensor, start_dim: int, end_dim: int, *_: Any, return_statistics: bool, **__: Any) -> Any:
    out = x.new_empty(x.shape)
    return (out, *empty_statistics(x, start_dim, end_dim)) if return_statistics else out


@built_in(
    _LAYER_NORM,
    "Tensor x, int start_dim, int end_dim, Tensor? weight, Tensor? bias, float eps, float weight_shift, "
    "Tensor? mean, Tensor? rstd, bool return_statistics",
    _results,
    training=LAYER_NORM_TRAINING,
)
def layer_norm(
    x: Tensor,
    start_dim: int,
    end_dim: int | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    weight_shift: float = 0.0,
    *,
    mean: Tensor | None = None,
    rstd: Tensor | None = None,
    return_statistics: bool = False,
    backend: str | None = None,
) -> Any:
    """`(x - mean) * rstd * (weight + weight_shift) + bias`, where rstd is `rsqrt(variance + eps)`.

    Args:
        x: of any shape and float dtype.
        start_dim, end_dim: the mean and the biased variance are over the sizes `x.shape[start_dim:end_dim]`. As in a
            slice, an end of -1 leaves out the last dimension, and None takes it in.
        weight, bias: have those sizes, or are flat, or are None; in any float dtype.
        mean, rstd: fp32, with x's other sizes. Given together, they replace the computed ones. The kernels decline a
            gradient for them.
        return_statistics: also return those two. Computed ones carry no gradient.

    Returns:
        A tensor of x's shape and dtype, or with `return_statistics` `(out, mean, rstd)`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or a `weight_shift` comes without
            a weight.

    Example:
        >>> ops.layer_norm(torch.tensor([[1.0, 3.0]]), -1, None, None, None, 0.0)  # the usual norm, over the last dim
        tensor([[-1.,  1.]])
    """
    check_tensor("x", x)
    check_has_features("x", x)
    start_dim, end_dim = _checked_dims(x, start_dim, end_dim)
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            _check_parameter(name, parameter, x, tuple(x.shape[start_dim:end_dim]))
    weight_shift = checked_float("weight_shift", weight_shift)
    if weight is None and weight_shift != 0:
        raise ValueError(f"weight_shift: expected 0 when weight is None, got {weight_shift}")
    for name, statistic, other in (("mean", mean, rstd), ("rstd", rstd, mean)):
        if statistic is not None:
            check_tensor(name, statistic, _STATISTICS, beside=x)
            check_shape(name, statistic, *kept_shape(x, start_dim, end_dim))
        elif other is not None:
            raise ValueError(f"{name}: expected a tensor, as mean and rstd are given together or not at all")
    check_flag("return_statistics", return_statistics)
    args = (x, start_dim, end_dim, weight, bias, checked_float("eps", eps, 0.0), weight_shift)
    if mean is not None and rstd is not None and return_statistics:
        return _LAYER_NORM(backend, args, {"mean": mean, "rstd": rstd, "return_statistics": False}), mean, rstd
    return _LAYER_NORM(backend, args, {"mean": mean, "rstd": rstd, "return_statistics": return_statistics})


def _checked_dims(x: Tensor, start_dim: int, end_dim: int | None) -> tuple[int, int]:
    check_int("start_dim", start_dim, -x.ndim, x.ndim - 1)
    start = start_dim % x.ndim
    if end_dim is None:
        return start, x.ndim
    check_int("end_dim", end_dim, -x.ndim, x.ndim)
    end = end_dim + x.ndim if end_dim < 0 else end_dim
    if end <= start:
        raise ValueError(
            f"end_dim: expected a dim after start_dim {start_dim}, as it is itself left out, got {end_dim}; "
            "None takes in the last dim"
        )
    return start, end


def _check_parameter(name: str, parameter: Tensor, x: Tensor, shape: tuple[int, ...]) -> None:
    check_tensor(name, parameter, beside=x)
    if parameter.shape != shape and parameter.shape != (math.prod(shape),):
        raise ValueError(
            f"{name}: expected shape {format_shape(shape)}, or that flattened, got {format_shape(parameter.shape)}"
        )
