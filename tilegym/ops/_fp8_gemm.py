"""Matrix products of float8, with a scale for each block of the operands."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._buckets import BY_PROJECTION
from tilegym.ops._checks import (
    ACTIVATIONS,
    FLOAT8S,
    FLOATS,
    check_activation,
    check_has_features,
    check_int,
    check_shape,
    check_tensor,
    check_variants,
)
from tilegym.ops._gemm import check_factors

_W8A8_BLOCK_FP8_MATMUL = get_op("w8a8_block_fp8_matmul")
_W8A8_GATED_MATMUL = get_op("w8a8_gated_matmul")


def _scaled_product(A: Tensor, B: Tensor, *rest: Any, **_: Any) -> Tensor:
    return A.new_empty((*A.shape[:-1], B.shape[0]), dtype=next(x for x in rest if isinstance(x, torch.dtype)))


@built_in(
    _W8A8_BLOCK_FP8_MATMUL,
    "Tensor A, Tensor B, Tensor As, Tensor Bs, SymInt[] block_size, ScalarType output_dtype, Tensor? bias, "
    "Tensor? residual",
    _scaled_product,
    buckets=BY_PROJECTION,
)
def w8a8_block_fp8_matmul(
    A: Tensor,
    B: Tensor,
    As: Tensor,
    Bs: Tensor,
    block_size: Sequence[int] | None = None,
    output_dtype: torch.dtype | None = None,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    backend: str | None = None,
    **variant: Any,
) -> Tensor:
    """`A @ B.T + bias + residual` of float8 operands, with a scale for each block.

        C[m,n] = sum over k of A[m,k] * As[m, k // bk] * B[n,k] * Bs[n // bn, k // bk]

    It has no backward kernel.

    Args:
        A, B: `[...,K]` and `[N,K]`, both float8_e4m3fn or both float8_e5m2.
        As, Bs: `[...,ceil(K/bk)]` and `[ceil(N/bn),ceil(K/bk)]`, in any float dtype.
        block_size: `[bn, bk]`, by default `[128, 128]`. `[1, K]` is a scale for each token and each output channel, and
            `[N, K]` one for each token and one for the weight.
        output_dtype: fp16 (the default), bf16 or fp32.
        bias, residual: `[N]` and `[...,N]`, in `output_dtype`.

    Returns:
        `[...,N]` in `output_dtype`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> A, As = ops.per_token_group_quant_fp8(torch.randn(4, 256))
        >>> B, Bs = torch.randn(128, 256).to(torch.float8_e4m3fn), torch.ones(1, 2)
        >>> out = ops.w8a8_block_fp8_matmul(A, B, As, Bs)
        >>> out.shape, out.dtype
        (torch.Size([4, 128]), torch.float16)
    """
    check_variants("w8a8_block_fp8_matmul", variant)
    block_size = _checked_operands(A, As, block_size, ("B", B, "Bs", Bs))
    output_dtype = _checked_dtype(output_dtype, A)
    for name, term, shape in (("bias", bias, ()), ("residual", residual, A.shape[:-1])):
        if term is not None:
            check_tensor(name, term, FLOATS, beside=A)
            if term.dtype != output_dtype and A.dtype != torch.float64:
                raise TypeError(f"{name}: expected dtype {output_dtype}, as the result has, got {term.dtype}")
            check_shape(name, term, *shape, B.shape[0])
    args = (A, B, As, Bs, block_size, output_dtype)
    return _W8A8_BLOCK_FP8_MATMUL(backend, args, {"bias": bias, "residual": residual})


@built_in(
    _W8A8_GATED_MATMUL,
    "Tensor A, Tensor gate, Tensor up, Tensor As, Tensor gate_scales, Tensor up_scales, SymInt[] block_size, "
    "ScalarType output_dtype, str activation",
    _scaled_product,
    buckets=BY_PROJECTION,
)
def w8a8_gated_matmul(
    A: Tensor,
    gate: Tensor,
    up: Tensor,
    As: Tensor,
    gate_scales: Tensor,
    up_scales: Tensor,
    block_size: Sequence[int] | None = None,
    output_dtype: torch.dtype | None = None,
    *,
    activation: str = "silu",
    backend: str | None = None,
) -> Tensor:
    """`activation(A @ gate.T) * (A @ up.T)` of float8 operands: the first half of a gated MLP.

    It has no backward kernel.

    Args:
        A: `[...,K]` in float8.
        gate, up: `[N,K]` in A's dtype.
        As, gate_scales, up_scales: as in `w8a8_block_fp8_matmul`, and so are `block_size` and `output_dtype`.
        activation: "silu", "gelu", "gelu_tanh" or "relu".

    Returns:
        `[...,N]` in `output_dtype`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> A, As = ops.per_token_group_quant_fp8(torch.randn(4, 256))
        >>> (gate, up), scales = torch.randn(2, 128, 256).to(torch.float8_e4m3fn), torch.full((1, 2), 0.1)
        >>> ops.w8a8_gated_matmul(A, gate, up, As, scales, scales).shape
        torch.Size([4, 128])
    """
    weights = (("gate", gate, "gate_scales", gate_scales), ("up", up, "up_scales", up_scales))
    block_size = _checked_operands(A, As, block_size, *weights)
    check_activation(activation, (*ACTIVATIONS, "relu"))
    args = (A, gate, up, As, gate_scales, up_scales, block_size, _checked_dtype(output_dtype, A))
    return _W8A8_GATED_MATMUL(backend, args, {"activation": activation})


def _checked_operands(
    A: Tensor, As: Tensor, block_size: Sequence[int] | None, *weights: tuple[str, Tensor, str, Tensor]
) -> list[int]:
    """Gives the block size. Each weight and its scales follow their names."""
    check_tensor("A", A, FLOAT8S | {torch.float64})
    check_has_features("A", A)
    block_size = _checked_block_size(block_size)
    for name, weight, scales_name, scales in weights:
        check_factors(name, weight, A, False, True)
        check_shape(name, weight, *weights[0][1].shape)
        down, across = ((size + block - 1) // block for size, block in zip(weight.shape, block_size, strict=True))
        check_tensor(scales_name, scales, beside=A)
        check_shape(scales_name, scales, down, across)
    check_tensor("As", As, beside=A)
    check_shape("As", As, *A.shape[:-1], across)
    return block_size


def _checked_dtype(output_dtype: torch.dtype | None, A: Tensor) -> torch.dtype:
    if output_dtype is None:
        return torch.float64 if A.dtype == torch.float64 else torch.float16
    if output_dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"output_dtype: expected torch.float16, torch.bfloat16 or torch.float32, got {output_dtype!r}")
    return output_dtype


def _checked_block_size(block_size: Sequence[int] | None) -> list[int]:
    if block_size is None:
        return [128, 128]
    if not isinstance(block_size, (list, tuple)) or len(block_size) != 2:
        raise TypeError(f"block_size: expected two ints or None, got {block_size!r}")
    for size in block_size:
        check_int("block_size", size, 1)
    return list(block_size)
