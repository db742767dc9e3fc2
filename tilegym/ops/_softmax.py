"""Softmax."""

from typing import Any

import torch
from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._buckets import BY_ROWS
from tilegym.ops._checks import as_keywords, check_int, check_tensor, check_variants
from tilegym.ops._gradients.softmax import SOFTMAX_TRAINING

_SOFTMAX = get_op("softmax")


def _result(x: Tensor, *, dim: int) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


@built_in(_SOFTMAX, "Tensor x, int dim", _result, training=SOFTMAX_TRAINING, buckets=BY_ROWS)
def softmax(x: Tensor, *placed: bool | None, dim: int = -1, backend: str | None = None, **variant: Any) -> Tensor:
    """Softmax over `dim`.

    Args:
        x: of any rank, row length and float dtype.
        placed: NVIDIA's `use_tma` may follow x, to no effect.

    Returns:
        A tensor of x's shape and dtype.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or `dim` is out of range.

    Example:
        >>> ops.softmax(torch.tensor([1.0, 1.0, -torch.inf]))
        tensor([0.5000, 0.5000, 0.0000])
    """
    if placed:
        use_tma = as_keywords("softmax", 1, placed, ("use_tma",), variant)["use_tma"]
        if use_tma is not None and not isinstance(use_tma, bool):  # torch has the dim in this place
            raise TypeError(f"use_tma: expected a bool, got {type(use_tma).__name__}; pass a dim as `dim=`")
    check_variants("softmax", variant)
    check_tensor("x", x)
    rank = max(x.ndim, 1)
    check_int("dim", dim, -rank, rank - 1)
    return _SOFTMAX(backend, (x,), {"dim": dim})
