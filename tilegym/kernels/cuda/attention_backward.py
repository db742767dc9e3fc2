"""The launcher of attention's backward pass: `prepare`, one kernel or for wide heads two, and `add_up`."""

import math
from ctypes import c_float, c_int32
from typing import Any

import torch
from torch import Tensor

from tilegym._layout import empty_heads_like
from tilegym.kernels.cuda.attention import WIDE, heads_of, shift_of
from tilegym.kernels.cuda.launch import ELEMENTS, get_kernel
from tilegym.kernels.cuda.registration import implements_training_op
from tilegym.kernels.cuda.tensor_maps import TensorMap, aligned, has_aligned_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.attention import named_options
from tilegym.kernels.shared.operands import cdiv

# As in the kernels.
_KEYS, _WIDE_QUERIES, _CLUSTER, _SLAB_ROWS, _THREADS, _PREPARING_THREADS = 128, 128, 2, 16, 384, 256
_SHARED_BYTES = 227 * 1024

SWITCHES: dict[str, int] = {"ORDERED": 1, "HELD": 0, "EARLY": 1, "DQ_LAST": 0, "CARRY": 0, "PREFETCH": 0, "SEED": 0, "DEFER": 0}
FORCED: dict[str, int] = {}


@implements_training_op
def attention_backward(
    wanted: list[bool],
    grad: Tensor,
    grad_lse: Tensor | None,
    out: Tensor,
    sums: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    _sinks: None,
    *flat: Any,
) -> tuple[Tensor | None, ...]:
    grads = [empty_heads_like(x, x.shape[3]) if flag else None for flag, x in zip(wanted, (q, k, v), strict=False)]
    if q.numel() == 0 or k.numel() == 0:
        return *(None if gradient is None else gradient.zero_() for gradient in grads), None
    grad_q, grad_k, grad_v = grads
    _, options = named_options(*flat)
    (batch, heads, queries, features), (kv_heads, keys) = q.shape, k.shape[1:3]
    q, k, v, grad, out = map(_readable, (q, k, v, grad, out))
    is_wide, device, width = features == WIDE, q.get_device(), cdiv(features, 32) * 32
    step = FORCED.get("step", 128 if width == 64 else 64)
    macros = {"ELEMENT": ELEMENTS[q.dtype], "FEATURES": width, "QUERIES": step}
    scale = features**-0.5 if options["scale"] is None else options["scale"]
    shift = shift_of(queries, keys, options["causal"], options["q_offset"])
    problem = (batch, kv_heads, heads // kv_heads, queries, keys, shift)
    at_once = gpu_of(q).multiprocessors // (_CLUSTER if is_wide else 1)
    shares, band = schedule_for(batch * kv_heads, cdiv(keys, _KEYS), cdiv(queries, step) * heads // kv_heads, at_once)
    shares, band = FORCED.get("shares", shares), FORCED.get("band", band)
    tiles, key_tiles = batch * heads * cdiv(queries, step), batch * kv_heads * cdiv(keys, _KEYS)

    per_query = sums.new_empty((tiles, 2, step))
    turns, drawn = (None if is_wide else sums.new_empty(count, dtype=torch.int32) for count in (tiles, 1))
    sums_q = None if is_wide else sums.new_empty((1, tiles, step, width))
    parts_k, parts_v = (
        None if gradient is None or shares == 1 else sums.new_empty((shares, key_tiles, _KEYS, width))
        for gradient in (grad_k, grad_v)
    )
    sums, grad_lse = sums.contiguous(), None if grad_lse is None else grad_lse.contiguous()
    get_kernel("attention_backward_ends.cu", "prepare", **macros).launch(
        device, tiles, _PREPARING_THREADS, 0, heads_of(out), heads_of(grad), sums[0], sums[1], grad_lse, per_query,
        turns, drawn, None if SWITCHES["ORDERED"] else sums_q
    )

    def maps(query_rows: int, key_rows: int) -> tuple[TensorMap, ...]:
        return TensorMap(q, query_rows), TensorMap(k, key_rows), TensorMap(v, key_rows), TensorMap(grad, query_rows)

    by_keys = (per_query, (heads_of(grad_k), parts_k), (heads_of(grad_v), parts_v))
    numbers = (c_float(scale * math.log2(math.e)), *map(c_int32, (*problem, shares, band)))
    if not is_wide:
        get_kernel("attention_backward.cu", "attention_backward", **macros, **SWITCHES).launch(
            device, min(shares * key_tiles, at_once), _THREADS, _SHARED_BYTES, *maps(step, _KEYS), *by_keys, sums_q,
            turns, drawn, *numbers
        )
    if is_wide and (grad_k is not None or grad_v is not None):
        get_kernel("attention_backward_wide_keys.cu", "wide_keys", **macros).launch(
            device, shares * key_tiles * _CLUSTER, _THREADS, _SHARED_BYTES, *maps(step, step), *by_keys, *numbers
        )
    if is_wide and grad_q is not None:
        get_kernel("attention_backward_wide_queries.cu", "wide_queries", **macros).launch(
            device, batch * heads * cdiv(queries, _WIDE_QUERIES), _THREADS, _SHARED_BYTES, *maps(_WIDE_QUERIES, step),
            per_query, heads_of(grad_q), *numbers[:-2]
        )
    jobs = [_unfinished(*pair) for pair in ((grad_k, parts_k), (grad_v, parts_v), (grad_q, sums_q))]
    if slabs := sum(job[-1] for job in jobs):
        get_kernel("attention_backward_ends.cu", "add_up", **macros).launch(
            device, slabs, width, 0, *jobs, c_float(scale)
        )
    return *grads, None


def schedule_for(kv_heads: int, key_tiles: int, steps: int, at_once: int) -> tuple[int, int]:
    return max(min(round(2 * at_once / (kv_heads * key_tiles)), steps // 4), 1), 8


def _readable(x: Tensor) -> Tensor:
    return aligned(x if has_aligned_rows(x, may_repeat=False) else x.contiguous())


def _unfinished(gradient: Tensor | None, parts: Tensor | None) -> tuple[Any, ...]:
    """The `Unfinished` of attention_backward_ends.cu."""
    if gradient is None or parts is None:
        return heads_of(None), None, 0, 0, 0
    shares, tiles, rows, _ = parts.shape
    slabs = tiles * rows // _SLAB_ROWS
    return heads_of(gradient), parts, shares, slabs // math.prod(gradient.shape[:2]), slabs
