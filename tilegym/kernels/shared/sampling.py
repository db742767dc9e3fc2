"""Sampling's settings, as the kernels take them."""

import math
from ctypes import c_float


def reciprocal(divisor: float) -> float:
    """On a GPU, PyTorch divides by a number by multiplying with this. Doing the same gives the same bits."""
    return c_float(1 / divisor).value


def log_of(min_p: float | None) -> float:
    """How far a score may lie under the best."""
    return math.log(min_p) if min_p else -math.inf
