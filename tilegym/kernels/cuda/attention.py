"""The launcher of `attention.cu`."""

import math
from ctypes import c_float, c_int32
from typing import Any

import torch
from torch import Tensor

from tilegym._layout import empty_heads_like
from tilegym.kernels.cuda.launch import ELEMENTS, get_kernel
from tilegym.kernels.cuda.registration import implements
from tilegym.kernels.cuda.tensor_maps import TensorMap, aligned, has_aligned_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared import defers
from tilegym.kernels.shared.operands import cdiv

HEAD_DIMS = tuple(range(64, 129, 8))
MAX_LENGTH = 2**29  # positions are added in int32
SECTION_BYTES = 16 * 2**20  # of keys and values: what stays in the L2 cache beside the queries and results

# As in attention.cu.
_TILE, _WARP_ROWS, _THREADS, _TILES_HELD, _BARRIER_BYTES = 128, 16, 384, 7, 1024
_DEPTH, _PANEL_COLUMNS = 16, 64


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
        return "it takes head dims from 64 to 128 in steps of 8, the same for q and v"
    if q.shape[2] > MAX_LENGTH or k.shape[2] > MAX_LENGTH:
        return f"it takes up to {MAX_LENGTH} tokens"
    if not all(has_aligned_rows(x, may_repeat=False) for x in (q, k, v)):
        return "it takes dense features, and other strides that are positive multiples of 16 bytes"
    return None


def _defers(q: Tensor, *_: Any, **__: Any) -> str | None:
    if q.shape[3] not in (64, 128, *defers.CUDA_LEADS_AT):
        return "its kernel has not run on a GPU with this head dim"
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
    (batch, heads, queries, features), (kv_heads, keys) = q.shape, k.shape[1:3]
    out = empty_heads_like(q, features)
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32) if return_lse else None
    if q.numel() == 0 or keys == 0:  # a tensor with no elements has no tensor map
        return out.zero_() if lse is None else (out.zero_(), lse.fill_(-math.inf))

    shift = keys - queries if q_offset is None else min(max(q_offset, -queries), keys)
    section = min(math.ceil(SECTION_BYTES / (2 * keys * features * k.element_size())), batch * kv_heads)
    problem = (batch, kv_heads, heads // kv_heads, queries, keys, shift if causal else keys, section)
    tasks = batch * heads * math.ceil(queries / _TILE)
    depth, width = (cdiv(features, unit) * unit for unit in (_DEPTH, _PANEL_COLUMNS))
    get_kernel("attention.cu", "attention", ELEMENT=ELEMENTS[q.dtype], FEATURES=depth).launch(
        q.get_device(),
        min(tasks, gpu_of(q).multiprocessors),
        _THREADS,
        _TILES_HELD * _TILE * width * q.element_size() + _BARRIER_BYTES,
        *(TensorMap(aligned(x), _TILE) for x in (q, k, v)),
        TensorMap(out, _WARP_ROWS),
        lse,
        c_float((features**-0.5 if scale is None else scale) * math.log2(math.e)),
        *map(c_int32, problem),
    )
    return out if lse is None else (out, lse)
