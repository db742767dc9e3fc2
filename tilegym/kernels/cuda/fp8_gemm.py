"""The launchers of `fp8_gemm.cu`."""

import math
from collections.abc import Sequence
from ctypes import c_int32
from typing import Any

import torch
from torch import Tensor

from tilegym._layout import SCALE_BLOCK, empty_product, span_of
from tilegym.kernels.cuda.launch import ELEMENTS, get_kernel
from tilegym.kernels.cuda.registration import BACKEND, implements
from tilegym.kernels.cuda.tensor_maps import ALIGNMENT, TensorMap, aligned
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.fp8_gemm import ScaledProduct, register
from tilegym.kernels.shared.operands import cdiv

MAX_SIZE = 2**30  # positions are added in int32

# As in fp8_gemm_tiles.cuh.
_CLUSTER, _ROWS, _HALF, _WARP_ROWS, _THREADS, _SHARED_BYTES = 2, 128, 128, 16, 384, 227 * 1024
_FLOAT8S = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


def _in_pairs(matrix: Tensor, rows: int) -> TensorMap:
    return TensorMap(aligned(matrix.contiguous()).view(-1).view(torch.int16).view(1, 1, matrix.shape[0], -1), rows)


def _launch(x: Tensor, weights: Sequence[Tensor], product: ScaledProduct | None, out: Tensor) -> None:
    """`weights` are one, or gate and up."""
    (m, n), k = out.shape, x.shape[1]
    x_scales, bias, residual, block_rows, scaling = None, None, None, 1, "none"
    scales: Sequence[Tensor | None] = [None]
    macros: dict[str, Any] = {"ELEMENT": "bf16", "SCALE": "f32", "GATE": "none"}
    if product is not None:
        x_scales, bias, residual = product.x.scales.float(), product.bias, product.residual
        x_scales = x_scales if span_of(x_scales) <= MAX_SIZE else x_scales.contiguous()
        given = [weight.scales for weight in product.weights]
        dtype = given[0].dtype if given[0].dtype == given[-1].dtype != torch.float64 else torch.float32
        scales = [each.to(dtype).contiguous() for each in given]
        block_rows, scaling = min(product.block[0], n), "by_row" if product.block[1] >= k else "by_block"
        macros = {"ELEMENT": ELEMENTS[out.dtype], "SCALE": ELEMENTS[dtype], "GATE": product.activation or "none"}
    macros |= {"FLOAT8": _FLOAT8S[x.dtype], "SCALING": scaling}
    tiles = cdiv(m, _CLUSTER * _ROWS) * cdiv(n * len(weights), 2 * _HALF)
    weight_maps, out_map = [_in_pairs(weight, _HALF) for weight in weights], _in_pairs(out, _WARP_ROWS)
    get_kernel("fp8_gemm.cu", "fp8_gemm", **macros).launch(
        x.get_device(),
        _CLUSTER * min(tiles, gpu_of(x).multiprocessors // _CLUSTER),
        _THREADS,
        _SHARED_BYTES,
        _in_pairs(x, _ROWS),
        weight_maps[0],
        weight_maps[-1],
        out_map if residual is None else _in_pairs(residual, _ROWS),
        out_map,
        x_scales,
        scales[0],
        scales[-1],
        None if bias is None else bias.contiguous(),
        *map(c_int32, (0, 0) if x_scales is None else x_scales.stride()),
        *map(c_int32, (m, n, cdiv(k, SCALE_BLOCK), block_rows, residual is not None)),
    )


def _size_problem(m: int, n: int, k: int, dtype: torch.dtype) -> str | None:
    if k % ALIGNMENT or n * dtype.itemsize % ALIGNMENT:
        return f"it takes a K that is a multiple of 16, and an N that is a multiple of {ALIGNMENT // dtype.itemsize}"
    if m > MAX_SIZE or n > MAX_SIZE or k > MAX_SIZE:
        return f"it takes sizes up to {MAX_SIZE}"
    return None


def _declines(x: Tensor, weight: Tensor, block: list[int], dtype: torch.dtype) -> str | None:
    n, k = weight.shape
    if block[1] < k and (block[0] != SCALE_BLOCK or block[1] != SCALE_BLOCK):
        return f"it takes blocks of {SCALE_BLOCK}x{SCALE_BLOCK}, or of whole rows"
    if dtype == torch.float32:
        return "its results are bf16 or fp16"
    return _size_problem(math.prod(x.shape[:-1]), n, k, dtype)


def _multiply(product: ScaledProduct, out: Tensor) -> None:
    _launch(product.x.values, [weight.values for weight in product.weights], product, out)


def _declines_matmul(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> str | None:
    if a.dtype != torch.float8_e4m3fn:
        return "it takes float8_e4m3fn only"
    x, weight = a.T if trans_a else a, b if trans_b else b.T
    if x.stride(1) != 1 or weight.stride(1) != 1:
        return "it takes operands that are dense along K"
    return _size_problem(x.shape[0], weight.shape[0], x.shape[1], a.dtype)


@implements("matmul", declines=_declines_matmul)
def matmul(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Tensor:
    x, weight, out = a.T if trans_a else a, b if trans_b else b.T, empty_product(a, b, trans_a, trans_b)
    if not (x.numel() and weight.numel()):  # a tensor with no elements has no tensor map
        return out.zero_()
    _launch(x, [weight], None, out)
    return out


register(BACKEND, _multiply, _declines)
