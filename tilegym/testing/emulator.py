"""Running cuTile kernels' own source on CPU tensors, one block after another."""

import contextlib
import functools
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any

import cuda.tile as ct
import torch

from tilegym.backend.plans import forget_plans
from tilegym.configs import Gpu
from tilegym.kernels import devices
from tilegym.testing import language
from tilegym.testing.tiles import Array

H100 = Gpu.typical(90)


@contextlib.contextmanager
def standing_in(gpu: Gpu, **launchers: Callable[..., None]) -> Iterator[None]:
    """Have the named backends accept CPU tensors, plan for `gpu`, and hand each launch to their function."""
    previous, devices.stand_in = devices.stand_in, devices.StandIn(gpu, launchers)
    try:
        yield
    finally:
        devices.stand_in = previous
        forget_plans()  # they would go on sending CPU tensors here


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Fill what `torch.empty` returns with NaN, or the largest integer, so that an unwritten element shows."""
    mode, warn_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch.use_deterministic_algorithms(True, warn_only=warn_only or not mode)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(mode, warn_only=warn_only)


@contextlib.contextmanager
def emulate(backend: str = "cutile") -> Iterator[None]:
    """Within the block, in all threads, `cutile` or `triton` runs its kernels on CPU tensors, with Hopper's configs.

    Undetermined padding and fresh outputs are NaN, and an access out of bounds raises `EmulationError`.
    """
    if backend not in ("cutile", "triton"):
        raise ValueError(f"backend: expected 'cutile' or 'triton', got {backend!r}")
    launcher: Callable[..., None] = emulate_launch
    if backend == "triton":
        from tilegym.testing.interpreter import interpret_launch as launcher  # Triton may not be installed
    with standing_in(H100, **{backend: launcher}), poisoned_allocations():
        yield


def emulate_launch(grid: tuple[int, ...], kernel: ct.kernel, args: tuple[Any, ...]) -> None:
    """`ct.launch` for CPU tensors, less the stream."""
    function, arguments = _on_model(kernel._pyfunc), _as_argument(args)
    language.running.grid = sizes = (*grid, 1, 1)[:3]
    with torch.autocast("cpu", enabled=False):
        for language.running.block in itertools.product(*map(range, sizes)):
            function(*arguments)


def _as_argument(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_as_argument, value))
    return Array(value.detach()) if isinstance(value, torch.Tensor) else value


@functools.cache
def _on_model(function: types.FunctionType) -> types.FunctionType:
    """A copy of `function` for which `cuda.tile`, there and in the tile functions that it calls, is our model."""
    namespace = _ModelNamespace(function.__globals__)
    copy = types.FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _ModelNamespace(dict[str, Any]):
    def __init__(self, original: dict[str, Any]) -> None:
        super().__init__(__builtins__=original["__builtins__"])
        self._original = original

    def __missing__(self, name: str) -> Any:
        value = self._original[name]
        if isinstance(value, types.FunctionType):
            return _on_model(value)
        return language if value is ct else value
