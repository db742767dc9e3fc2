"""The cuTile backend. Each file holds one family: its kernels first, then the launchers that the dispatcher calls."""

from tilegym.kernels.cutile import activation, attention, gemm, moe, norm, rope, softmax
from tilegym.kernels.cutile.registration import unavailable_reason

__all__ = ["activation", "attention", "gemm", "moe", "norm", "rope", "softmax", "unavailable_reason"]
