"""Autograd for the kernel backends, a file per family: the steps that a backend implements, then what calls them.

A step's body only allocates its results, for torch.compile. `wanted` picks the gradients; the rest are None.
"""

from tilegym.ops._gradients import activation, attention, gemm, loss, moe, norm, rope, softmax

__all__ = ["activation", "attention", "gemm", "loss", "moe", "norm", "rope", "softmax"]
