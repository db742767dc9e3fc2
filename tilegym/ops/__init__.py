"""The ops. Each checks its arguments and hands them to the backend that the dispatcher picks, or to `backend=`."""
# ruff: noqa

import importlib
from typing import Any

from tilegym.ops import _gradients, _measured  # noqa: F401 (they tell each op how to train, and where it was measured)
from tilegym.ops._activation import gated_activation, silu_and_mul
from tilegym.ops._attention import attention, attention_varlen
from tilegym.ops._attention_step import attention_step
from tilegym.ops._gemm import gated_linear, linear, matmul
from tilegym.ops._loss import cross_entropy, fused_linear_cross_entropy
from tilegym.ops._moe import fused_moe
from tilegym.ops._norm import add_rms_norm, rms_norm, rms_norm_add
from tilegym.ops._norm_gemm import norm_gated_linear, norm_linear, norm_qkv
from tilegym.ops._rope import rope
from tilegym.ops._router import topk_router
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

from tilegym.ops import _new_rows  # noqa
from tilegym.ops._new_rows import *  # noqa

__all__ += _new_rows.__all__
from tilegym.ops import _new_gemm  # noqa
from tilegym.ops._new_gemm import *  # noqa

__all__ += _new_gemm.__all__
from tilegym.ops import _new_moe  # noqa
from tilegym.ops._new_moe import *  # noqa

__all__ += _new_moe.__all__
from tilegym.ops import _new_paged  # noqa
from tilegym.ops._new_paged import *  # noqa

__all__ += _new_paged.__all__
from tilegym.ops import _new_mla  # noqa
from tilegym.ops._new_mla import *  # noqa

__all__ += _new_mla.__all__
from tilegym.ops import _new_recurrences  # noqa
from tilegym.ops._new_recurrences import *  # noqa

__all__ += _new_recurrences.__all__


_NVIDIAS_MODULES = ("activation", "attn_interface", "fused_mlp", "moe_interface", "ops")


def __getattr__(name: str) -> Any:
    """NVIDIA's spellings are built on these ops, and so can only be looked up late."""
    if name in _NVIDIAS_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if not name.startswith("_") and name in (compat := importlib.import_module("tilegym.compat")).__all__:
        return globals().setdefault(name, getattr(compat, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list({*globals(), *importlib.import_module("tilegym.compat").__all__})
