"""The launcher of `quantized_gemm.cu`."""

import operator
from ctypes import c_int32

from torch import Tensor

from tilegym._quantized import QuantizedWeight, most_few_rows
from tilegym.backend.implementation import needs_gradient
from tilegym.backend.tracing import run_while_tracing
from tilegym.configs.cuda import quantized_gemm as configs
from tilegym.kernels.cuda.launch import ELEMENTS, get_kernel
from tilegym.kernels.cuda.quantized_weight import as_macros, as_struct, has_dense_rows
from tilegym.kernels.cuda.tensor_maps import ALIGNMENT, TensorMap, has_aligned_rows
from tilegym.kernels.devices import gpu_at, gpu_of
from tilegym.kernels.shared.gemm import Product
from tilegym.kernels.shared.operands import cdiv, starts_aligned

MAX_SIZE = 2**30  # positions are added in int32

_THREADS, _SHARED_BYTES = 384, 227 * 1024  # as in quantized_gemm_tiles.cuh


def project(x: Tensor, products: list[Product], activation: str | None) -> None:
    for product in products:
        multiply(x, product.weight, product.bias, product.residual, product.out)
        if product.up_weight is not None:
            multiply(x, product.up_weight, None, product.out, product.out, activation=activation)


def defers(x: Tensor, m: int, weights: list[QuantizedWeight], transposed: bool) -> str | None:
    """Few rows with no gradients would go to cuTile, which is slow on a codebook, but has one launch for q, k and v."""
    if not (transposed or needs_gradient(x)) and m <= most_few_rows(weights[0]):
        is_faster = weights[0].codebook is not None and len(weights) < 3
        return None if is_faster else "cuTile's kernel is made for this many rows"
    # A trace may have symbols for sizes, and the estimates need numbers. All tilings are the same within 64 rows.
    rows = next((rows for rows in range(64, configs.MOST_ROWS_THAT_PAY + 1, 64) if m <= rows), None)
    for weight in weights:
        n, depth = map(operator.index, weight.shape[::-1] if transposed else weight.shape)
        is_cheap = weight.format == "uint4" and has_dense_rows(weight)
        if rows is None or not _pays(x.get_device(), rows, n, depth, is_cheap):
            return "it is as fast to unpack this weight first, for this many rows"
    return None


@run_while_tracing
def _pays(device: int, m: int, n: int, depth: int, is_cheap: bool) -> bool:
    return configs.pays(gpu_at(device).multiprocessors, m, n, depth, is_cheap)


def multiply(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    transposed: bool = False,
    activation: str | None = None,
) -> None:
    """Fills `out` with `x @ weight.T + bias + residual`, or if transposed with `x @ weight` and the same.

    With an activation the residual is a gate, which is activated and multiplies the rest. `out` may be the residual.
    """
    (m, n), depth = out.shape, x.shape[1]
    x, residual = _for_copy_engine(x), None if residual is None else _for_copy_engine(residual)
    result = out if _suits_copy_engine(out) else _empty_with_aligned_rows(out)
    macros = as_macros([weight]) | {"DENSE_ROWS": int(has_dense_rows(weight)), "TRANSPOSED": int(transposed)}
    macros |= {"GATED": int(activation is not None), "ACTIVATION": activation or "identity"}
    constants = as_struct(weight), None if bias is None else bias.contiguous()
    for part in configs.parts(gpu_of(x).multiprocessors, m, n, depth):
        tile = {"TILE_ROWS": part.rows, "SPLITS": part.splits, "SHARERS": part.sharers}
        get_kernel("quantized_gemm.cu", "quantized_gemm", ELEMENT=ELEMENTS[x.dtype], **macros, **tile).launch(
            x.get_device(),
            part.clusters * part.sharers * part.splits,
            _THREADS,
            _SHARED_BYTES,
            _in_boxes(x, part.rows),
            _in_boxes(result if residual is None else residual, part.rows // part.splits),
            _in_boxes(result, part.rows // part.splits),
            *constants,
            *map(c_int32, (residual is not None, m, n, depth, part.first_tile, part.end_tile)),
        )
    if result is not out:
        out.copy_(result)


def _in_boxes(matrix: Tensor, rows: int) -> TensorMap:
    return TensorMap(matrix[None, None], rows)


def _suits_copy_engine(matrix: Tensor) -> bool:
    return has_aligned_rows(matrix, may_repeat=False) and starts_aligned(matrix)


def _for_copy_engine(matrix: Tensor) -> Tensor:
    return matrix if _suits_copy_engine(matrix) else _empty_with_aligned_rows(matrix).copy_(matrix)


def _empty_with_aligned_rows(like: Tensor) -> Tensor:
    (rows, columns), unit = like.shape, ALIGNMENT // like.itemsize
    return like.new_empty((rows, cdiv(columns, unit) * unit))[:, :columns]
