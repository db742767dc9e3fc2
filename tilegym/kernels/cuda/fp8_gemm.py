"""The launcher of `fp8_gemm.cu`."""

import math
from ctypes import c_int32

import torch
from torch import Tensor

from tilegym._layout import SCALE_BLOCK
from tilegym.kernels.cuda.launch import ELEMENTS, get_kernel
from tilegym.kernels.cuda.registration import implements
from tilegym.kernels.cuda.tensor_maps import ALIGNMENT, TensorMap, aligned
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.operands import cdiv

MAX_SIZE = 2**30  # positions are added in int32

# As in fp8_gemm.cu.
_ROWS, _COLUMNS, _WARP_ROWS, _THREADS, _SHARED_BYTES = 256, 128, 16, 384, 225 * 1024
_FLOAT8S = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


def _declines(
    A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block_size: list[int], dtype: torch.dtype, **terms: Tensor | None
) -> str | None:
    if any(term is not None for term in terms.values()):
        return "it adds no bias and no residual"
    if block_size[0] != SCALE_BLOCK or block_size[1] != SCALE_BLOCK:
        return f"it takes blocks of {SCALE_BLOCK}x{SCALE_BLOCK}"
    if dtype == torch.float32:
        return "its results are bf16 or fp16"
    if B.shape[1] % ALIGNMENT or B.shape[0] * dtype.itemsize % ALIGNMENT:
        return "it takes a K that is a multiple of 16, and an N that is a multiple of 8"
    if math.prod(A.shape[:-1]) > MAX_SIZE or B.shape[0] > MAX_SIZE or B.shape[1] > MAX_SIZE:
        return f"it takes sizes up to {MAX_SIZE}"
    return None


def _in_pairs(matrix: Tensor, rows: int) -> TensorMap:
    return TensorMap(aligned(matrix.contiguous()).view(-1).view(torch.int16).view(1, 1, matrix.shape[0], -1), rows)


@implements("w8a8_block_fp8_matmul", declines=_declines)
def w8a8_block_fp8_matmul(
    A: Tensor, B: Tensor, As: Tensor, Bs: Tensor, block_size: list[int], output_dtype: torch.dtype, **_: None
) -> Tensor:
    m, (n, k) = math.prod(A.shape[:-1]), B.shape
    out = A.new_empty((*A.shape[:-1], n), dtype=output_dtype)
    if not (m and n and k):  # a tensor with no elements has no tensor map
        return out.zero_()
    rows, (columns, steps) = cdiv(m, _ROWS), Bs.shape
    get_kernel("fp8_gemm.cu", "fp8_gemm", ELEMENT=ELEMENTS[output_dtype], FLOAT8=_FLOAT8S[A.dtype]).launch(
        A.get_device(),
        min(rows * columns, gpu_of(A).multiprocessors),
        _THREADS,
        _SHARED_BYTES,
        _in_pairs(A.reshape(m, k), _ROWS),
        _in_pairs(B, _COLUMNS),
        TensorMap(out.view(1, 1, m, n), _WARP_ROWS),
        As.reshape(m, steps).T.float().contiguous(),
        Bs.float().contiguous(),
        *map(c_int32, (m, rows, columns, steps)),
    )
    return out
