"""The reference backend: every op in plain PyTorch, on every device, differentiable."""

from tilegym.kernels.pytorch import (  # noqa: F401 (each registers its references)
    activation,
    attention,
    attention_step,
    gemm,
    loss,
    moe,
    norm,
    norm_gemm,
    rope,
    softmax,
)

__all__ = ["unavailable_reason"]


def unavailable_reason() -> None:
    return None
