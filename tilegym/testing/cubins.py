"""Compiling the launches that a call would make, for any GPU and without one."""

import contextlib
import dataclasses
import io
import itertools
import re
import subprocess
import tempfile
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cuda.tile as ct
import torch
from cuda.tile import compilation

from tilegym.configs import Gpu
from tilegym.kernels.cutile.compiling import AnyLengthVariant
from tilegym.testing.emulator import standing_in


@dataclasses.dataclass(frozen=True)
class Launch:
    """A kernel and the signature that cuTile would specialise it to. Equal launches share one compile."""

    kernel: ct.kernel
    signature: compilation.KernelSignature
    arch: int

    @property
    def name(self) -> str:
        return self.kernel._pyfunc.__name__

    def compile(self) -> bytes:
        cubin = io.BytesIO()
        compilation.export_kernel(
            self.kernel, [self.signature], cubin, gpu_code=f"sm_{self.arch}", output_format="cubin"
        )
        return cubin.getvalue()


def spilled_bytes(cubin: bytes) -> int:
    """The size of a thread's stack, where a cuTile kernel keeps what its registers cannot hold."""
    from triton import knobs  # its wheel has the only cuobjdump that an install brings

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "kernel.cubin").write_bytes(cubin)
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", path], text=True)
    return max(map(int, re.findall(r"STACK:(\d+)", usage)))


@contextlib.contextmanager
def collect_launches(arch: int) -> Iterator[list[Launch]]:
    """Within the block, `cutile` calls on CPU tensors run nothing. The list gets each distinct launch for sm_`arch`."""
    launches: list[Launch] = []

    def collect(grid: tuple[int, ...], kernel: ct.kernel, args: tuple[Any, ...]) -> None:
        annotations = [
            kernel._pyfunc.__annotations__.get(name) for name in kernel._pyfunc.__code__.co_varnames[: len(args)]
        ]
        constraints = list(map(_constraint, args, annotations))
        signature = compilation.KernelSignature(constraints, compilation.CallingConvention.cutile_python_v3())
        if isinstance(kernel, AnyLengthVariant):
            signature = kernel.for_any_length(signature)
        if (launch := Launch(kernel, signature, arch)) not in launches:
            launches.append(launch)

    with standing_in(Gpu.typical(arch), cutile=collect):
        yield launches


def _constraint(value: Any, annotation: Any) -> Any:
    """What `KernelSignature.from_kernel_args` would say, which needs a driver."""
    marks = getattr(annotation, "__metadata__", ())
    if any(isinstance(mark, ct.ConstantAnnotation) for mark in marks):
        return value
    if isinstance(value, tuple):
        return tuple(map(_constraint, value, typing.get_args(annotation)))
    if not isinstance(value, torch.Tensor):
        return compilation.ScalarConstraint({bool: ct.bool_, int: ct.int32, float: ct.float32}[type(value)])
    per_16_bytes = 16 // value.element_size()
    axes = sorted(zip(value.stride(), value.shape, strict=True))
    disjoint = axes[0][0] > 0 and all(outer >= inner * size for (inner, size), (outer, _) in itertools.pairwise(axes))
    return compilation.ArrayConstraint(
        ct.bool_ if value.dtype == torch.bool else getattr(ct, str(value.dtype).removeprefix("torch.")),
        value.ndim,
        index_dtype=marks[0].index_dtype if marks else ct.int32,
        stride_lower_bound_incl=0,
        alias_groups=(),
        may_alias_internally=not disjoint,
        stride_constant=[1 if stride == 1 else None for stride in value.stride()],
        stride_divisible_by=[1 if stride % per_16_bytes else per_16_bytes for stride in value.stride()],
        shape_constant=[1 if size == 1 else None for size in value.shape],
        shape_divisible_by=[1 if size % 16 else 16 for size in value.shape],
        base_addr_divisible_by=1 if value.data_ptr() % 16 else 16,
    )
