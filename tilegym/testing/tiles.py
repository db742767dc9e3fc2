"""Tiles and arrays as the emulator holds them: torch tensors, with cuTile's rules and without torch's extras."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class EmulationError(RuntimeError):
    """A kernel did something that cuTile refuses, or leaves undefined.

    Example:
        >>> from tilegym import testing
        >>> import cuda.tile as ct
        >>> @ct.kernel
        ... def past_the_end(x):
        ...     ct.load(x, (5,), (2,))
        >>> testing.emulate_launch((1,), past_the_end, (torch.zeros(4),))
        Traceback (most recent call last):
        tilegym.testing.tiles.EmulationError: ...
    """


class DType:
    """A cuTile dtype. Calling it converts a scalar."""

    def __init__(self, name: str, storage: torch.dtype) -> None:
        self.name, self.storage = name, storage

    def __call__(self, value: Any) -> "Tile":
        return Tile(torch.as_tensor(unwrap(value)).to(self.storage))

    def __repr__(self) -> str:
        return self.name


_NAMES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
)
DTYPES = {getattr(torch, name): DType(name, getattr(torch, name)) for name in _NAMES}
TFLOAT32 = DType("tfloat32", torch.float32)
FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2)  # they can be moved, converted and fed to `mma`, and no more


def unwrap(value: Any) -> Any:
    return value.data if isinstance(value, Tile) else value


def promoted(*values: Any) -> list[Any]:
    """Unwrap operands and bring the tiles among them to one dtype; torch would not let a 0-d one have a say."""
    data = [unwrap(value) for value in values]
    if (
        len(data) == 2
        and isinstance(data[0], Tensor)
        and isinstance(data[1], Tensor)
        and data[0].dtype != data[1].dtype
    ):
        common = torch.promote_types(data[0].dtype, data[1].dtype)
        return [operand.to(common) for operand in data]
    return data


def _binary(function: Callable[[Any, Any], Tensor]) -> tuple[Callable[..., "Tile"], Callable[..., "Tile"]]:
    return lambda a, b: Tile(function(*promoted(a, b))), lambda a, b: Tile(function(*promoted(b, a)))


class Tile:
    """An immutable tile. With no dimensions it is a scalar, and can steer a branch or a loop."""

    __slots__ = ("data",)

    def __init__(self, data: Tensor) -> None:
        self.data = data

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __and__, __rand__ = _binary(operator.and_)
    __or__, __ror__ = _binary(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor)
    __lshift__, __rlshift__ = _binary(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift)
    __lt__, __gt__ = _binary(operator.lt)
    __le__, __ge__ = _binary(operator.le)
    __eq__, __ne__ = _binary(operator.eq)[0], _binary(operator.ne)[0]  # type: ignore[assignment]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def dtype(self) -> DType:
        return DTYPES[self.data.dtype]

    def astype(self, dtype: DType) -> "Tile":
        data = self.data
        if dtype.storage in FLOAT8S and data.dtype != dtype.storage:  # the GPU's conversion saturates
            limit = torch.finfo(dtype.storage).max
            data = data.float().clamp(-limit, limit)
        data = data.to(dtype.storage)
        if dtype is TFLOAT32:  # 10 bits of mantissa
            data = torch.where(data.isfinite(), ((data.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32), data)
        return Tile(data)

    def reshape(self, shape: tuple[int, ...]) -> "Tile":
        return Tile(self.data.reshape(shape))

    def transpose(self) -> "Tile":
        if self.data.ndim != 2:
            raise EmulationError(f"transpose() needs two dimensions, got {self.shape}")
        return Tile(self.data.T)

    def permute(self, axes: tuple[int, ...]) -> "Tile":
        return Tile(self.data.permute(axes))

    def __getitem__(self, index: Any) -> "Tile":
        if any(item is not None and item != slice(None) for item in (index if isinstance(index, tuple) else (index,))):
            raise EmulationError("a tile can be indexed only to add dimensions")
        return Tile(self.data[index])

    def __invert__(self) -> "Tile":
        return Tile(~self.data)

    def __neg__(self) -> "Tile":
        return Tile(-self.data)

    def __divmod__(self, other: Any) -> tuple["Tile", "Tile"]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple["Tile", "Tile"]:
        return other // self, other % self

    def __bool__(self) -> bool:
        return bool(self._scalar())

    def __index__(self) -> int:
        return operator.index(self._scalar())

    def _scalar(self) -> Any:
        if self.data.ndim:
            raise EmulationError(f"expected a scalar, got a tile of shape {self.shape}")
        return self.data.item()


class Array:
    """A kernel's view of a tensor."""

    def __init__(self, data: Tensor) -> None:
        self.data, self.shape, self.ndim, self.dtype = data, tuple(data.shape), data.ndim, DTYPES[data.dtype]

    def slice(self, axis: int, start: Any, stop: Any) -> "Array":
        start, stop = operator.index(start), operator.index(stop)
        if not (0 <= start < self.shape[axis] and start <= stop <= self.shape[axis]):
            raise EmulationError(f"the slice {start}:{stop} leaves axis {axis} of an array of shape {self.shape}")
        return Array(self.data.narrow(axis, start, stop - start))

    def tiled_view(self, shape: tuple[int, ...], *, padding_mode: Any, traversal_steps: tuple[int, ...]) -> "TiledView":
        if padding_mode.name != "ZERO":
            raise EmulationError("a tiled view is modelled with zero padding only")
        return TiledView(self.data, shape, traversal_steps)


class TiledView:
    """Tiles whose origins lie `steps` apart, so that they may overlap."""

    def __init__(self, data: Tensor, shape: tuple[int, ...], steps: tuple[int, ...]) -> None:
        self.data, self.shape, self.steps = data, shape, steps

    def load(self, index: tuple[Any, ...], *, latency: int | None = None) -> Tile:
        starts = [operator.index(i) * step for i, step in zip(index, self.steps, strict=True)]
        if not all(0 <= start < size for start, size in zip(starts, self.data.shape, strict=True)):
            raise EmulationError(f"the tile at {starts} is wholly outside an array of shape {tuple(self.data.shape)}")
        region = self.data[tuple(slice(start, start + size) for start, size in zip(starts, self.shape, strict=True))]
        padded = torch.zeros(self.shape, dtype=region.dtype)
        padded[tuple(map(slice, region.shape))] = region
        return Tile(padded)
