"""The launcher of `attention.cu`."""

import math
from typing import Any

import torch
from torch import Tensor

from tilegym._layout import empty_heads_like
from tilegym.backend.op import get_op
from tilegym.configs.cutile import attention as configs
from tilegym.kernels.cuda.attention import shift_of
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.constants import LOG2_E
from tilegym.kernels.shared.operands import cdiv
from tilegym.kernels.tilecpp.launch import get_kernel
from tilegym.kernels.tilecpp.operands import for_tma, size_problem, strided
from tilegym.kernels.tilecpp.registration import BACKEND

_ATTENTION = get_op("attention")


def _declines(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> str | None:
    if name := _ATTENTION.option_beyond(("causal", "scale", "q_offset", "return_lse"), options):
        return f"its kernel has no `{name}`"
    if isinstance(options["q_offset"], Tensor):
        return "it takes `q_offset` as an int only"
    if options["scale"] is not None and not 1e-30 < options["scale"] < 1e30:
        return "it takes a positive `scale`, well within fp32's range"
    if any(x.element_size() != 2 for x in (q, k, v)):
        return "it takes bf16 and fp16 only"
    if any(x.shape[3] % 8 or not 0 < x.shape[3] <= 256 for x in (q, v)):
        return "it takes head dims up to 256 in steps of 8"
    return size_problem(q.numel(), k.numel(), v.numel(), math.prod(q.shape[:3]) * v.shape[3])


@BACKEND.implements("attention", declines=_declines, experimental=True)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    scale: float | None,
    q_offset: int | None,
    return_lse: bool,
    **_: None,
) -> Any:
    (batch, heads, queries, features), (kv_heads, keys, value_features) = q.shape, v.shape[1:]
    out = empty_heads_like(q, value_features)
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32) if return_lse else None
    if q.numel() == 0 or keys == 0:  # a tensor with no elements cannot be described to TMA
        return out.zero_() if lse is None else (out.zero_(), lse.fill_(-math.inf))
    tile = configs.padded_prefill(gpu_of(q), features, value_features, 2)
    kernel = get_kernel(
        "attention.cu",
        "attention",
        tile,
        ELEMENT=q.dtype,
        UNIT=8,
        ROWS=tile.rows,
        KEYS=tile.keys,
        FEATURES=tile.features,
        VALUE_FEATURES=tile.value_features,
        HEAD_DIM=features,
        VALUE_DIM=value_features,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        HAS_LSE=return_lse,
    )
    arrays = (*strided(for_tma(q)), *strided(for_tma(k)), *strided(for_tma(v)), *strided(out), lse)
    shift, unit = shift_of(queries, keys, causal, q_offset), (features**-0.5 if scale is None else scale) * LOG2_E
    kernel(batch * heads * cdiv(queries, tile.rows), *arrays, batch, queries, keys, shift, unit)
    return out if lse is None else (out, lse)
