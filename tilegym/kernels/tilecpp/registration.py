"""Whether the Tile C++ kernels can run here."""

import torch

from tilegym.configs import describe_gpu
from tilegym.kernels.cuda.compiling import cuda_core
from tilegym.kernels.registration import KernelBackend
from tilegym.kernels.tilecpp.compiling import NO_NVCC, find_nvcc, has_cubins_for


def gpu_problem(index: int) -> str | None:
    if torch.version.cuda is None:
        return "it runs on NVIDIA GPUs only"
    if (arch := describe_gpu(index).compiled_for) < 80:
        return f"it needs Ampere (sm_80) or later, and this GPU is sm_{arch}"
    if find_nvcc() is None and not has_cubins_for(arch):
        return NO_NVCC
    try:
        cuda_core()
        from cuda.bindings import driver
    except (ImportError, OSError, RuntimeError) as error:
        return f"it needs cuda-core; in tilegym's folder, run `pip install '.[cuda]'`: {error}".splitlines()[0]
    return "it needs a driver for CUDA 13" if driver.cuDriverGetVersion()[1] < 13000 else None


BACKEND = KernelBackend("tilecpp", "an NVIDIA GPU from Ampere on, nvcc 13.5 and cuda-core", gpu_problem)
