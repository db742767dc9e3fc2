"""Building the Triton launches that a call would make, for any GPU and without one."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from tilegym.configs import Gpu
from tilegym.testing.emulator import standing_in


@dataclasses.dataclass(frozen=True)
class Launch:
    """A kernel and what Triton would specialise it to. Equal launches share one compile."""

    kernel: JITFunction
    specialisation: tuple[Any, ...]
    options: dict[str, Any]
    target: GPUTarget
    arguments: dict[str, Any] = dataclasses.field(compare=False)

    @property
    def name(self) -> str:
        return self.kernel.__name__

    def source(self) -> ASTSource:
        _, *description = self.kernel._pack_args(make_backend(self.target), {}, self.arguments, self.specialisation, {})
        return ASTSource(self.kernel, *description)

    def compile(self) -> CompiledKernel:
        return triton.compile(self.source(), self.target, self.options)


@contextlib.contextmanager
def collect_launches(target: str) -> Iterator[list[Launch]]:
    """Within the block, `triton` calls on CPU tensors run nothing. The list gets each distinct launch.

    `target` is a name such as "sm_90" or "gfx942".
    """
    arch = int(target.removeprefix("sm_")) if target.startswith("sm_") else 0
    built_for = GPUTarget("cuda", arch, 32) if arch else GPUTarget("hip", target, 64)
    launches: list[Launch] = []

    def collect(grid: tuple[int, ...], kernel: JITFunction, args: tuple[Any, ...], options: dict[str, Any]) -> None:
        arguments, specialisation, _ = _binder(kernel, built_for)(*args)
        if (launch := Launch(kernel, tuple(specialisation), options, built_for, arguments)) not in launches:
            launches.append(launch)

    with standing_in(Gpu.typical(arch), triton=collect):
        yield launches


@functools.cache
def _binder(kernel: JITFunction, target: GPUTarget) -> Any:
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(target))
