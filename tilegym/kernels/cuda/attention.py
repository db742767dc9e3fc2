"""The launcher of `attention.cu`."""

import math
from ctypes import c_float, c_int32
from typing import Any

import torch
from torch import Tensor

from tilegym._layout import empty_heads_like
from tilegym.kernels.cuda.launch import ELEMENTS, get_kernel
from tilegym.kernels.cuda.registration import implements, implements_training_op
from tilegym.kernels.cuda.tensor_maps import TensorMap, aligned, has_aligned_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.attention import named_options
from tilegym.kernels.shared.operands import cdiv

WIDE = 256  # the head dim that has other tiles
HEAD_DIMS = (*range(64, 129, 8), WIDE)
MAX_LENGTH = 2**29  # positions are added in int32
SECTION_BYTES = 16 * 2**20  # of keys and values: what stays in the L2 cache beside the queries and results

# As in attention.cu.
_TILE, _WIDE_STEP, _WARP_ROWS, _DEPTH, _THREADS = 128, 80, 16, 16, 384


def _declines(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    scale: float | None,
    q_offset: int | Tensor | None,
    return_lse: bool,
    **others: Any,
) -> str | None:
    for name, value in others.items():
        if value is not None:
            return f"its kernel has no `{name}`"
    if isinstance(q_offset, Tensor):
        return "it takes `q_offset` as an int only"
    if scale is not None and not 1e-30 < scale < 1e30:
        return "it takes a positive `scale`, well within fp32's range"
    if q.element_size() != 2:
        return "it takes bf16 and fp16 only"
    if q.shape[3] not in HEAD_DIMS or v.shape[3] != q.shape[3]:
        return "it takes head dims from 64 to 128 in steps of 8, and 256, the same for q and v"
    if q.shape[2] > MAX_LENGTH or k.shape[2] > MAX_LENGTH:
        return f"it takes up to {MAX_LENGTH} tokens"
    if not all(has_aligned_rows(x, may_repeat=False) for x in (q, k, v)):
        return "it takes dense features, and other strides that are positive multiples of 16 bytes"
    return None


def _defers(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> str | None:
    return "its kernel is for whole tiles of queries, and does not split the keys" if q.shape[2] < _TILE else None


@implements("attention", declines=_declines, defers=_defers)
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
    out, lse = _attend(q, k, v, None, causal, scale, q_offset, return_lse)
    return out if lse is None else (out, lse)


@implements_training_op
def attention_forward(q: Tensor, k: Tensor, v: Tensor, _sinks: None, *flat: Any) -> tuple[Any, ...]:
    sums, (_, options) = q.new_empty((2, *q.shape[:3]), dtype=torch.float32), named_options(*flat)
    return *_attend(q, k, v, sums, *map(options.get, ("causal", "scale", "q_offset", "return_lse"))), sums


def shift_of(queries: int, keys: int, causal: bool, q_offset: int | None) -> int:
    """Query i sees the keys up to i + shift."""
    if not causal:
        return keys
    return keys - queries if q_offset is None else min(max(q_offset, -queries), keys)


def heads_of(x: Tensor | None) -> tuple[Any, ...]:
    """A launch argument: the `Heads` of heads.cuh."""
    return (None, *[0] * 6) if x is None else (x, *x.shape[1:], *x.stride()[:3])


def _attend(q: Tensor, k: Tensor, v: Tensor, sums: Tensor | None, *options: Any) -> tuple[Tensor, Tensor | None]:
    causal, scale, q_offset, return_lse = options
    (batch, heads, queries, features), (kv_heads, keys) = q.shape, k.shape[1:3]
    out = empty_heads_like(q, features)
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32) if return_lse else None
    if q.numel() == 0 or keys == 0:  # a tensor with no elements has no tensor map
        if sums is not None:
            sums.zero_()
        return out.zero_(), None if lse is None else lse.fill_(-math.inf)

    section = min(math.ceil(SECTION_BYTES / (2 * keys * features * k.element_size())), batch * kv_heads)
    problem = (batch, kv_heads, heads // kv_heads, queries, keys, shift_of(queries, keys, causal, q_offset), section)
    tasks, is_wide = batch * heads * cdiv(queries, _TILE), features == WIDE
    get_kernel("attention.cu", "attention", ELEMENT=ELEMENTS[q.dtype], FEATURES=cdiv(features, _DEPTH) * _DEPTH).launch(
        q.get_device(),
        min(tasks, gpu_of(q).multiprocessors),
        _THREADS,
        (113 if features == 64 else 225) * 1024,
        TensorMap(aligned(q), _TILE),
        *(TensorMap(aligned(x), _WIDE_STEP if is_wide else _TILE) for x in (k, v)),
        heads_of(out) if is_wide else TensorMap(out, _WARP_ROWS),
        (lse, None, None) if sums is None else (lse, sums[0], sums[1]),
        c_float((features**-0.5 if scale is None else scale) * math.log2(math.e)),
        *map(c_int32, problem),
    )
    return out, lse
