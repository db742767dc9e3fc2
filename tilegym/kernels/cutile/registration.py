"""Whether cuTile can run here."""

import functools
import io

import cuda.tile as ct
import torch
from cuda.tile.compilation import CallingConvention, KernelSignature, export_kernel

from tilegym.configs import describe_gpu
from tilegym.kernels.cutile.compiling import load_driver
from tilegym.kernels.registration import KernelBackend

_COMPILER_VERSION = "13.5"
_GET_COMPILER = "in tilegym's folder, run `pip install '.[compiler]'`"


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


def _driver_problem() -> str | None:
    if torch.version.cuda is None:
        return "it runs on NVIDIA GPUs only"
    try:
        load_driver()
    except (OSError, RuntimeError) as error:
        return f"it needs NVIDIA driver 580 or later: {error}"
    return None


def _nothing() -> None:
    pass


BACKEND = KernelBackend(
    "cutile",
    "an NVIDIA GPU (Ampere or later) and driver 580 or later",
    lambda index: _driver_problem() or compiler_problem(describe_gpu(index).compiled_for),
)
