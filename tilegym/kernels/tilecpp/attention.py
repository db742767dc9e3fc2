"""The launcher of `attention.cu`, and for a few queries on a cache, of `attention_decode.cu` and its merge."""

import math
from typing import Any

import torch
from torch import Tensor

from tilegym._layout import empty_heads_like
from tilegym.backend.op import get_op
from tilegym.configs.cutile import AttentionTile, RowTile
from tilegym.configs.cutile import attention as configs
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.attention import FEW_QUERIES, needs_exact_tanh
from tilegym.kernels.shared.constants import LOG2_E
from tilegym.kernels.shared.decoding import MAX_SPLITS, count_splits
from tilegym.kernels.shared.operands import cdiv
from tilegym.kernels.tilecpp.launch import get_kernel, untuned
from tilegym.kernels.tilecpp.operands import for_tma, size_problem, strided
from tilegym.kernels.tilecpp.registration import BACKEND

_ATTENTION = get_op("attention")
_MERGER = RowTile(MAX_SPLITS, 32)


def _declines(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> str | None:
    if name := _ATTENTION.option_beyond(("causal", "scale", "window", "softcap", "q_offset", "return_lse"), options):
        return f"its kernel has no `{name}`"
    if isinstance(options["q_offset"], Tensor):
        return "it takes `q_offset` as an int only"
    for name in ("scale", "softcap"):
        if options[name] is not None and not 1e-15 < options[name] < 1e15:
            return f"it takes a positive `{name}`, well within fp32's range"
    if any(x.element_size() != 2 for x in (q, k, v)):
        return "it takes bf16 and fp16 only"
    if any(x.shape[3] % 8 or not 0 < x.shape[3] <= 256 for x in (q, v)):
        return "it takes head dims up to 256 in steps of 8"
    return size_problem(q.numel(), k.numel(), v.numel(), q.shape[0] * q.shape[1] * q.shape[2] * v.shape[3])


@BACKEND.implements("attention", declines=_declines, experimental=True)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    q_offset: int | None,
    return_lse: bool,
    **_: None,
) -> Any:
    (batch, heads, queries, features), (kv_heads, keys, value_features) = q.shape, v.shape[1:]
    out = empty_heads_like(q, value_features)
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32) if return_lse else None
    if q.numel() == 0 or keys == 0:  # a tensor with no elements cannot be described to TMA
        return out.zero_() if lse is None else (out.zero_(), lse.fill_(-math.inf))
    is_decode, gpu, group = queries <= FEW_QUERIES and queries < keys, gpu_of(q), heads // kv_heads
    if is_decode:
        tile = untuned(configs.decode)(gpu, batch * kv_heads, group * queries, features, value_features, 2, False)
    else:
        tile = configs.padded_prefill(gpu, features, value_features, 2)
    macros: dict[str, Any] = {
        **_sizes(tile),
        "ELEMENT": q.dtype,
        "HEAD_DIM": features,
        "VALUE_DIM": value_features,
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "WINDOWED": window is not None,
        "SOFTCAPPED": softcap is not None,
        "EXACT_TANH": needs_exact_tanh(q, softcap, return_lse),
        "HAS_LSE": return_lse,
    }
    arrays = (*strided(for_tma(q)), *strided(for_tma(k)), *strided(for_tma(v)), *strided(out))
    scale = features**-0.5 if scale is None else scale
    scoring = float(scale / (softcap or 1)), (softcap or scale) * LOG2_E
    numbers = (batch, queries, keys, *_band(queries, keys, causal, window, q_offset), *scoring)
    if not is_decode:
        kernel = get_kernel("attention.cu", "attention", tile, **macros)
        kernel(batch * heads * cdiv(queries, tile.rows), *arrays, lse, *numbers)
        return out if lse is None else (out, lse)

    blocks = batch * kv_heads * cdiv(group * queries, tile.rows)
    splits = count_splits(tile.resident_blocks(gpu), blocks, cdiv(keys, tile.keys))
    kernel = get_kernel("attention_decode.cu", "attention_decode", tile, IS_SPLIT=splits is not None, **macros)
    if splits is None:
        kernel(blocks, *arrays, lse, *numbers, None, 1)
    else:
        part_lse = q.new_empty((batch * heads * queries, splits), dtype=torch.float32)
        parts = part_lse.new_empty((*part_lse.shape, value_features))
        kernel(blocks * splits, *arrays, part_lse, *numbers, parts, splits)
        _merge(parts, part_lse, out, lse)
    return out if lse is None else (out, lse)


def _sizes(tile: AttentionTile) -> dict[str, int]:
    sizes = {"ROWS": tile.rows, "KEYS": tile.keys, "FEATURES": tile.features, "VALUE_FEATURES": tile.value_features}
    return {**sizes, "UNIT": 8, "PEELS": tile.peels}


def _band(queries: int, keys: int, causal: bool, window: int | None, q_offset: int | None) -> list[int]:
    """The `low` and `high` of a `Band`, each cut to where it stops making a difference."""
    own, reach = keys - queries if q_offset is None else q_offset, math.inf if window is None else window - 1
    return [int(min(max(x, -queries), keys)) for x in (own - reach, own if causal else own + reach)]


def _merge(parts: Tensor, part_lse: Tensor, out: Tensor, lse: Tensor | None) -> None:
    (rows, splits, width), (_, heads, queries, _) = parts.shape, out.shape
    sizes = {"RUNS": _MERGER.rows, "COLUMNS": _MERGER.columns, "VALUE_DIM": width, "HAS_LSE": lse is not None}
    kernel = get_kernel("attention_merge.cu", "attention_merge", _MERGER, ELEMENT=out.dtype, UNIT=8, **sizes)
    kernel(rows * cdiv(width, _MERGER.columns), parts, part_lse, *strided(out), lse, heads, queries, splits)
