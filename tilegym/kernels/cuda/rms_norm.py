"""The launcher of `rms_norm.cu`."""

from ctypes import c_float
from typing import Any

from torch import Tensor

from tilegym.kernels.cuda.launch import ELEMENTS, get_kernel
from tilegym.kernels.cuda.registration import implements
from tilegym.kernels.cuda.row_stream import are_aligned, defers_outside_a_step, on_boundary, problem_with
from tilegym.kernels.shared.operands import cdiv

_WIDEST = 8192


def _declines(x: Tensor, residual: Tensor, weight: Tensor | None, *_: Any, **__: Any) -> str | None:
    if weight is None:
        return "it takes a weight"
    return f"a block holds a row of up to {_WIDEST}" if x.shape[-1] > _WIDEST else problem_with(x, residual, weight)


@implements("rms_norm_add", declines=_declines, defers=defers_outside_a_step, leads=True)
def rms_norm_add(x: Tensor, residual: Tensor, weight: Tensor, eps: float, *, offset: float) -> Tensor:
    out, macros = x.new_empty(x.shape), {"ELEMENT": ELEMENTS[x.dtype], "DEPTH": x.shape[-1]}
    kernel = get_kernel("rms_norm.cu", "rms_norm_add_row", are_aligned(weight), **macros)
    arguments = (*map(on_boundary, (x, residual, weight)), out, c_float(eps), c_float(offset))
    kernel.launch(x.get_device(), 1, 32 * cdiv(x.shape[-1], 256), 0, *arguments)
    return out
