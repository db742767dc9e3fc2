"""What the reference implementations share."""

import contextlib

import torch
from torch import Tensor

from tilegym._torch_internals import is_transformed
from tilegym.backend.implementation import REFERENCE, Implementation
from tilegym.backend.op import get_op
from tilegym.backend.tracing import F, is_captured, is_traced


def reference(function: F) -> F:
    """Register a function as the reference of the op whose name it has."""
    get_op(function.__name__).add(Implementation(REFERENCE, function))
    return function


def widened(x: Tensor) -> Tensor:
    """`x` in the precision that sums are taken in: fp32, or float64 if it has that."""
    return x if x.dtype == torch.float64 else x.float()


def is_dtensor(x: Tensor) -> bool:
    """Without importing torch.distributed, which is slow, and which some builds lack."""
    return type(x).__name__ == "DTensor"


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """The op has already cast its operands; what a reference then widens has to stay wide."""
    if x.is_meta or (x.is_cpu and not torch.is_autocast_enabled("cpu")):  # the switch costs as much as a small op
        return contextlib.nullcontext()
    return torch.autocast(x.device.type, enabled=False)


def can_check_values(x: Tensor) -> bool:
    """Whether reading `x` needs no wait for a device, and breaks no graph."""
    return x.is_cpu and not is_traced() and not is_transformed()


def check_offsets(name: str, offsets: Tensor, rows: int) -> None:
    if can_check_values(offsets) and (bounds := [0, *offsets.tolist(), rows]) != sorted(bounds):
        raise ValueError(f"{name}: expected offsets from 0 to {rows} that never fall, got {offsets}")


def shapes_must_be_static(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or x.is_meta or is_captured(x)
