"""Attention on batches and on packed sequences, over a launcher for many queries and one for a few on a cache."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym._layout import MAX_HEAD_DIM, as_one_row, as_packed, empty_heads_like
from tilegym.backend.implementation import needs_gradient
from tilegym.kernels.registration import KernelBackend
from tilegym.kernels.shared import defers
from tilegym.kernels.shared.operands import cdiv, float8_problem, uses_tf32

MAX_FUSED_HEAD_DIM = 256  # the widest whose gradients a block can keep in registers
FEW_QUERIES = 16

Offsets = tuple[Tensor, Tensor]  # of packed queries, and of their keys


@dataclass(frozen=True)
class Scoring:
    """The options that shape the code, and so are compiled in."""

    causal: bool
    windowed: bool
    softcapped: bool
    ends_at_last_key: bool  # the last query sits at the last real key, and not the first at `Options.shift`
    scale_is_positive: bool
    tf32: bool
    exact_tanh: bool


@dataclass(frozen=True)
class Options:
    """The options that are read at run time. The first six are arrays, or None."""

    key_mask: Any
    kv_lens: Any
    q_offsets: Any
    segment_ids: Any
    bias: Any
    slopes: Any
    shift: int
    window: int
    scale: float
    softcap: float


def register(
    backend: KernelBackend,
    prefill: Callable[..., None],
    decode: Callable[..., None],
    *,
    has_float8: bool = False,
    trains_up_to: int = MAX_FUSED_HEAD_DIM,
) -> None:
    def declines(q: Tensor, k: Tensor, v: Tensor, *_: Any, sinks: Tensor | None, **__: Any) -> str | None:
        trains = needs_gradient(q, k, v, sinks)
        if max(q.shape[-1], v.shape[-1]) > MAX_HEAD_DIM:
            return f"it takes head dims up to {MAX_HEAD_DIM}"
        if trains and max(q.shape[-1], v.shape[-1]) > trains_up_to:
            return f"it takes head dims with gradients up to {trains_up_to}"
        if q.element_size() > 1:
            return None
        if not has_float8:
            return "it has no float8 kernel"
        return "it has no backward pass in float8" if trains else float8_problem(q)

    def attend(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        offsets: Offsets | None,
        sums: Tensor | None,
        options: dict[str, Any],
    ) -> tuple[Tensor, Tensor | None]:
        out = empty_heads_like(q, v.shape[3])
        lse = q.new_empty(q.shape[:3], dtype=torch.float32) if options["return_lse"] else None
        if q.numel() == 0:
            return out, lse
        if offsets is not None:  # for the queries of no sequence
            out.zero_()
            lse = None if lse is None else lse.fill_(-math.inf)
        k, v, options = with_a_key(k, v, options)
        if q.element_size() == 1:
            q, k, v = _partly_widened(q, k, v, options["return_lse"])
        encoded = encode_options(q, k.shape[2], **options)
        if q.shape[2] <= FEW_QUERIES and q.shape[2] < k.shape[2] and offsets is None and sums is None:
            decode(q, k, v, sinks, out, lse, *encoded)
        else:
            prefill(q, k, v, sinks, out, lse, sums, offsets, *encoded)
        return out, lse

    @backend.implements("attention", declines=declines, defers=defers.attention)
    def attention(q: Tensor, k: Tensor, v: Tensor, *, sinks: Tensor | None, **options: Any) -> Any:
        out, lse = attend(q, k, v, sinks, None, None, options)
        return out if lse is None else (out, lse)

    @backend.implements("attention_varlen", declines=declines)
    def attention_varlen(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        *_: int,
        sinks: Tensor | None,
        **options: Any,
    ) -> Any:
        offsets = (cu_seqlens_q, cu_seqlens_k)
        out, lse = attend(as_one_row(q), as_one_row(k), as_one_row(v), sinks, offsets, None, options)
        return as_packed(out) if lse is None else (as_packed(out), lse[0])

    @backend.implements_training_op
    def attention_forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *flat: Any) -> tuple[Any, ...]:
        sums = q.new_empty((2, *q.shape[:3]), dtype=torch.float32)
        offsets, options = named_options(*flat)
        return *attend(q, k, v, sinks, offsets, sums, options), sums


def count_slots(tokens: int, offsets: Offsets | None, size: int) -> int:
    """The tiles that a grid has room for. Only the device knows the lengths of packed sequences.

    Sequence n owns the slots from `offsets[n] // size + n` on: at least as many as it has tiles, and at most one more.
    """
    if offsets is None:
        return cdiv(tokens, size)
    return tokens // size + sequences if (sequences := offsets[0].shape[0] - 1) else 0


def _partly_widened(q: Tensor, k: Tensor, v: Tensor, is_exact: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Of float8 operands, only q and k are multiplied as they are: weights rounded to float8 would lose the small ones.

    A kernel widens the rest tile by tile. Where that would be repeated for many queries, it is done here, once.
    Hopper sums products of float8 in about 14 bits, so for an fp32 result such as the LSE, q is widened too.
    """
    q = q.half() if is_exact else q
    is_read_often = q.shape[1] * q.shape[2] >= k.shape[1] * k.shape[2]
    return (q, k.to(q.dtype), v.half()) if is_read_often else (q, k, v)


