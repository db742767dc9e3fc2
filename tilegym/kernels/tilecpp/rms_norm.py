"""The launcher of `rms_norm.cu`."""

import math

from torch import Tensor

from tilegym.configs.cutile import rms_norm as configs
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.operands import cdiv
from tilegym.kernels.tilecpp.launch import get_kernel, untuned
from tilegym.kernels.tilecpp.operands import addressable, dtype_problem, size_problem, strides_of, unit_of
from tilegym.kernels.tilecpp.registration import BACKEND


def _declines(
    x: Tensor, _shape: tuple[int, ...], weight: Tensor | None, _eps: float, bias: Tensor | None, *, offset: float
) -> str | None:
    return dtype_problem(x, weight, bias) or size_problem(x.numel())


@BACKEND.implements("rms_norm", declines=_declines, experimental=True)
def rms_norm(
    input: Tensor,
    normalized_shape: tuple[int, ...],
    weight: Tensor | None,
    eps: float,
    bias: Tensor | None,
    *,
    offset: float,
) -> Tensor:
    out, width = input.new_empty(input.shape), math.prod(normalized_shape)
    if out.numel() == 0:
        return out
    x, rows = addressable(input.reshape(-1, width)), out.view(-1, width)
    weight, bias = (None if each is None else addressable(each.flatten()) for each in (weight, bias))
    tile = untuned(configs.rms_norm)(gpu_of(x), width)
    kernel = get_kernel(
        "rms_norm.cu",
        "rms_norm",
        tile,
        ELEMENT=x.dtype,
        UNIT=unit_of(x, rows, weight, bias),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        WIDTH=width,
        HAS_WEIGHT=weight is not None,
        WEIGHT=(x if weight is None else weight).dtype,
        HAS_BIAS=bias is not None,
        BIAS=(x if bias is None else bias).dtype,
    )
    kernel(cdiv(x.shape[0], tile.rows), x, weight, bias, rows, x.shape[0], *strides_of(x), float(eps), float(offset))
    return out
