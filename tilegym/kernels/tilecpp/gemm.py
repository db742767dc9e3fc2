"""The launcher of `gemm.cu`."""

from torch import Tensor

from tilegym.configs.cutile import gemm as configs
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.operands import cdiv, uses_tf32
from tilegym.kernels.tilecpp.launch import get_kernel, untuned
from tilegym.kernels.tilecpp.operands import dtype_problem, is_addressable, size_problem, strides_of, unit_of
from tilegym.kernels.tilecpp.registration import BACKEND


def _declines(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> str | None:
    results = a.shape[1 if trans_a else 0] * b.shape[0 if trans_b else 1]
    return dtype_problem(a, b) or size_problem(a.numel(), b.numel(), results)


@BACKEND.implements("matmul", declines=_declines, experimental=True)
def matmul(a: Tensor, b: Tensor, trans_a: bool, trans_b: bool) -> Tensor:
    a, b = a.T if trans_a else a, b.T if trans_b else b
    (m, k), n, gpu = a.shape, b.shape[1], gpu_of(a)
    if 0 in (m, n, k):
        return a.new_zeros((m, n))
    out, (a, a_transposed), (b, b_transposed) = a.new_empty((m, n)), _as_it_lies(a), _as_it_lies(b)
    unit = unit_of(a, b, out)
    tile = untuned(configs.gemm)(gpu, m, n, a.element_size(), False, unit > 1)
    layouts = {"UNIT": unit, "A_TRANSPOSED": a_transposed, "B_TRANSPOSED": b_transposed}
    sizes = {"TILE_M": tile.m, "TILE_N": tile.n, "TILE_K": tile.k}
    kernel = get_kernel("gemm.cu", "gemm", tile, ELEMENT=a.dtype, USES_TF32=uses_tf32(a), **sizes, **layouts)
    blocks = min(cdiv(m, tile.m) * cdiv(n, tile.n), tile.resident_blocks(gpu))
    kernel(blocks, a, b, out, m, n, k, *strides_of(a), *strides_of(b))
    return out


def _as_it_lies(x: Tensor) -> tuple[Tensor, bool]:
    """A matrix with dense rows, and whether it is the transpose of `x`."""
    if is_addressable(x):
        return x, False
    return (x.T, True) if is_addressable(x.T) else (x.contiguous(), False)
