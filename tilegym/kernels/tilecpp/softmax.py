"""The launcher of `softmax.cu`."""

from torch import Tensor

from tilegym.configs.cutile import softmax as configs
from tilegym.kernels.shared.operands import cdiv
from tilegym.kernels.shared.softmax import along
from tilegym.kernels.tilecpp.launch import get_kernel
from tilegym.kernels.tilecpp.operands import addressable, dtype_problem, size_problem, strides_of, unit_of
from tilegym.kernels.tilecpp.registration import BACKEND


def _declines(x: Tensor, *, dim: int) -> str | None:
    return dtype_problem(x) or size_problem(x.numel())


@BACKEND.implements("softmax", declines=_declines, experimental=True)
def softmax(x: Tensor, *, dim: int) -> Tensor:
    return along(dim, _launch, x)


def _launch(x: Tensor, out: Tensor) -> None:
    x, (rows, width) = addressable(x), x.shape
    tile = configs.softmax(width)
    sizes = {"ROWS": tile.rows, "COLUMNS": tile.columns, "RESIDENT": configs.holds_softmax_rows(width)}
    kernel = get_kernel("softmax.cu", "softmax", tile, ELEMENT=x.dtype, UNIT=unit_of(x, out), **sizes)
    kernel(cdiv(rows, tile.rows), x, out, rows, width, *strides_of(x))
