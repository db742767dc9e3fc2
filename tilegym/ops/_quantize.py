"""Quantising to float8 and NVFP4, with a scale for each small group of elements."""

from typing import Any

from torch import Tensor

from tilegym._layout import NVFP4_GROUP, empty_fp8_groups, empty_nvfp4
from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import (
    FLOATS,
    check_has_features,
    check_int,
    check_shape,
    check_tensor,
    check_variants,
    checked_float,
)

_PER_TOKEN_GROUP_QUANT_FP8 = get_op("per_token_group_quant_fp8")
_RMS_NORM_QUANT_FP8 = get_op("rms_norm_quant_fp8")
_NVFP4_QUANTIZE = get_op("nvfp4_quantize")


@built_in(_PER_TOKEN_GROUP_QUANT_FP8, "Tensor x, int group_size", empty_fp8_groups)
def per_token_group_quant_fp8(x: Tensor, group_size: int = 128, *, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """Quantise to float8, with a scale for each group of a row's elements. `values * scale` restores a group.

    A scale is its group's largest magnitude over 448, and at least 2^-126. A NaN or an infinity shows in it. The kernel
    needs Hopper or later.

    Args:
        x: `[...,K]`, in any float dtype.
        group_size: the length of a group. The last may be short.

    Returns:
        The values, float8_e4m3fn `[...,K]`; and the scales, fp32 `[...,ceil(K/group_size)]`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> values, scales = ops.per_token_group_quant_fp8(torch.tensor([896.0, 2.0, 448.0]), 2)
        >>> values.float(), scales
        (tensor([448.,   1., 448.]), tensor([2., 1.]))
    """
    check_tensor("x", x)
    check_has_features("x", x)
    check_int("group_size", group_size, 1)
    return _PER_TOKEN_GROUP_QUANT_FP8(backend, (x, group_size), {})


@built_in(
    _RMS_NORM_QUANT_FP8,
    "Tensor x, Tensor weight, float eps, int group_size, float offset",
    lambda x, weight, eps, group_size, *_, **__: empty_fp8_groups(x, group_size),
)
def rms_norm_quant_fp8(
    x: Tensor, weight: Tensor, eps: float, group_size: int = 128, *, offset: float = 0.0, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """`per_token_group_quant_fp8` of `rms_norm(x, None, weight, eps, offset=offset)`, with no rounding between.

    It takes one pass over rows of up to 16384, in groups that are a power of two or the whole row. Others take two.

    Args:
        x, weight: `[...,K]` and `[K]`, each in any float dtype.

    Returns:
        The values, float8_e4m3fn `[...,K]`; and the scales, fp32 `[...,ceil(K/group_size)]`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or `eps` is negative.

    Example:
        >>> values, scales = ops.rms_norm_quant_fp8(torch.randn(4, 256), torch.ones(256), 1e-6)
        >>> values.dtype, scales.shape
        (torch.float8_e4m3fn, torch.Size([4, 2]))
    """
    check_tensor("x", x)
    check_has_features("x", x)
    check_tensor("weight", weight, beside=x)
    check_shape("weight", weight, x.shape[-1])
    check_int("group_size", group_size, 1)
    args = (x, weight, checked_float("eps", eps, 0.0), group_size)
    return _RMS_NORM_QUANT_FP8(backend, args, {"offset": checked_float("offset", offset)})


@built_in(_NVFP4_QUANTIZE, "Tensor x, float s_enc", empty_nvfp4)
def nvfp4_quantize(
    x: Tensor, s_enc: float = 1.0, *, backend: str | None = None, **variant: Any
) -> tuple[Tensor, Tensor]:
    """Quantise to NVFP4: 4-bit floats, with an 8-bit scale for each 16 elements of a row.

    Those get the scale `s = e4m3(amax / 6 * s_enc)`, and the codes `e2m1(x * s_enc / s)`. The kernel needs no hardware
    for either format.

    Args:
        x: `[R,C]`, in any float dtype, where 16 divides C.
        s_enc: a Python float from 1e-30 to 1e30, typically `6 * 448 / amax(x)`.

    Returns:
        The codes, uint8 `[R,C/2]`; and the scales, flat uint8, with 512 for each tile of 128x64. `docs/ops/quantize.md`
        has their layout.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or `s_enc` is out of range.

    Example:
        >>> codes, scales = ops.nvfp4_quantize(torch.randn(4, 64))
        >>> codes.shape, scales.shape
        (torch.Size([4, 32]), torch.Size([512]))
    """
    check_variants("nvfp4_quantize", variant)
    if isinstance(x, Tensor) and x.dtype not in FLOATS:
        raise _WrongDtype(f"x: expected dtype torch.bfloat16, torch.float16 or torch.float32, got {x.dtype}")
    check_tensor("x", x)
    check_shape("x", x, "R", "C")
    if x.shape[1] % NVFP4_GROUP:
        raise ValueError(f"x: expected a multiple of {NVFP4_GROUP} columns, got {x.shape[1]}")
    if not 1e-30 <= checked_float("s_enc", s_enc) <= 1e30:  # so that it stays within fp32 when divided by a scale
        raise ValueError(f"s_enc: expected a float from 1e-30 to 1e30, got {s_enc}")
    return _NVFP4_QUANTIZE(backend, (x, float(s_enc)), {})


class _WrongDtype(TypeError, ValueError):
    """A wrong dtype is a `TypeError` here, and callers of NVIDIA's `nvfp4_quantize` catch a `ValueError`."""
