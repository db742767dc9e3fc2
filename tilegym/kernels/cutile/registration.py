"""Whether cuTile can run here, and the registration of a launcher with the dispatcher."""

import functools
import io
from collections.abc import Callable
from typing import Any

import cuda.tile as ct
import torch
from cuda.tile.compilation import CallingConvention, KernelSignature, export_kernel
from torch import Tensor

from tilegym.backend.implementation import Declines, KernelImplementation, Planner
from tilegym.backend.op import get_op
from tilegym.backend.selector import environment_flag
from tilegym.backend.tracing import F, run_while_tracing
from tilegym.backend.training import get_step
from tilegym.configs import describe_gpu
from tilegym.kernels.cutile import launch

UNTUNED = "its kernel is tuned for 16-bit floats on Hopper, and PyTorch's is tuned for this"

_COMPILER_VERSION = "13.5"
_GET_COMPILER = "in tilegym's folder, run `pip install '.[compiler]'`"
_DISABLED = "TILEGYM_DISABLE_CUTILE is set" if environment_flag("TILEGYM_DISABLE_CUTILE") else None

_device_problems: dict[int, str | None] = {}


def implements(
    op: str, *, declines: Declines | None = None, yields: Declines | None = None, plan: Planner | None = None
) -> Callable[[F], F]:
    """Register a launcher. The other functions take the op's arguments too; `Implementation` says what they do."""

    def declines_call(first: Tensor, *args: Any, **options: Any) -> str | None:
        if first.is_cuda:
            if problem := _device_problem(first.get_device()):
                return problem
        elif launch.stand_in is None or first.is_meta or _DISABLED:
            return _DISABLED or f"the tensors are on {first.device.type}, not on an NVIDIA GPU"
        if first.dtype == torch.float64:
            return "it has no float64 kernels"
        return None if declines is None else declines(first, *args, **options)

    def decorate(launcher: F) -> F:
        served = get_op(op)
        served.add(KernelImplementation(served.gradient_refusal, "cutile", launcher, declines_call, yields, plan))
        return launcher

    return decorate


def implements_step(launcher: F) -> F:
    """Register a launcher for the step of training whose name it has; `ops/_gradients` declares those."""
    get_step(launcher.__name__).launchers["cutile"] = launcher
    return launcher


def is_tuned_for(x: Tensor) -> bool:
    """Whether the tensor-core kernels were measured against cuBLAS and cuDNN on this GPU and dtype."""
    return x.dtype != torch.float32 and _arch(x.get_device()) == 90


def unavailable_reason() -> str | None:
    if _DISABLED or launch.stand_in is not None:
        return _DISABLED
    if torch.version.cuda is None:
        return "this PyTorch is not a CUDA build; it needs one, and an NVIDIA GPU (Ampere or later)"
    if not torch.cuda.is_available():
        return "PyTorch finds no GPU; it needs an NVIDIA GPU (Ampere or later) and driver 580 or later"
    problems = [_device_problem(index) for index in range(torch.cuda.device_count())]
    return None if None in problems else problems[0]


@functools.cache
def compiler_problem(arch: int) -> str | None:
    """Why the compiler cannot build for this architecture, found by having it build an empty kernel."""
    signature = KernelSignature([], CallingConvention.cutile_python_v1())
    try:
        export_kernel(
            ct.kernel(_nothing),
            [signature],
            io.BytesIO(),
            gpu_code=f"sm_{arch}",
            output_format="cubin",
            bytecode_version=_COMPILER_VERSION,
        )
    except FileNotFoundError:
        return f"cuTile's compiler, tileiras, is missing; {_GET_COMPILER}"
    except (ct.TileError, ValueError) as error:
        needs = f"Ampere or later, and tileiras {_COMPILER_VERSION} or later ({_GET_COMPILER})"
        return f"cuTile cannot compile for sm_{arch}; it needs {needs}: {str(error).splitlines()[0]}"
    return None


@run_while_tracing
def _device_problem(index: int) -> str | None:
    if index not in _device_problems:
        _device_problems[index] = _DISABLED or _driver_problem() or compiler_problem(describe_gpu(index).arch)
    return _device_problems[index]


@run_while_tracing
def _arch(index: int) -> int:
    return describe_gpu(index).arch


def _driver_problem() -> str | None:
    if torch.version.cuda is None:
        return "it runs on NVIDIA GPUs only"
    try:
        ct._cext.get_driver_version()  # loads the driver, and refuses one that is too old
    except (OSError, RuntimeError) as error:
        return f"it needs NVIDIA driver 580 or later: {error}"
    return None


def _nothing() -> None:
    pass