def named_options(
    key_mask: Tensor | None,
    kv_lens: Tensor | None,
    q_offset: Tensor | None,
    segment_ids: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    shift: int | None,
    return_lse: bool,
) -> tuple[Offsets | None, dict[str, Any]]:
    """A training op's flat arguments, as the op's launcher has them."""
    offsets = None if cu_seqlens_q is None or cu_seqlens_k is None else (cu_seqlens_q, cu_seqlens_k)
    masks = {"key_mask": key_mask, "kv_lens": kv_lens, "segment_ids": segment_ids, "causal": causal, "window": window}
    scores = {"bias": bias, "alibi_slopes": alibi_slopes, "scale": scale, "softcap": softcap, "return_lse": return_lse}
    return offsets, {**masks, **scores, "q_offset": shift if q_offset is None else q_offset}


def with_a_key(k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """An array with no elements cannot be described to TMA, so in place of no keys pass one, and hide it."""
    if k.shape[2]:
        return k, v, options
    k, v = (x.new_zeros((*x.shape[:2], 1, x.shape[3])) for x in (k, v))
    hidden = k.new_zeros((k.shape[0], 1), dtype=torch.bool)
    return k, v, {**options, "key_mask": hidden, "segment_ids": None, "bias": None}


def encode_options(
    q: Tensor,
    keys: int,
    *,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    return_lse: bool,
    key_mask: Tensor | None = None,
    kv_lens: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    segment_ids: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Options, Scoring]:
    scale = q.shape[3] ** -0.5 if scale is None else scale
    q_offsets, shift = (q_offset, 0) if isinstance(q_offset, Tensor) else (None, q_offset)
    bias = None if bias is None else _with_aligned_rows(bias).expand(*q.shape[:3], keys)
    arrays = (key_mask, kv_lens, q_offsets, segment_ids, bias, alibi_slopes)
    exact_tanh = needs_exact_tanh(q, softcap, return_lse)
    return (
        Options(*arrays, shift or 0, window or 0, scale, softcap or 1.0),
        Scoring(causal, window is not None, softcap is not None, shift is None, scale > 0, uses_tf32(q), exact_tanh),
    )


def needs_exact_tanh(q: Tensor, softcap: float | None, return_lse: bool) -> bool:
    """A quick one is not good for an fp32 result such as the LSE, or times a huge cap."""
    return softcap is not None and (return_lse or q.dtype == torch.float32 or softcap > 256)


def _with_aligned_rows(bias: Tensor) -> Tensor:
    """Rows that start at multiples of 16 load faster, and spare a compile for each kind of ragged length."""
    bias = bias[tuple(slice(None if stride else 1) for stride in bias.stride())]  # a broadcast is not copied
    keys = bias.shape[3]
    is_aligned = 1 in bias.stride() and all(stride == 1 or stride % 16 == 0 for stride in bias.stride())
    return bias if keys == 1 or is_aligned else F.pad(bias, (0, -keys % 16))[..., :keys]
