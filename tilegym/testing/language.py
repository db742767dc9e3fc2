"""A PyTorch model of the `cuda.tile` calls that tilegym's kernels use. The emulator puts it in the place of `ct`.

What cuTile leaves undetermined is NaN here, and what it leaves undefined raises.
"""

import builtins
import functools
import math
import operator
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from cuda.tile import PaddingMode, RoundingMode
from torch import Tensor

from tilegym.testing.tiles import DTYPES, FLOAT8S, TFLOAT32, Array, DType, EmulationError, Tile, promoted, unwrap

__all__ = ["Array", "PaddingMode", "RoundingMode"]  # beside the functions below, these stand for cuTile's own

Shape = tuple[int, ...]

int32, int64, float32, tfloat32 = DTYPES[torch.int32], DTYPES[torch.int64], DTYPES[torch.float32], TFLOAT32
uint8, int16 = DTYPES[torch.uint8], DTYPES[torch.int16]
float16, bfloat16, float64 = DTYPES[torch.float16], DTYPES[torch.bfloat16], DTYPES[torch.float64]
float8_e4m3fn, float8_e5m2 = DTYPES[torch.float8_e4m3fn], DTYPES[torch.float8_e5m2]

_PADDING = {PaddingMode.ZERO: 0.0, PaddingMode.NEG_INF: -math.inf, PaddingMode.POS_INF: math.inf}

running = threading.local()  # `block` and `grid` of the block that this thread runs


def bid(axis: int) -> int:
    return running.block[axis]


def num_blocks(axis: int) -> int:
    return running.grid[axis]


def cdiv(x: Any, y: Any) -> Any:
    return -(-x // y)


def num_tiles(array: Array, axis: int, shape: Shape) -> int:
    return cdiv(array.shape[axis], shape[axis])


def static_iter(iterable: Iterable[Any]) -> Iterable[Any]:
    return iterable


def static_eval(value: Any) -> Any:
    return value


def assume_divisible_by(x: Any, divisor: int) -> Any:
    if x % divisor:
        raise EmulationError(f"{operator.index(x)} was promised to divide by {divisor}")
    return x


def grid_dependency_control_wait() -> None:
    """Emulated launches run one after the other."""


def grid_dependency_control_launch_dependents() -> None:
    """Likewise."""


def load(
    array: Array,
    index: tuple[Any, ...],
    shape: Shape,
    *,
    padding_mode: PaddingMode = PaddingMode.UNDETERMINED,
    latency: int | None = None,
    allow_tma: bool | None = None,
) -> Tile:
    if not shape:
        return Tile(_region(array, index, (1,) * array.ndim).reshape(()).clone())
    region = _region(array, index, shape)
    if region.shape == shape:
        return Tile(region.clone())
    junk = math.nan if region.is_floating_point() else torch.iinfo(region.dtype).max
    padded = torch.full(shape, _PADDING.get(padding_mode, junk), dtype=region.dtype)
    padded[tuple(map(slice, region.shape))] = region
    return Tile(padded)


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


def store(
    array: Array,
    index: tuple[Any, ...],
    tile: Tile,
    *,
    latency: int | None = None,
    allow_tma: bool | None = None,
) -> None:
    region = _region(array, index, tile.shape)
    region.copy_(_storable(tile, array)[tuple(map(slice, region.shape))])


def gather(
    array: Array, indices: Any, *, mask: Any = True, padding_value: float = 0, check_bounds: bool = True
) -> Tile:
    at, inside = _elements(array, indices, mask)
    if not (check_bounds or (inside | ~torch.as_tensor(unwrap(mask))).all()):
        raise EmulationError(f"an unchecked gather leaves an array of shape {array.shape}")
    values = torch.full(inside.shape, padding_value, dtype=array.data.dtype)
    values[inside] = array.data[at]
    return Tile(values)


def scatter(array: Array, indices: Any, value: Any, *, mask: Any = True) -> None:
    at, inside = _elements(array, indices, mask)
    array.data[at] = _storable(value, array).expand(inside.shape)[inside]


def full(shape: Shape, fill_value: float, dtype: DType) -> Tile:
    return Tile(torch.full(_checked(shape), fill_value, dtype=dtype.storage))


def zeros(shape: Shape, dtype: DType) -> Tile:
    return full(shape, 0, dtype)


def arange(size: int, *, dtype: DType) -> Tile:
    return Tile(torch.arange(*_checked((size,)), dtype=dtype.storage))


def extract(x: Tile, index: tuple[Any, ...], shape: Shape) -> Tile:
    return Tile(_region(Array(x.data), index, shape))


def broadcast_to(x: Tile, shape: Shape) -> Tile:
    return Tile(x.data.expand(_checked(shape)))


def bitcast(x: Tile, dtype: DType) -> Tile:
    return Tile(x.data.view(dtype.storage))


def pack_to_bytes(x: Tile) -> Tile:
    return Tile(x.data.contiguous().flatten().view(torch.uint8))


def unpack_from_bytes(x: Tile, dtype: DType) -> Tile:
    return Tile(x.data.view(dtype.storage))


def cat(tiles: tuple[Tile, Tile], axis: int) -> Tile:
    if tiles[0].shape != tiles[1].shape:
        raise EmulationError(f"cat needs two tiles of one shape, got {tiles[0].shape} and {tiles[1].shape}")
    return Tile(torch.cat([tile.data for tile in tiles], axis))


def mma(x: Tile, y: Tile, acc: Tile, *, use_fast_acc: bool = False) -> Tile:
    if x.dtype != y.dtype:
        raise EmulationError(f"mma does not promote {x.dtype} and {y.dtype}")
    return Tile(torch.addmm(acc.data, x.data.to(acc.data.dtype), y.data.to(acc.data.dtype)))


def where(condition: Any, x: Any, y: Any) -> Tile:
    x, y = promoted(x, y)
    return Tile(torch.where(torch.as_tensor(unwrap(condition)), x, y))


def truediv(x: Any, y: Any, *, rounding_mode: RoundingMode | None = None, flush_to_zero: bool = False) -> Tile:
    return x / y


def wrapping_add(x: Tile, y: Tile | int) -> Tile:
    return Tile((x.data.long() + unwrap(y)).to(x.data.dtype))


def wrapping_sub(x: Tile, y: Tile | int) -> Tile:
    return Tile((x.data.long() - unwrap(y)).to(x.data.dtype))


def wrapping_mul(x: Tile, y: Tile | int) -> Tile:
    return Tile((x.data.long() * unwrap(y)).to(x.data.dtype))


def cumsum(x: Tile, axis: int = 0, *, reverse: bool = False) -> Tile:
    if reverse:
        return Tile(x.data.flip(axis).cumsum(axis, dtype=x.data.dtype).flip(axis))
    return Tile(x.data.cumsum(axis, dtype=x.data.dtype))


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tile]:
    return lambda x, *, rounding_mode=None, flush_to_zero=False: Tile(function(x.data))


