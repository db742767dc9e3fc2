"""Running cuTile kernels' own source on CPU tensors, one block after another."""

import functools
import itertools
import types
from typing import Any

import cuda.tile as ct
import torch

from tilegym.testing import language
from tilegym.testing.tiles import Array


def run_blocks(grid: tuple[int, ...], kernel: ct.kernel, args: tuple[Any, ...]) -> None:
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
