"""Narrow floats with a scale for each small group of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegym._layout import NVFP4_GROUP, empty_fp8_groups, empty_nvfp4
from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import (
    FLOAT8S,
    FLOATS,
    check_has_features,
    check_int,
    check_shape,
    check_tensor,
    check_variants,
    checked_float,
)
from tilegym.ops._gemm import check_factors

_PER_TOKEN_GROUP_QUANT_FP8 = get_op("per_token_group_quant_fp8")
_W8A8_BLOCK_FP8_MATMUL = get_op("w8a8_block_fp8_matmul")
_NVFP4_QUANTIZE = get_op("nvfp4_quantize")


@built_in(_PER_TOKEN_GROUP_QUANT_FP8, "Tensor x, int group_size", empty_fp8_groups)
def per_token_group_quant_fp8(x: Tensor, group_size: int = 128, *, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """`x` `[...,K]` as float8_e4m3fn, and the fp32 scale `[...,ceil(K/group_size)]` that restores each group."""
    check_tensor("x", x)
    check_has_features("x", x)
    check_int("group_size", group_size, 1)
    return _PER_TOKEN_GROUP_QUANT_FP8(backend, (x, group_size), {})


def _scaled_product(A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block_size: list[int], dtype: torch.dtype) -> Tensor:
    return A.new_empty((*A.shape[:-1], B.shape[0]), dtype=dtype)


@built_in(
    _W8A8_BLOCK_FP8_MATMUL,
    "Tensor A, Tensor B, Tensor As, Tensor Bs, SymInt[] block_size, ScalarType output_dtype",
    _scaled_product,
)
def w8a8_block_fp8_matmul(
    A: Tensor,
    B: Tensor,
    As: Tensor,
    Bs: Tensor,
    block_size: Sequence[int] | None = None,
    output_dtype: torch.dtype | None = None,
    *,
    backend: str | None = None,
    **variant: Any,
) -> Tensor:
    """`A @ B.T` for float8 A `[...,K]` and B `[N,K]`, each times its scales. The result is fp16 by default.

    With `block_size=[bn, bk]` (128 each by default), As is `[...,ceil(K/bk)]` and Bs is `[ceil(N/bn),ceil(K/bk)]`.
    """
    check_variants("w8a8_block_fp8_matmul", variant)
    check_tensor("A", A, FLOAT8S | {torch.float64})
    check_has_features("A", A)
    check_factors("B", B, A, False, True)
    block_size = _checked_block_size(block_size)
    down, across = ((size + block - 1) // block for size, block in zip(B.shape, block_size, strict=True))
    check_tensor("As", As, beside=A)
    check_shape("As", As, *A.shape[:-1], across)
    check_tensor("Bs", Bs, beside=A)
    check_shape("Bs", Bs, down, across)
    if output_dtype is None:
        output_dtype = torch.float64 if A.dtype == torch.float64 else torch.float16
    elif output_dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"output_dtype: expected torch.float16, torch.bfloat16 or torch.float32, got {output_dtype!r}")
    return _W8A8_BLOCK_FP8_MATMUL(backend, (A, B, As, Bs, block_size, output_dtype), {})


@built_in(_NVFP4_QUANTIZE, "Tensor x, float s_enc", empty_nvfp4)
def nvfp4_quantize(
    x: Tensor, s_enc: float = 1.0, *, backend: str | None = None, **variant: Any
) -> tuple[Tensor, Tensor]:
    """`x * s_enc` `[R,C]` as 4-bit floats `[R,C/2]`, and the 8-bit scale of each 16 of them; both as bytes."""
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


def _checked_block_size(block_size: Sequence[int] | None) -> list[int]:
    if block_size is None:
        return [128, 128]
    if not isinstance(block_size, (list, tuple)) or len(block_size) != 2:
        raise TypeError(f"block_size: expected two ints or None, got {block_size!r}")
    for size in block_size:
        check_int("block_size", size, 1)
    return list(block_size)
