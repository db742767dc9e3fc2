from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym._quantized import AWQ_ORDER, FORMATS, QuantizedWeight
from tilegym.kernels.pytorch.common import reference
from tilegym.kernels.pytorch.gemm import gated_linear, linear
from tilegym.kernels.pytorch.moe import fused_moe
from tilegym.kernels.pytorch.quantize import per_token_group_quant_fp8, rms_norm_quant_fp8
from tilegym.kernels.pytorch.rms_norm import rms_norm


@reference
def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    start, stop = weight.first_row, weight.first_row + weight.out_features
    block_rows = torch.arange(start, stop, device=weight.codes.device) // weight.block[0]
    block_columns = torch.arange(weight.in_features, device=weight.codes.device) // weight.block[1]

    def spread(of_blocks: Tensor) -> Tensor:
        return of_blocks.index_select(-2, block_rows).index_select(-1, block_columns)

    values = _values(weight, start, stop, wide)
    if weight.zeros is not None:
        values = values - spread(_rows_of_words(weight.zeros, weight.format).to(wide))
    elif weight.format in ("uint4", "uint8"):
        values = values - 2 ** (FORMATS[weight.format].bits - 1)
    return (values * spread(_scales(weight, wide))).to(dtype).contiguous()


@reference
def round_to_fp8(x: Tensor, *, norm_weight: Tensor | None, eps: float, offset: float, fp8_group: int) -> Tensor:
    if norm_weight is None:
        values, scales = per_token_group_quant_fp8(x, fp8_group)
    else:
        values, scales = rms_norm_quant_fp8(x, norm_weight, eps, fp8_group, offset=offset)
    groups = torch.arange(x.shape[-1], device=x.device) // fp8_group
    return (values.to(scales.dtype) * scales.index_select(-1, groups)).to(x.dtype)


@reference
def quantized_linear(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None, *, residual: Tensor | None, **inputs: Any
) -> Tensor:
    return linear(_prepared(x, **inputs), dequantize(weight, x.dtype), bias, activation=None, residual=residual)


@reference
def quantized_input_gradient(grad: Tensor, weight: QuantizedWeight, total: Tensor | None) -> Tensor:
    return linear(grad, dequantize(weight, grad.dtype).T, None, activation=None, residual=total)


@reference
def quantized_gated_linear(
    x: Tensor, gate_weight: QuantizedWeight, up_weight: QuantizedWeight, *, activation: str, **inputs: Any
) -> Tensor:
    gate, up = dequantize(gate_weight, x.dtype), dequantize(up_weight, x.dtype)
    return gated_linear(_prepared(x, **inputs), gate, up, activation=activation)


@reference
def quantized_qkv(x: Tensor, *parameters: Any, **inputs: Any) -> tuple[Tensor, ...]:
    prepared, layers = _prepared(x, **inputs), zip(parameters[:3], parameters[3:], strict=True)
    return tuple(F.linear(prepared, dequantize(weight, x.dtype), bias) for weight, bias in layers)


@reference
def quantized_moe(
    x: Tensor, w1: QuantizedWeight, w2: QuantizedWeight, topk_weights: Tensor, topk_ids: Tensor, **options: Any
) -> Tensor:
    up, down = dequantize(w1, x.dtype), dequantize(w2, x.dtype)
    return fused_moe(x, up, down, topk_weights, topk_ids, **options, w1_scale=None, w2_scale=None)


def _values(weight: QuantizedWeight, start: int, stop: int, dtype: torch.dtype) -> Tensor:
    """What the codes of those rows stand for, before zeros and scales."""
    if weight.format == "awq4":
        words = weight.codes[..., start // 8 : -(-stop // 8), :]
        return _rows_of_words(words, "awq4").narrow(-2, start % 8, stop - start).to(dtype)
    codes, bits = weight.codes[..., start:stop, :], FORMATS[weight.format].bits
    if weight.format in ("uint4", "uint8"):
        return _fields(codes, bits, range(32 // bits)).to(dtype)
    if weight.codebook is not None:
        return weight.codebook.to(dtype)[_fields(codes, 4, (1, 0)).int()]
    if weight.format == "mxfp4":  # a sign, two bits of exponent and one of mantissa
        nibbles = _fields(codes, 4, (0, 1))
        exponent, mantissa = (nibbles >> 1) & 3, nibbles & 1
        halves = torch.where(exponent == 0, mantissa, ((2 + mantissa) << exponent) >> 1).to(dtype)
        return torch.where(nibbles < 8, halves, -halves) / 2
    return codes.to(dtype)


def _scales(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    scales, nested = weight.scales, weight.nested
    if weight.format == "mxfp4":  # the byte is an fp32's exponent, but for 2 ** -127, which is subnormal
        return torch.where(scales == 0, 1 << 22, scales.int() << 23).view(torch.float32).to(dtype)
    if nested is None:
        return scales.to(dtype)
    outer = nested.scales.to(dtype)[torch.arange(scales.numel(), device=scales.device) // nested.block]
    return nested.codebook.to(dtype)[scales.int()] * outer.view(scales.shape) + nested.offset.to(dtype)


def _rows_of_words(words: Tensor, name: str) -> Tensor:
    """Unpack along the rows."""
    if name == "int8":
        return words
    bits = FORMATS[name].bits
    return _fields(words.mT, bits, AWQ_ORDER if name == "awq4" else range(32 // bits)).mT


def _fields(words: Tensor, bits: int, order: Sequence[int]) -> Tensor:
    """Unpack along the last dimension."""
    return torch.stack([(words >> (bits * place)) & (2**bits - 1) for place in order], -1).flatten(-2)


def _prepared(x: Tensor, norm_weight: Tensor | None, eps: float, offset: float, fp8_group: int | None) -> Tensor:
    if fp8_group is not None:
        return round_to_fp8(x, norm_weight=norm_weight, eps=eps, offset=offset, fp8_group=fp8_group)
    return x if norm_weight is None else rms_norm(x, (x.shape[-1],), norm_weight, eps, None, offset=offset)
