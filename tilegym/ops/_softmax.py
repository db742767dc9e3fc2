"""Softmax."""

from typing import Any

import torch
from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import check_int, check_tensor, check_variants

_SOFTMAX = get_op("softmax")


def _result(x: Tensor, *, dim: int) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


@built_in(_SOFTMAX, "Tensor x, int dim", _result)
def softmax(x: Tensor, *, dim: int = -1, backend: str | None = None, **variant: Any) -> Tensor:
    """Softmax over `dim`, for any rank and row length."""
    check_variants("softmax", variant)
    check_tensor("x", x)
    rank = max(x.ndim, 1)
    check_int("dim", dim, -rank, rank - 1)
    return _SOFTMAX(backend, (x,), {"dim": dim})
