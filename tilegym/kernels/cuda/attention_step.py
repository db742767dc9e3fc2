"""The launcher of `attention_step.cu`."""

from ctypes import c_float, c_int32
from typing import Any

import torch
from torch import Tensor

from tilegym.backend.implementation import tensors_in
from tilegym.backend.launching import state
from tilegym.backend.tracing import is_traced
from tilegym.kernels.cuda.launch import ELEMENTS, get_kernel
from tilegym.kernels.cuda.registration import implements
from tilegym.kernels.cuda.tensor_maps import has_aligned_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.decoding import UNSEEN_WRITE
from tilegym.kernels.shared.operands import cdiv, starts_aligned

_CLUSTER, _THREADS, _MOST_NEW = 8, 128, 8
_PAYS_UNTIL = {64: 2048, 128: 2048, 256: 1024}  # tokens in sight, by head dim


def _declines(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    **options: Any,
) -> str | None:
    if is_traced():
        return UNSEEN_WRITE
    table, gains = options["block_table"], (options["q_norm_weight"], options["k_norm_weight"])
    if table is None or options["starts"] is not None:
        return "it takes a `block_table`, and no `starts`"
    if any(each.dtype != torch.int32 or each.stride(-1) != 1 for each in (table, positions)):
        return "it takes a table and positions that are dense and int32"
    if q.shape[2] not in _PAYS_UNTIL or cos.shape[1] % 16:
        return f"it takes the head dims {tuple(_PAYS_UNTIL)}, of which a multiple of 16 rotate"
    if options["query_length"] > _MOST_NEW:
        return f"it takes a `query_length` of up to {_MOST_NEW}"
    if q.numel() >= 2**31:
        return "it indexes its result in int32"
    if (gains[0] is None) != (gains[1] is None):
        return "it normalises both of q and k, or neither"
    floats = tensors_in(q, k, v, k_cache, v_cache, cos, sin, *gains, options["sinks"], options["gate"])
    if q.element_size() != 2 or any(each.dtype != q.dtype for each in floats):
        return "it takes bf16 and fp16, and one dtype for all"
    is_dense = all(starts_aligned(each) and has_aligned_rows(each, may_repeat=True) for each in floats)
    return None if is_dense else "it takes dense features that start on 16-byte boundaries"


def _defers(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, *_: Any, **options: Any) -> str | None:
    if not state.is_chained:
        return "it gains only by starting early, within the engine's steps"
    slots = k_cache.shape[2] * options["block_table"].shape[1]
    is_short = min(options["window"] or slots, slots) <= _PAYS_UNTIL[q.shape[2]]
    # Blocks on a multiprocessor. A draft may have more, as the other backends take two passes for it.
    each = 1 if options["query_length"] == 1 else 4
    return None if is_short and _blocks(q, k) <= each * gpu_of(q).multiprocessors else "it is for a few short sequences"


def _blocks(q: Tensor, k: Tensor) -> int:
    return q.shape[0] * k.shape[1] * cdiv(q.shape[1] // k.shape[1], _CLUSTER) * _CLUSTER


@implements("attention_step", declines=_declines, defers=_defers, leads=True)
def attention_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    starts: None,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    eps: float,
    offset: float,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    block_table: Tensor,
    interleaved: bool,
    gate: Tensor | None,
    query_length: int,
) -> Tensor:
    (batch, heads, width), (pages, kv_heads, page, _), out = q.shape, k_cache.shape, q.new_empty(q.shape)
    if batch == 0:
        return out
    sizes = {"DIM": width, "KV_HEADS": kv_heads, "GROUP": heads // kv_heads, "PAGE": page, "ROTARY": cos.shape[1]}
    sizes["MOST_NEW"] = 1 if query_length == 1 else _MOST_NEW
    flags = {"INTERLEAVED": interleaved, "NORMED": q_norm_weight is not None, "GATED": gate is not None}
    macros = sizes | {name: int(flag) for name, flag in (flags | {"CAPPED": softcap is not None}).items()}
    kernel = get_kernel("attention_step.cu", "attention_of_step", True, ELEMENT=ELEMENTS[q.dtype], **macros)
    inputs = (*map(_as_struct, (q, k, v, gate, cos, sin)), q_norm_weight, k_norm_weight, sinks)
    caches = (_as_struct(k_cache), _as_struct(v_cache), (block_table, block_table.stride(0), pages), positions)
    slots = page * block_table.shape[1]
    numbers = map(c_float, (eps, offset, width**-0.5 if scale is None else scale, softcap or 0.0))
    lengths = map(c_int32, (min(window or slots, slots), slots, query_length))
    kernel.launch(q.get_device(), _blocks(q, k), _THREADS, 0, inputs, *caches, out, *numbers, *lengths)
    return out


def _as_struct(x: Tensor | None) -> tuple[Any, ...]:
    return (x, *(() if x is None else x.stride()[:-1]), 0, 0, 0)[:4]
