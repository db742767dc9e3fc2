"""The CUDA C++ backend, for what Hopper has and the tile languages lack. A `.cu` file's launchers are beside it."""

from tilegym.kernels.cuda import attention, fp8_gemm, loss, quantized, sampling, softmax  # noqa: F401 (they register)
from tilegym.kernels.cuda.registration import BACKEND

unavailable_reason = BACKEND.unavailable_reason

__all__ = ["unavailable_reason"]
