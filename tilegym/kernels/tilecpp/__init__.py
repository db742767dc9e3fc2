"""The CUDA Tile C++ backend: the cuTile kernels' designs and tiles."""

from tilegym.kernels.tilecpp import attention, gemm, moe, rms_norm, rope, softmax  # noqa: F401 (each registers its op)
from tilegym.kernels.tilecpp.registration import BACKEND

unavailable_reason = BACKEND.unavailable_reason

__all__ = ["unavailable_reason"]
