"""The launchers of `quantized.cu`, `quantized_moe.cu` and `dequantize.cu`, and the ops on quantised weights."""

import math
from ctypes import c_float, c_int32, c_uint32
from typing import Any

import torch
from torch import Tensor

from tilegym._quantized import FORMATS, QuantizedWeight
from tilegym.backend.implementation import tensors_in
from tilegym.configs.cuda import quantized as configs
from tilegym.kernels.cuda import quantized_gemm
from tilegym.kernels.cuda.launch import ELEMENTS, get_kernel
from tilegym.kernels.cuda.quantized_product import TILE_ROWS, launch_product
from tilegym.kernels.cuda.quantized_weight import as_macros, as_struct, problem_with
from tilegym.kernels.cuda.registration import BACKEND, implements
from tilegym.kernels.cuda.tensor_maps import aligned
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.gemm import Norm, Product
from tilegym.kernels.shared.moe import Gate
from tilegym.kernels.shared.operands import cdiv
from tilegym.kernels.shared.quantized import Experts, Launchers, register

_MAX_PRODUCTS, _THREADS, _OWN_WORDS = 3, 256, 4
_IDS = {torch.int32: "int", torch.int64: "i64"}


def dequantize(weight: QuantizedWeight, out: Tensor) -> None:
    macros = {"ELEMENT": ELEMENTS[out.dtype], "THREADS": _THREADS, "OWN_WORDS": _OWN_WORDS, "STACKED": out.ndim - 2}
    kernel, words = get_kernel("dequantize.cu", "dequantize", **macros, **as_macros([weight])), out.numel() // 8
    sizes = map(c_uint32, (weight.out_features, weight.in_features // 8, words))
    kernel.launch(out.get_device(), cdiv(words, _THREADS * _OWN_WORDS), _THREADS, 0, as_struct(weight), out, *sizes)


def project(
    x: Tensor, norm: Norm | None, fp8_group: int | None, products: list[Product], activation: str | None
) -> None:
    (m, depth), is_gated = x.shape, products[0].up_weight is not None
    if m > configs.MOST_ROWS:
        return quantized_gemm.project(x, products, activation)
    tiles = tuple(cdiv(product.out.shape[1] << is_gated, TILE_ROWS) for product in products)
    layout = configs.projection(gpu_of(x), m, tiles, depth, FORMATS[products[0].weight.format].bits)
    structs = [_product_struct(product) for product in products]
    gains, eps, offset = (None, 0.0, 0.0) if norm is None else (_dense(_narrowed(norm.weight)), norm.eps, norm.offset)
    has_strided_bias = any(each.bias is not None and not each.bias.is_contiguous() for each in products)
    launch_product(
        ("quantized.cu", "project"),
        layout,
        sum(cdiv(count, layout.tiles) for count in tiles),
        x,
        [weight for product in products for weight in (product.weight, product.up_weight) if weight is not None],
        (tuple((structs * _MAX_PRODUCTS)[:_MAX_PRODUCTS]), _dense(x), gains, c_float(eps), c_float(offset), c_int32(m)),
        has_copies=has_strided_bias or (norm is not None and gains is not norm.weight),
        GATED=int(is_gated),
        ACTIVATION=activation or "identity",
        NORMED=int(norm is not None),
        ROUNDED=int(fp8_group is not None),
        FP8_GROUP=fp8_group if fp8_group and fp8_group < depth else 0,
        GAINS=ELEMENTS[x.dtype if gains is None else gains.dtype],
    )


def _product_struct(product: Product) -> tuple[Any, ...]:
    weight = as_struct(product.weight)
    up_weight = weight if product.up_weight is None else as_struct(product.up_weight)
    addends = tuple(None if x is None else x.contiguous() for x in (product.bias, product.residual))
    return weight, up_weight, addends, product.out, product.out.shape[1]


def mix_experts(x: Tensor, experts: Experts, topk_weights: Tensor, topk_ids: Tensor) -> Tensor:
    (tokens, hidden), ids, out = x.shape, topk_ids.contiguous(), x.new_empty(x.shape)
    top_k, topk_weights = ids.shape[1], _narrowed(topk_weights).contiguous()
    inner = _expert_layer(_dense(x), top_k, experts.w1, experts.w1_bias, experts.gate, ids)
    rows = _expert_layer(inner, 1, experts.w2, experts.w2_bias, None, ids)
    types = {"ELEMENT": ELEMENTS[x.dtype], "ID": _IDS[ids.dtype], "ROUTING": ELEMENTS[topk_weights.dtype]}
    combine = get_kernel("quantized_combine.cu", "combine", awaits_inputs=True, **types)
    blocks, sizes = tokens * cdiv(hidden, _THREADS), map(c_int32, (top_k, experts.w1.shape[0], hidden))
    combine.launch(x.get_device(), blocks, _THREADS, 0, rows, ids, topk_weights, out, *sizes)
    return out


def _expert_layer(
    x: Tensor,
    choices_per_row: int,
    weight: QuantizedWeight,
    bias: Tensor | None,
    gate: Gate | None,
    ids: Tensor,
) -> Tensor:
    choices, (count, rows, depth), is_gated = ids.numel(), weight.shape, gate is not None
    width = rows >> is_gated
    out = x.new_empty((choices, width))
    up_row, step = (0, 1) if gate is None else (1, 2) if gate.interleaved else (width, 1)
    biases = (
        (None, None, 0, 0, 0) if bias is None else (bias, bias[:, up_row:], bias.stride(0), step * bias.stride(1), 0)
    )
    layer = (as_struct(weight, 0, step), as_struct(weight, up_row, step), biases, out, width)
    limit = math.inf if gate is None or gate.limit is None else gate.limit
    numbers = (limit, 1.0, 0.0) if gate is None else (limit, gate.alpha, gate.up_offset)
    layout = configs.experts(gpu_of(x), choices, count, cdiv(rows, TILE_ROWS), depth, FORMATS[weight.format].bits)
    launch_product(
        ("quantized_moe.cu", "experts"),
        layout,
        (choices if layout.tokens == 1 else count) * cdiv(rows, TILE_ROWS * layout.tiles),
        x,
        [weight],
        (layer, x, ids, *map(c_float, numbers), *map(c_int32, (choices, choices_per_row, count))),
        GATED=int(is_gated),
        ACTIVATION="identity" if gate is None else gate.activation,
        ID=_IDS[ids.dtype],
        MAX_CHOICES=configs.MOST_CHOICES,
    )
    return out


def _dense(x: Tensor) -> Tensor:
    return aligned(x.contiguous())


def _narrowed(x: Tensor) -> Tensor:
    """For the factors that may have any dtype. The kernels would take them to fp32 anyway."""
    return x.float() if x.dtype == torch.float64 else x


def _declines(x: Tensor | torch.dtype, *weights: QuantizedWeight) -> str | None:
    if (x if isinstance(x, torch.dtype) else x.dtype).itemsize != 2:
        return "it takes bf16 and fp16"
    if isinstance(x, torch.dtype):
        if weights[0].format != "codebook4":
            return "it unpacks only codebook4; the tile languages are as fast on the other formats"
        if math.prod(weights[0].shape) >= 2**34:
            return "it counts words in int32"
    else:
        rows = math.prod(x.shape[:-1]) if weights[0].codes.ndim == 2 else 1
        deepest = configs.deepest(rows) if rows <= configs.MOST_ROWS else quantized_gemm.MAX_SIZE
        if not all(0 < weight.in_features <= deepest for weight in weights):
            return f"it takes a K from 1 to {deepest} with this many rows"
    return next(filter(None, map(problem_with, weights)), None)


def _declines_experts(experts: Experts, choices: int) -> str | None:
    return f"it takes up to {configs.MOST_CHOICES} choices of an expert" if choices > configs.MOST_CHOICES else None


def _defers_experts(experts: Experts, choices: int) -> str | None:
    is_crowded = choices * FORMATS[experts.w1.format].bits > 64 * experts.w1.shape[0]
    return "`wgmma` is faster on this many tokens for each expert" if is_crowded else None


def _defers_projection(x: Tensor, weights: list[QuantizedWeight]) -> str | None:
    rows = math.prod(x.shape[:-1])
    return None if rows <= configs.MOST_ROWS else quantized_gemm.defers(x, rows, weights, transposed=False)


def _declines_gradient(grad: Tensor, weight: QuantizedWeight, total: Tensor | None) -> str | None:
    if grad.itemsize != 2:
        return "it takes bf16 and fp16"
    if torch.float64 in [tensor.dtype for tensor in tensors_in(weight)]:
        return "it has no float64 kernels"
    if grad.shape[0] > quantized_gemm.MAX_SIZE or weight.in_features > quantized_gemm.MAX_SIZE:
        return f"it takes sizes up to {quantized_gemm.MAX_SIZE}"
    return problem_with(weight)


def _defers_gradient(grad: Tensor, weight: QuantizedWeight, total: Tensor | None) -> str | None:
    return quantized_gemm.defers(grad, grad.shape[0], [weight], transposed=True)


@implements("quantized_input_gradient", declines=_declines_gradient, defers=_defers_gradient)
def quantized_input_gradient(grad: Tensor, weight: QuantizedWeight, total: Tensor | None) -> Tensor:
    out = grad.new_empty((grad.shape[0], weight.in_features))
    if not (grad.numel() and out.numel()):  # a tensor with no elements has no tensor map
        return out.zero_() if total is None else out.copy_(total)
    quantized_gemm.multiply(grad, weight, None, total, out, transposed=True)
    return out


_LAUNCHERS = Launchers(
    dequantize,
    project,
    mix_experts,
    quantized_gemm.MAX_SIZE,
    _declines_experts,
    _defers_experts,
    leads=True,
    defers_projection=_defers_projection,
)
register(BACKEND, _LAUNCHERS, _declines)
