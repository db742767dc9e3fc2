"""Checks of a launcher's tensors: TF32, TMA's alignment, and float8 support."""

import torch
from torch import Tensor

from tilegym.backend.recording import guarded, unrecorded
from tilegym.backend.tracing import run_while_tracing
from tilegym.kernels.devices import gpu_at


def uses_tf32(x: Tensor) -> bool:
    """Whether products of `x` may round their operands to TF32, as torch's own would."""
    return x.dtype == torch.float32 and guarded(_fp32_precision) == "tf32"


def _fp32_precision() -> str:
    return torch.backends.cuda.matmul.fp32_precision


def starts_aligned(x: Tensor) -> bool:
    """Whether `x` starts on a 16-byte boundary. A plan checks that of its arguments, and all else follows."""
    return unrecorded(Tensor.data_ptr, x) % 16 == 0


def suits_tma(*arrays: Tensor | None) -> bool:
    """Whether each has a dense axis, and steps of whole 16 bytes along the others."""
    return all(
        1 in x.stride() and all(stride == 1 or stride * x.element_size() % 16 == 0 for stride in x.stride())
        for x in arrays
        if x is not None
    )


def with_dense_rows(matrix: Tensor) -> Tensor:
    """Also for the terms of a sum: across two layouts, tileiras 13.5 writes past the shared memory that it declares."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def float8_problem(x: Tensor) -> str | None:
    """Why the GPU of `x` cannot run a kernel that holds float8, or None."""
    return None if _has_float8(x.get_device() if x.is_cuda else -1) else "float8 needs Hopper or later"


@run_while_tracing
def _has_float8(device: int) -> bool:
    return gpu_at(device).arch >= 90


def cdiv(n: int, divisor: int) -> int:
    return -(-n // divisor)
