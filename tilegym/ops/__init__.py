"""The ops. Each checks its arguments and hands them to the backend that the dispatcher picks, or to `backend=`."""

from tilegym.ops._activation import gated_activation, silu_and_mul
from tilegym.ops._attention import attention
from tilegym.ops._gemm import gated_linear, linear, matmul
from tilegym.ops._moe import fused_moe
from tilegym.ops._norm import add_rms_norm, rms_norm
from tilegym.ops._rope import rope
from tilegym.ops._softmax import softmax

__all__ = [
    "add_rms_norm",
    "attention",
    "fused_moe",
    "gated_activation",
    "gated_linear",
    "linear",
    "matmul",
    "rms_norm",
    "rope",
    "silu_and_mul",
    "softmax",
]
