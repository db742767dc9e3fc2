from typing import Any, NamedTuple

import torch
from cuda.tile import PaddingMode

from tilegym.testing.tiles import Array, EmulationError, Tile

__all__ = ["Slice", "load_advanced_indexing"]


class Slice(NamedTuple):
    start: Any
    length: int


def load_advanced_indexing(
    array: Array,
    indices: tuple[Any, ...],
    *,
    padding_mode: PaddingMode,
    latency: int | None = None,
    allow_tma: bool | None = None,
) -> Tile:
    """One index is a tile, and the others are `Slice`s."""
    if padding_mode is not PaddingMode.ZERO:
        raise EmulationError("an indexed load is modelled with zero padding only")
    *outer, inner = array.data.stride()
    is_aligned = inner == 1 and all(stride * array.data.element_size() % 16 == 0 for stride in outer[2:])
    if array.ndim > 2 and allow_tma is not False and not is_aligned:
        raise EmulationError("tileiras 13.5 would give this indexed load to TMA, whose strides it does not suit")
    axes = [x.data.long() if isinstance(x, Tile) else int(x.start) + torch.arange(x.length) for x in indices]
    inside = [(axis >= 0) & (axis < size) for axis, size in zip(axes, array.shape, strict=True)]
    if not all(mask.any() for mask in inside):
        raise EmulationError(f"an indexed tile is wholly outside an array of shape {array.shape}")
    values = torch.zeros([len(axis) for axis in axes], dtype=array.data.dtype)
    sources = torch.meshgrid([axis[mask] for axis, mask in zip(axes, inside, strict=True)], indexing="ij")
    values[torch.meshgrid([mask.nonzero()[:, 0] for mask in inside], indexing="ij")] = array.data[sources]
    return Tile(values)
