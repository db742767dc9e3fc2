"""The layouts that the kernels take: a dense last axis, and sizes and strides in 32 bits."""

import torch
from torch import Tensor

from tilegym.kernels.cuda.launch import ELEMENTS
from tilegym.kernels.shared.operands import starts_aligned

MAX_ELEMENTS = 2**31 - 2**16  # which leaves room for the positions in a last tile


def size_problem(*counts: int) -> str | None:
    return "it indexes with 32 bits" if any(count > MAX_ELEMENTS for count in counts) else None


def dtype_problem(*tensors: Tensor | None) -> str | None:
    return None if all(x is None or x.dtype in ELEMENTS for x in tensors) else "it takes bf16, fp16 and fp32 only"


def strides_of(x: Tensor) -> list[int]:
    """Of all axes but the last. An axis of one element may have any stride, so it gets one that suits."""
    return [x.shape[-1] if size == 1 else stride for size, stride in zip(x.shape[:-1], x.stride(), strict=False)]


def is_addressable(x: Tensor) -> bool:
    span = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (x.shape[-1] == 1 or x.stride(-1) == 1) and 0 not in strides_of(x) and span < MAX_ELEMENTS


def addressable(x: Tensor) -> Tensor:
    return x if is_addressable(x) else x.contiguous()


def unit_of(first: Tensor, *others: Tensor | None) -> int:
    """The UNIT of tiles.cuh."""
    unit = 16 // first.element_size()
    arrays = (x for x in (first, *others) if x is not None)
    suits = all(starts_aligned(x) and all(n % unit == 0 for n in (x.shape[-1], *strides_of(x))) for x in arrays)
    return unit if suits else 1


def for_tma(x: Tensor) -> Tensor:
    """`x`, whose width is whole 16 bytes, or a copy if its rows do not start on such boundaries."""
    return x if is_addressable(x) and unit_of(x) > 1 else x.clone(memory_format=torch.contiguous_format)


def strided(x: Tensor) -> tuple[Tensor | int, ...]:
    """The arguments for a STRIDED of tiles.cuh."""
    return x, *strides_of(x)
