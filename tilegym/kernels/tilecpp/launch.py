"""Launching a tile kernel.

The grid counts tile blocks, also where a cluster shares each. A block is given one thread and no shared memory: the
cubin states the real numbers, which the driver takes.
"""

import functools
from ctypes import c_float, c_int32
from typing import Any, cast

import torch
from torch import Tensor

from tilegym.backend.launching import state
from tilegym.backend.recording import replayed, unrecorded
from tilegym.backend.tracing import F
from tilegym.configs.cutile import Config
from tilegym.configs.rules import Rule
from tilegym.kernels.cuda import launch as cuda
from tilegym.kernels.cuda.compiling import Macros, cuda_core
from tilegym.kernels.cuda.parameters import Parameters, tensors_of
from tilegym.kernels.devices import gpu_at, stand_in_for
from tilegym.kernels.tilecpp.compiling import cached_cubin

_TYPES = {**cuda.ELEMENTS, torch.int32: "i32", torch.int64: "i64"}  # of tiles.cuh
_SCALARS: dict[type, Any] = {int: c_int32, float: c_float}


class Kernel(cuda.Kernel):
    """A `__tile_global__` function of a `.cu` file, with a value for each of the file's macros."""

    def __call__(self, blocks: int, *values: Tensor | int | float | None) -> None:
        """The first value is a tensor, on whose device it runs."""
        assert isinstance(values[0], Tensor)
        device = values[0].get_device()
        arguments = tuple(_SCALARS[type(x)](x) if type(x) in _SCALARS else x for x in values)
        if state.start_compile is not None:
            build = (self.file, self.macros, gpu_at(device).compiled_for)
            state.start_compile(build, functools.partial(cached_cubin, *build))
        elif device < 0:
            replayed(functools.partial(stand_in_for("tilecpp"), (blocks,), self), arguments)
        else:
            run = functools.partial(self._run, device, (blocks, 1, 0, False), unrecorded(Parameters, arguments))
            replayed(run, *tensors_of(arguments))

    def _load(self, device: int) -> Any:
        cubin = cached_cubin(self.file, self.macros, gpu_at(device).compiled_for)
        return cuda_core().ObjectCode.from_cubin(cubin).get_kernel(self.name)


@functools.cache
def get_kernel(file: str, name: str, tile: Config, **values: int | torch.dtype) -> Kernel:
    macros = tuple((key, _TYPES[x] if isinstance(x, torch.dtype) else int(x)) for key, x in values.items())
    return Kernel(file, name, (*macros, *_hints(tile)))


def untuned(rule: F) -> F:
    """A cuTile rule without its tables: they were measured on other kernels, and a build ahead cannot know them."""
    return cast(F, cast(Rule, rule).default)


def _hints(tile: Config) -> Macros:
    of_kernel = _hint(occupancy=tile.occupancy, num_worker_warps_per_cta=tile.warps, num_cta_in_cga=tile.cluster)
    return ("HINTS", of_kernel), ("AHEAD", _hint(latency=getattr(tile, "latency", None)))


def _hint(**values: int | None) -> str:
    given = ", ".join(f"{name}={value}" for name, value in values.items() if value is not None)
    return f"[[cutile::hint(0, {given})]]" if given else ""
