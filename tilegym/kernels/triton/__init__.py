"""The Triton backend. Each file holds one family: its kernels first, then their launchers."""

import triton

from tilegym.kernels.triton.registration import BACKEND

# Under TRITON_INTERPRET, `triton.jit` would give objects that have no parameters or cache key to launch them by.
with triton.knobs.runtime.scope():
    triton.knobs.runtime.interpret = False
    from tilegym.kernels.triton import (  # noqa: F401 (each registers its launchers)
        activation,
        attention,
        attention_backward,
        attention_step,
        gemm,
        loss,
        loss_divergence,
        loss_log_probs,
        moe,
        moe_backward,
        paged,
        rms_norm,
        rms_norm_backward,
        rope,
        router,
        softmax,
    )

unavailable_reason = BACKEND.unavailable_reason

__all__ = ["unavailable_reason"]
