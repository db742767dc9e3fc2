"""Launching a CUDA kernel: compiled on first use, on the right device and stream."""

import functools
from typing import Any

import torch
from torch import Tensor

from tilegym._torch_internals import current_device, current_stream
from tilegym.backend.launching import state
from tilegym.backend.recording import replayed, unrecorded
from tilegym.kernels.cuda import driver
from tilegym.kernels.cuda.compiling import Macros, cached_cubin, cuda_core
from tilegym.kernels.cuda.parameters import Parameters, tensors_of
from tilegym.kernels.devices import stand_in_for

ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}  # the types of numbers.cuh


class Kernel:
    """A `__global__` function of a `.cu` file, with a value for each of the file's macros.

    One that calls `await_inputs` can start early within `launching.chained()`.
    """

    def __init__(self, file: str, name: str, macros: Macros, awaits_inputs: bool = False) -> None:
        self.file, self.name, self.macros, self.awaits_inputs = file, name, macros, awaits_inputs
        self._loaded: dict[int, Any] = {}

    def launch(self, device: int, blocks: int, threads: int, shared_bytes: int, *arguments: Any) -> None:
        """Run on the device's current stream. `Parameters` says what an argument may be."""
        if state.start_compile is not None:
            state.start_compile((self.file, self.macros), functools.partial(_cubin, self.file, self.macros))
        elif device < 0:
            replayed(functools.partial(stand_in_for("cuda"), (blocks,), self), arguments)
        else:
            sizes = blocks, threads, shared_bytes, state.is_chained and self.awaits_inputs
            run = functools.partial(self._run, device, sizes, unrecorded(Parameters, arguments))
            replayed(run, *tensors_of(arguments))

    def _run(self, device: int, sizes: tuple[int, int, int, bool], parameters: Parameters, *tensors: Tensor) -> None:
        if device != current_device():
            with torch.cuda.device(device):
                return self._run(device, sizes, parameters, *tensors)
        driver.bind_context(device)
        kernel = self._loaded.get(device) or self._loaded.setdefault(device, self._load(device))
        with parameters.lock:
            parameters.point_at(tensors)
            driver.launch(current_stream(device), *sizes, kernel, parameters.address)

    def _load(self, device: int) -> Any:
        kernel = cuda_core().ObjectCode.from_cubin(_cubin(self.file, self.macros)).get_kernel(self.name)
        driver.allow_all_shared_memory(kernel, device)
        return kernel


@functools.cache
def get_kernel(file: str, name: str, awaits_inputs: bool = False, **macros: object) -> Kernel:
    return Kernel(file, name, tuple(macros.items()), awaits_inputs)


_cubin = functools.cache(cached_cubin)
