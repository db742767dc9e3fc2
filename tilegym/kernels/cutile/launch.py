"""Launching a cuTile kernel: the right device and stream, optional arrays, huge arrays and huge grids."""

import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs import Gpu, describe_gpu
from tilegym.configs.cutile import Config

MAX_BLOCKS = 2**24 - 1  # cuTile's limit on a grid axis
INT32_LIMIT = 2**31

Grid = tuple[int, ...]
_PLAIN, _ABSENT, _HUGE = range(3)


@dataclass(frozen=True)
class StandIn:
    """Takes the GPU's place: `tilegym.testing` emulates launches through one, or compiles them for any GPU."""

    gpu: Gpu
    launch: Callable[[Grid, ct.kernel, tuple[Any, ...]], None]


stand_in: StandIn | None = None


def gpu_of(x: Tensor) -> Gpu:
    return describe_gpu(x.get_device()) if stand_in is None or x.is_cuda else stand_in.gpu


class Kernel:
    """Decorates a cuTile function `f(first_block, tile, *arguments)` that runs on a grid of one axis.

    Its block number is `first_block + ct.bid(0)`, because a grid past cuTile's limit takes several launches.
    An argument annotated `ct.Array | None` may be None, which compiles out the code that tests for it.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._variants: dict[tuple[Any, ...], ct.kernel] = {}

    def launch(self, blocks: int, tile: Config, *arguments: Any) -> None:
        """Run on the current stream of the first argument's device."""
        self.bind(blocks, tile, *arguments)(*arguments)

    def bind(self, blocks: int, tile: Config, *arguments: Any) -> Callable[..., None]:
        """A function that launches on any arguments with the device, sizes and strides of these."""
        device = arguments[0].get_device()
        key = (tile.occupancy, tile.warps, tile.cluster, _kinds(arguments))
        kernel = self._variants.get(key) or self._variants.setdefault(key, self._variant(*key))
        runs = [(first, (min(blocks - first, MAX_BLOCKS),)) for first in range(0, blocks, MAX_BLOCKS)]

        def on_gpu(*arguments: Any) -> None:
            if device != torch._C._cuda_getDevice():
                with torch.cuda.device(device):
                    return on_gpu(*arguments)
            stream = torch._C._cuda_getCurrentRawStream(device)  # `torch.cuda.current_stream()` costs a launch's time
            for first, grid in runs:
                ct.launch(
                    stream, grid, kernel, (first, tile, *arguments), programmatic_dependent_launch=tile.starts_early
                )
            return None

        def on_stand_in(*arguments: Any) -> None:
            assert stand_in is not None
            for first, grid in runs:
                stand_in.launch(grid, kernel, (first, tile, *arguments))

        return on_gpu if device >= 0 else on_stand_in

    def _variant(
        self, occupancy: int | None, warps: int | None, cluster: int | None, kinds: tuple[Any, ...]
    ) -> ct.kernel:
        """cuTile reads how to pass each argument from its annotation, so a variant is a re-annotated copy."""
        function = self.function
        copy = types.FunctionType(function.__code__, function.__globals__, function.__name__)
        names = list(inspect.signature(function).parameters)[2:]
        copy.__annotations__ = dict(function.__annotations__)
        for name, kind in zip(names, kinds, strict=True):
            if kind != _PLAIN:
                copy.__annotations__[name] = _annotation(kind)
        return ct.kernel(copy, occupancy=occupancy, num_worker_warps=warps, num_ctas=cluster)


def _kinds(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    kinds: list[Any] = []
    for argument in arguments:
        if argument is None:
            kinds.append(_ABSENT)
        elif isinstance(argument, Tensor):
            kinds.append(_HUGE if argument.untyped_storage().nbytes() >= INT32_LIMIT and _is_huge(argument) else _PLAIN)
        else:
            kinds.append(_kinds(argument) if type(argument) is tuple else _PLAIN)
    return tuple(kinds)


def _is_huge(x: Tensor) -> bool:
    """Whether offsets into `x` can pass int32. Only such arrays get int64 indices, which rule out TMA."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return max(span, *x.stride()) >= INT32_LIMIT


def _annotation(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return types.GenericAlias(tuple, tuple(map(_annotation, kind)))
    return {_PLAIN: Any, _ABSENT: ct.Constant, _HUGE: ct.IndexedWithInt64[ct.Array]}[kind]
