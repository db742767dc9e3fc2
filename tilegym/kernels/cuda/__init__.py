"""The CUDA C++ backend, for what Hopper has and the tile languages lack. A `.cu` file's launchers are beside it."""

from tilegym.kernels.cuda import (  # noqa: F401 (each registers its launchers)
    attention,
    attention_backward,
    attention_step,
    fp8_gemm,
    gemm,
    loss,
    moe_step,
    quantized,
    rms_norm,
    sampling,
    softmax,
)
from tilegym.kernels.cuda.registration import BACKEND

unavailable_reason = BACKEND.unavailable_reason

__all__ = ["unavailable_reason"]
