"""The ops. Each checks its arguments and hands them to the backend that the dispatcher picks, or to `backend=`."""

from tilegym.ops import _gradients, _measured  # noqa: F401 (they tell each op how to train, and where it was measured)
from tilegym.ops._activation import gated_activation, silu_and_mul
from tilegym.ops._attention import attention, attention_varlen
from tilegym.ops._attention_step import attention_step
from tilegym.ops._gemm import gated_linear, linear, matmul
from tilegym.ops._loss import cross_entropy, fused_linear_cross_entropy
from tilegym.ops._moe import fused_moe, topk_router
from tilegym.ops._norm import add_rms_norm, rms_norm, rms_norm_add
from tilegym.ops._norm_gemm import norm_gated_linear, norm_linear, norm_qkv
from tilegym.ops._rope import rope
from tilegym.ops._softmax import softmax

__all__ = [
    "add_rms_norm",
    "attention",
    "attention_step",
    "attention_varlen",
    "cross_entropy",
    "fused_linear_cross_entropy",
    "fused_moe",
    "gated_activation",
    "gated_linear",
    "linear",
    "matmul",
    "norm_gated_linear",
    "norm_linear",
    "norm_qkv",
    "rms_norm",
    "rms_norm_add",
    "rope",
    "silu_and_mul",
    "softmax",
    "topk_router",
]
