"""The launcher of `quantized_gemm.cu`."""

from ctypes import c_int32

from torch import Tensor

from tilegym._quantized import QuantizedWeight
from tilegym.configs.cuda import quantized_gemm as configs
from tilegym.kernels.cuda.launch import ELEMENTS, get_kernel
from tilegym.kernels.cuda.quantized_weight import as_macros, as_struct, has_dense_rows
from tilegym.kernels.cuda.tensor_maps import ALIGNMENT, TensorMap, has_aligned_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.gemm import Product
from tilegym.kernels.shared.operands import cdiv, starts_aligned

MAX_SIZE = 2**30  # positions are added in int32

SWITCHES = {"ORDER": 0, "EXCHANGE": 0}
_THREADS, _SHARED_BYTES = 384, 227 * 1024  # as in quantized_gemm_tiles.cuh


def project(x: Tensor, products: list[Product], activation: str | None) -> None:
    for weight, up_weight, bias, residual, out in (vars(product).values() for product in products):
        multiply(x, weight, bias, residual, out)
        if up_weight is not None:
            multiply(x, up_weight, None, out, out, activation=activation)


def defers(m: int, weights: list[QuantizedWeight], transposed: bool) -> str | None:
    if not transposed and m <= (256 if weights[0].codebook is None else 128):
        return "cuTile's kernel takes this many rows"
    is_faster = m <= 512 and weights[0].out_features * weights[0].in_features >= 2**23
    return None if is_faster else "it is faster to unpack this weight once for this many rows"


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
        tile = {"TILE_ROWS": part.rows, "SPLITS": part.splits, "SHARERS": part.sharers, **SWITCHES}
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
