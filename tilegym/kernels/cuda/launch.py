"""Launching a CUDA kernel: compiled on first use, on the right device and stream."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from tilegym._torch_internals import current_device, current_stream
from tilegym.backend.launching import state
from tilegym.backend.recording import replayed
from tilegym.kernels.cuda import driver
from tilegym.kernels.cuda.compiling import Macros, cached_cubin, cuda_core
from tilegym.kernels.cuda.tensor_maps import TensorMap
from tilegym.kernels.devices import stand_in_for

ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}  # the types of numbers.cuh
_C_NUMBERS = {ctypes.c_int32, ctypes.c_int64, ctypes.c_float, ctypes.c_double}


class Kernel:
    """A `__global__` function of a `.cu` file, with a value for each of the file's macros.

    One that calls `await_inputs` can start early within `launching.chained()`.
    """

    def __init__(self, file: str, name: str, macros: Macros, awaits_inputs: bool = False) -> None:
        self.file, self.name, self.macros, self.awaits_inputs = file, name, macros, awaits_inputs
        self._loaded: dict[int, Any] = {}

    def launch(self, device: int, blocks: int, threads: int, shared_bytes: int, *arguments: Any) -> None:
        """Run on the device's current stream.

        An argument is a ctypes number, a `TensorMap`, a tensor or None; or a tuple for a struct of pointers and `i64`s.
        """
        replayed(self._launch, device, blocks, threads, shared_bytes, *arguments)

    def _launch(self, device: int, blocks: int, threads: int, shared_bytes: int, *arguments: Any) -> None:
        if state.start_compile is not None:
            state.start_compile((self.file, self.macros), functools.partial(_cubin, self.file, self.macros))
        elif device < 0:
            stand_in_for("cuda")((blocks,), self, arguments)
        elif device != current_device():
            with torch.cuda.device(device):
                self._launch(device, blocks, threads, shared_bytes, *arguments)
        else:
            self._run(device, current_stream(device), blocks, threads, shared_bytes, arguments)

    def _run(
        self, device: int, stream: int, blocks: int, threads: int, shared_bytes: int, arguments: tuple[Any, ...]
    ) -> None:
        driver.bind_context(device)
        kernel = self._loaded.get(device) or self._loaded.setdefault(device, self._load(device))
        starts_early = state.is_chained and self.awaits_inputs
        driver.launch(stream, blocks, threads, shared_bytes, starts_early, kernel, list(map(_as_c, arguments)))

    def _load(self, device: int) -> Any:
        kernel = cuda_core().ObjectCode.from_cubin(_cubin(self.file, self.macros)).get_kernel(self.name)
        driver.allow_all_shared_memory(kernel, device)
        return kernel


@functools.cache
def get_kernel(file: str, name: str, awaits_inputs: bool = False, **macros: object) -> Kernel:
    return Kernel(file, name, tuple(macros.items()), awaits_inputs)


_cubin = functools.cache(cached_cubin)


def _as_c(argument: Any) -> Any:
    if (kind := type(argument)) in _C_NUMBERS:
        return argument
    if kind is Tensor:
        return ctypes.c_int64(argument.data_ptr())
    if isinstance(argument, TensorMap):
        return argument.encoded()
    if argument is None or isinstance(argument, Tensor | tuple):
        fields = _fields((argument,))
        return (ctypes.c_int64 * len(fields))(*fields)
    return argument


def _fields(struct: tuple[Any, ...]) -> list[int]:
    fields = []
    for field in struct:
        if type(field) is int:
            fields.append(field)
        elif isinstance(field, tuple):
            fields += _fields(field)
        else:
            fields.append(0 if field is None else field.data_ptr())
    return fields
