"""The reference backend: every op in plain PyTorch, on every device, differentiable."""

from tilegym.kernels.pytorch import activation, attention, gemm, loss, moe, norm, rope, softmax

__all__ = ["activation", "attention", "gemm", "loss", "moe", "norm", "rope", "softmax", "unavailable_reason"]


def unavailable_reason() -> None:
    return None
