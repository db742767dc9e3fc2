"""Whether Triton can run here."""

import os
import shutil
import sysconfig
from pathlib import Path

import triton
from torch.torch_version import TorchVersion

from tilegym.configs import describe_gpu
from tilegym.kernels.registration import KernelBackend

_OLDEST = "3.6"

if TorchVersion(triton.__version__) < _OLDEST:
    raise ImportError(f"Triton {triton.__version__} is older than {_OLDEST}")


def _gpu_problem(index: int) -> str | None:
    if triton.knobs.runtime.interpret:
        return "TRITON_INTERPRET is set, under which Triton compiles nothing; `testing.emulate` interprets its kernels"
    gpu = describe_gpu(index)
    if not gpu.is_amd and gpu.arch < 80:
        return f"it needs Ampere or later, and this GPU is sm_{gpu.arch}"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton builds its launcher with a C compiler, and finds neither gcc nor clang, nor one named by CC"
    # Debian's own scheme would point under /usr/local.
    if not (Path(sysconfig.get_path("include", "posix_prefix")) / "Python.h").exists():
        return "Triton builds its launcher with Python.h, which is missing; a package such as python3-dev has it"
    return None


BACKEND = KernelBackend("triton", "an NVIDIA GPU (Ampere or later) or an AMD one", _gpu_problem)
