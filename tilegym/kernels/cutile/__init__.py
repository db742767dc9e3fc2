"""The cuTile backend. Each file holds one family: its kernels first, then the launchers that the dispatcher calls."""

from tilegym.kernels.cutile import (  # noqa: F401 (each registers its launchers)
    activation,
    attention,
    attention_backward,
    attention_step,
    gemm,
    loss,
    moe,
    moe_backward,
    norm,
    norm_backward,
    rope,
    router,
    softmax,
)
from tilegym.kernels.cutile.registration import BACKEND

unavailable_reason = BACKEND.unavailable_reason

__all__ = ["unavailable_reason"]