def _extremum(of_tensors: Callable[[Tensor, Tensor], Tensor], of_numbers: Callable[[Any, Any], Any]) -> Any:
    def extremum(x: Any, y: Any, *, propagate_nan: bool = False) -> Any:
        if not isinstance(x, Tile) and not isinstance(y, Tile):
            return of_numbers(x, y)
        x, y = promoted(x, y)
        dtype = torch.result_type(x, y)
        x, y = torch.as_tensor(x, dtype=dtype), torch.as_tensor(y, dtype=dtype)
        result = of_tensors(x, y)
        return Tile(result.masked_fill(x.isnan() | y.isnan(), math.nan) if propagate_nan else result)

    return extremum


def _reduction(function: Callable[..., Tensor], in_place_of_nan: float | None = None) -> Callable[..., Tile]:
    def reduce(
        x: Tile, axis: int | Shape | None = None, *, keepdims: bool = False, propagate_nan: bool = False
    ) -> Tile:
        data = x.data
        if in_place_of_nan is not None and data.is_floating_point() and not propagate_nan:
            data = data.masked_fill(data.isnan(), in_place_of_nan)
        return Tile(function(data, tuple(range(data.ndim)) if axis is None else axis, keepdims).to(data.dtype))

    return reduce


abs, exp2, log, rsqrt, tanh = map(_unary, (torch.abs, torch.exp2, torch.log, torch.rsqrt, torch.tanh))
exp, log2, sqrt = map(_unary, (torch.exp, torch.log2, torch.sqrt))
# cuTile's maxima and minima pass over NaN unless told, where torch's return it.
maximum, minimum = _extremum(torch.fmax, builtins.max), _extremum(torch.fmin, builtins.min)
max, min, sum = _reduction(torch.amax, -math.inf), _reduction(torch.amin, math.inf), _reduction(torch.sum)


def _checked(shape: Shape) -> Shape:
    if any(size < 1 or size & (size - 1) for size in shape):
        raise EmulationError(f"a tile's sides must be powers of two, got {shape}")
    return shape


def _region(array: Array, index: tuple[Any, ...], shape: Shape) -> Tensor:
    """The part of a tile that lies inside its array."""
    starts = [operator.index(i) * size for i, size in zip(index, _checked(shape), strict=True)]
    if not all(0 <= start < size for start, size in zip(starts, array.shape, strict=True)):
        raise EmulationError(f"the {shape} tile at {starts} is wholly outside an array of shape {array.shape}")
    return array.data[tuple(slice(start, start + size) for start, size in zip(starts, shape, strict=True))]


def _elements(array: Array, indices: Any, mask: Any) -> tuple[tuple[Tensor, ...], Tensor]:
    """The indices that are unmasked and in bounds, and where in the tile those are."""
    indices = indices if isinstance(indices, tuple) else (indices,)
    axes = torch.broadcast_tensors(*(torch.as_tensor(unwrap(index)) for index in indices))
    bounded = ((axis >= 0) & (axis < size) for axis, size in zip(axes, array.shape, strict=True))
    inside = functools.reduce(operator.and_, bounded) & unwrap(mask)
    return tuple(axis[inside] for axis in axes), inside


def _storable(value: Any, array: Array) -> Tensor:
    data = torch.as_tensor(unwrap(value))
    dtype = array.data.dtype
    widens = data.dtype not in FLOAT8S and dtype not in FLOAT8S and torch.promote_types(data.dtype, dtype) == dtype
    if data.is_floating_point() and data.dtype != dtype and not widens:
        raise EmulationError(f"storing {data.dtype} in an array of {array.dtype} needs an explicit astype")
    return data.to(dtype)
