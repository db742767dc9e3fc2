"""Launching a cuTile kernel: the right device and stream, optional arrays, huge arrays and huge grids."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Hashable
from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym._layout import span_of
from tilegym._torch_internals import current_device, current_stream
from tilegym.backend.launching import state
from tilegym.backend.recorder import Kept, Recomputed
from tilegym.backend.recording import active_recorder, guarded, replayed, unrecorded
from tilegym.configs import describe_gpu
from tilegym.configs.cutile import Config
from tilegym.kernels.cutile.compiling import AnyLengthVariant, Variant
from tilegym.kernels.devices import gpu_of, stand_in_for
from tilegym.kernels.shared.operands import starts_aligned

MAX_BLOCKS = 2**24 - 1  # cuTile's limit on a grid axis
INT32_LIMIT = 2**31

Grid = tuple[int, ...]
_PLAIN, _ABSENT, _HUGE = range(3)


def as_argument(record: object) -> tuple[Any, ...]:
    """A dataclass that holds tensors is launched as a tuple, from which the kernel builds it again."""
    return tuple(vars(record).values())


class Kernel:
    """Decorates a cuTile function `f(first_block, tile, *arguments)` that runs on a grid of one axis.

    Its block number is `first_block + ct.bid(0)`, because a grid past cuTile's limit takes several launches.
    An argument annotated `ct.Array | None` may be None, which compiles out the code that tests for it.
    """

    variant_type = Variant

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self._variants: dict[tuple[Any, ...], Variant] = {}

    def launch(self, blocks: int, tile: Config, *arguments: Any) -> None:
        """Run on the current stream of the first argument's device."""
        kernel, device = self._kernel_for(tile, arguments), arguments[0].get_device()
        for first in range(0, blocks, MAX_BLOCKS):
            _launch(device, (min(blocks - first, MAX_BLOCKS),), kernel, (first, tile, *arguments))

    def _kernel_for(self, tile: Config, arguments: tuple[Any, ...]) -> Variant:
        key = (tile.occupancy, tile.warps, tile.cluster, unrecorded(_kinds, arguments))
        return self._variants.get(key) or self._variants.setdefault(key, self._variant(*key))

    def _variant(
        self, occupancy: int | None, warps: int | None, cluster: int | None, kinds: tuple[Any, ...]
    ) -> Variant:
        """cuTile reads how to pass each argument from its annotation, so a variant is a re-annotated copy."""
        function = self.function
        copy = types.FunctionType(function.__code__, function.__globals__, function.__name__)
        names = list(inspect.signature(function).parameters)[2:]
        copy.__annotations__ = dict(function.__annotations__)
        for name, kind in zip(names, kinds, strict=True):
            if kind != _PLAIN:
                copy.__annotations__[name] = _annotation(kind)
        return self.variant_type(copy, occupancy=occupancy, num_worker_warps=warps, num_ctas=cluster)


class ChainKernel(Kernel):
    """A kernel that calls `await_inputs`, and so can start early within `launching.chained()`."""

    def launch(self, blocks: int, tile: Config, *arguments: Any) -> None:
        if state.is_chained and gpu_of(arguments[0]).arch == 90:
            tile = dataclasses.replace(tile, starts_early=True)
        super().launch(blocks, tile, *arguments)


class AnyLengthKernel(Kernel):
    """A kernel that is not compiled again for whether a length is 1 or divides by 16, except along a dense axis.

    Arrays with equal `layout_of` have one type in it, so it can choose between them as it runs.
    """

    variant_type = AnyLengthVariant

    @staticmethod
    def layout_of(x: Tensor) -> Hashable:
        axes = zip(x.shape, x.stride(), strict=True)
        steps = tuple(
            (True, size % 16 == 0) if stride == 1 else (False, stride * x.itemsize % 16 == 0) for size, stride in axes
        )
        return steps, starts_aligned(x), unrecorded(_kinds, (x,))


class AnyLengthChainKernel(ChainKernel, AnyLengthKernel):
    """Both at once."""


def _launch(device: int, grid: Grid, kernel: Variant, arguments: tuple[Any, ...]) -> None:
    if state.start_compile is not None:
        if device >= 0:
            kernel.compile_ahead(state.start_compile, arguments, divmod(describe_gpu(device).compiled_for, 10))
    elif device < 0:
        replayed(functools.partial(stand_in_for("cutile"), grid, kernel), arguments)
    elif device != guarded(current_device):
        replayed(functools.partial(_launch_elsewhere, device, grid, kernel), arguments)
    else:
        launch = _launch_early if arguments[1].starts_early else ct.launch
        unrecorded(launch, current_stream(device), grid, kernel, arguments)
        if (recorder := active_recorder()) is not None:
            recorder.add_call(launch, (Recomputed(current_stream, (device,)), grid, Kept(kernel), arguments), {})


def _launch_elsewhere(device: int, grid: Grid, kernel: Variant, arguments: tuple[Any, ...]) -> None:
    with torch.cuda.device(device):
        _launch(device, grid, kernel, arguments)


def _launch_early(*launch: Any) -> None:
    ct.launch(*launch, programmatic_dependent_launch=True)


def _kinds(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    kinds: list[Any] = []
    for argument in arguments:
        kind = type(argument)
        if argument is None:
            kinds.append(_ABSENT)
        elif kind is Tensor or kind is torch.nn.Parameter:
            is_small = argument.untyped_storage().nbytes() < INT32_LIMIT
            kinds.append(_PLAIN if is_small or not _is_huge(argument) else _HUGE)
        else:
            kinds.append(_kinds(argument) if kind is tuple else _PLAIN)
    return tuple(kinds)


def _is_huge(x: Tensor) -> bool:
    """Whether offsets into `x` can pass int32. Only such arrays get int64 indices, which rule out TMA."""
    return max(span_of(x), *x.stride()) >= INT32_LIMIT


def _annotation(kind: Any) -> Any:
    if isinstance(kind, tuple):
        return types.GenericAlias(tuple, tuple(map(_annotation, kind)))
    return {_PLAIN: Any, _ABSENT: ct.Constant, _HUGE: ct.IndexedWithInt64[ct.Array]}[kind]
