"""Scaled dot-product attention, for prefill, decode and packed sequences."""

from typing import Any

import torch
from torch import Tensor

from tilegym._context_parallel import backend_for_attention, refuse_within_context_parallel
from tilegym._layout import as_one_row, as_packed, empty_heads_like
from tilegym.backend.dispatcher import built_in
from tilegym.backend.implementation import needs_gradient
from tilegym.backend.op import get_op
from tilegym.backend.selector import AUTO, get_current_backend
from tilegym.backend.tracing import is_traced
from tilegym.backend.training import Choice
from tilegym.ops._buckets import Buckets, Sizes
from tilegym.ops._checks import (
    FLOAT8S,
    FLOATS,
    INDICES,
    MASKS,
    autocast,
    check_flag,
    check_int,
    check_like,
    check_shape,
    check_tensor,
    checked_float,
    checked_softcap,
    format_shape,
)
from tilegym.ops._gradients.attention import ATTENTION_TRAINING, ATTENTION_VARLEN_TRAINING, Chosen

_ATTENTION = get_op("attention")
_ATTENTION_VARLEN = get_op("attention_varlen")

# Positions and windows are added in int32. A window of twice the limit reaches every key.
_POSITION_LIMIT = 2**29
_OPERANDS = FLOATS | FLOAT8S


def results_of(q: Tensor, k: Tensor, v: Tensor, *_: Any, return_lse: bool, **__: Any) -> Tensor | tuple[Tensor, Tensor]:
    out = empty_heads_like(q, v.shape[3])
    return (out, q.new_empty(q.shape[:3], dtype=torch.float32)) if return_lse else out


def _sizes(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Sizes:
    lengths = q.shape[2], k.shape[2], q.shape[0] * q.shape[1]
    return Sizes(lengths, (q.shape[3], v.shape[3]), (q, k, v), rounds_widths=False)


@built_in(
    _ATTENTION,
    "Tensor q, Tensor k, Tensor v, bool causal, float? scale, SymInt? window, float? softcap, Tensor? sinks, "
    "Tensor? key_mask, Tensor? kv_lens, Tensor? q_offset, Tensor? segment_ids, Tensor? bias, Tensor? alibi_slopes, "
    "bool return_lse",
    results_of,
    training=ATTENTION_TRAINING,
    buckets=Buckets(_sizes),
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_mask: Tensor | None = None,
    kv_lens: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    segment_ids: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`softmax(scale * q @ k.mT) @ v` for each head, without ever holding all the scores: for prefill or decode.

    A query that sees no key gives zeros, and with no sink an LSE of -inf.

    Args:
        q: `[B,Hq,Sq,D]`, in any float dtype or in float8.
        k, v: `[B,Hkv,Sk,D]` and `[B,Hkv,Sk,Dv]`, in q's dtype. Hkv divides Hq.
        causal: a query sees no key after its own position.
        scale: multiplies `q . k`; by default `D ** -0.5`.
        window: a query sees only keys less than this many positions away.
        softcap: a scaled score s becomes `softcap * tanh(s / softcap)`.
        sinks: `[Hq]` floats: one more logit per head in the softmax's denominator.
        key_mask: `[B,Sk]`, true or non-zero for the keys to keep. Hidden keys and values must still be finite.
        kv_lens: `[B]`, int32 or int64: how many keys of each row are real. What lies beyond may be NaN.
        q_offset: the position of query 0, within ±2^29: an int, or an integer tensor of one or B elements. By default
            the last query lines up with the last real key, unlike with torch's `is_causal`.
        segment_ids: `[B,Sk]`, int32 or int64. A query sees only keys with the id at its own position.
        bias: broadcasts to `[B,Hq,Sq,Sk]` and is added after the softcap; -inf hides a key.
        alibi_slopes: `[Hq]`; a score loses its head's slope times the distance from query to key.
        return_lse: also return the natural log of each softmax's denominator.

    Returns:
        `[B,Hq,Sq,Dv]` in q's dtype. With `return_lse`, the pair of that and an fp32 `[B,Hq,Sq]`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape, or a number is out of range.
        NotImplementedError: within torch's `context_parallel`, for any option but `causal` and `scale`. There the call
            goes to `F.scaled_dot_product_attention`.

    Example:
        >>> q, (k, v) = torch.randn(1, 8, 32, 64), torch.randn(2, 1, 2, 32, 64)
        >>> out, lse = ops.attention(q, k, v, causal=True, window=16, return_lse=True)
        >>> out.shape, lse.shape
        (torch.Size([1, 8, 32, 64]), torch.Size([1, 8, 32]))
    """
    q, k, v = autocast(q, k, v)
    scoring = causal, scale, window, softcap, sinks, alibi_slopes, return_lse
    options = _checked(q, k, v, *scoring, key_mask, kv_lens, q_offset, segment_ids, bias)
    return _ATTENTION(backend_for_attention(backend), (q, k, v), options)


def _packed_results(q: Tensor, k: Tensor, v: Tensor, *_: Any, return_lse: bool, **__: Any) -> Any:
    out = as_packed(empty_heads_like(as_one_row(q), v.shape[2]))
    return (out, q.new_empty((q.shape[1], q.shape[0]), dtype=torch.float32)) if return_lse else out


@built_in(
    _ATTENTION_VARLEN,
    "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, "
    "bool causal, float? scale, SymInt? window, float? softcap, Tensor? sinks, Tensor? alibi_slopes, bool return_lse",
    _packed_results,
    training=ATTENTION_VARLEN_TRAINING,
)
def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`attention` within each of N packed sequences. A sequence's last query lines up with its last key.

    Args:
        q: `[Tq,Hq,D]`, in any float dtype. A query in no sequence gets zeros, and an LSE of -inf.
        k, v: `[Tk,Hkv,D]` and `[Tk,Hkv,Dv]`, in q's dtype.
        cu_seqlens_q, cu_seqlens_k: `[N+1]`, int32 or int64. Sequence n has the queries from `cu_seqlens_q[n]` up to
            `cu_seqlens_q[n + 1]`, and likewise its keys. Offsets that fall or leave the tokens raise on the CPU. On a
            GPU, checking would mean a wait: the result is then undefined, but no access is out of bounds.
        max_seqlen_q, max_seqlen_k: hints for a backend's grid, in flash-attn's order. The built-in ones need neither,
            so a low one cuts nothing off.
        causal: as in `attention`, and so are `scale`, `window`, `softcap`, `sinks`, `alibi_slopes` and `return_lse`.

    Returns:
        `[Tq,Hq,Dv]` in q's dtype. With `return_lse`, the pair of that and an fp32 `[Hq,Tq]`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.
        NotImplementedError: within torch's `context_parallel`.

    Example:
        >>> (q, k, v), starts = torch.randn(3, 10, 4, 64), torch.tensor([0, 3, 10])
        >>> ops.attention_varlen(q, k, v, starts, starts, 7, 7, causal=True).shape
        torch.Size([10, 4, 64])
    """
    q, k, v = autocast(q, k, v)
    check_tensor("q", q)
    check_shape("q", q, "Tq", "Hq", "D")
    check_like("k", k, q)
    check_shape("k", k, "Tk", "Hkv", q.shape[2])
    _check_heads(q, k, v)
    check_tensor("cu_seqlens_q", cu_seqlens_q, INDICES, beside=q)
    check_shape("cu_seqlens_q", cu_seqlens_q, "N+1")
    if cu_seqlens_q.shape[0] == 0:
        raise ValueError("cu_seqlens_q: expected at least the offset at which the first sequence starts, got none")
    check_tensor("cu_seqlens_k", cu_seqlens_k, INDICES, beside=q)
    check_shape("cu_seqlens_k", cu_seqlens_k, *cu_seqlens_q.shape)
    check_int("max_seqlen_q", max_seqlen_q, 0)
    check_int("max_seqlen_k", max_seqlen_k, 0)
    refuse_within_context_parallel("packed sequences")
    options = checked_scoring(q, causal, scale, window, softcap, sinks, alibi_slopes, return_lse)
    return _ATTENTION_VARLEN(backend, (q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), options)


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    """In both layouts the heads come second and the features last."""
    if q.shape[1] == 0 or q.shape[-1] == 0:
        raise ValueError(f"q: expected at least one head and one feature, got shape {format_shape(q.shape)}")
    check_like("v", v, q)
    check_shape("v", v, *k.shape[:-1], "Dv")
    if v.shape[-1] == 0:
        raise ValueError("v: expected a head dim of at least 1, got 0")
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(f"k: expected a number of heads that divides q's {q.shape[1]}, got {k.shape[1]}")


def choose_for_training(q: Tensor, k: Tensor, v: Tensor, **given: Any) -> Chosen | None:
    """For operands like these. None if no kernel takes the call, or if an option needs a gradient."""
    options = _checked(q, k, v, **{**_ATTENTION.declared.option_defaults, **given})
    call = backend_for_attention(None), (q, k, v), options
    if needs_gradient(*options.values()) or not _ATTENTION.choose(*call, warn=False).opaque:
        return None
    return Chosen.of(Choice(_ATTENTION.select(*call).backend, get_current_backend() == AUTO), options)


def _checked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    return_lse: bool,
    key_mask: Tensor | None,
    kv_lens: Tensor | None,
    q_offset: int | Tensor | None,
    segment_ids: Tensor | None,
    bias: Tensor | None,
) -> dict[str, Any]:
    check_tensor("q", q, _OPERANDS)
    check_shape("q", q, "B", "Hq", "Sq", "D")
    batch, heads, queries, features = q.shape
    check_like("k", k, q)
    check_shape("k", k, batch, "Hkv", "Sk", features)
    _check_heads(q, k, v)
    keys = k.shape[2]
    for name, per_key, dtypes in (("key_mask", key_mask, MASKS), ("segment_ids", segment_ids, INDICES)):
        if per_key is not None:
            check_tensor(name, per_key, dtypes, beside=q)
            check_shape(name, per_key, batch, keys)
    if kv_lens is not None:
        check_tensor("kv_lens", kv_lens, INDICES, beside=q)
        check_shape("kv_lens", kv_lens, batch)
    return {
        **checked_scoring(q, causal, scale, window, softcap, sinks, alibi_slopes, return_lse),
        "key_mask": key_mask,
        "kv_lens": kv_lens,
        "q_offset": None if q_offset is None else checked_offset(q_offset, q),
        "segment_ids": segment_ids,
        "bias": None if bias is None else _checked_bias(bias, q, (batch, heads, queries, keys)),
    }


def checked_scoring(
    q: Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    alibi_slopes: Tensor | None,
    return_lse: bool,
) -> dict[str, Any]:
    check_flag("causal", causal)
    check_flag("return_lse", return_lse)
    if window is not None:
        check_int("window", window, 1)
    for name, per_head in (("sinks", sinks), ("alibi_slopes", alibi_slopes)):
        if per_head is not None:
            check_tensor(name, per_head, beside=q)
            check_shape(name, per_head, q.shape[1])
    return {
        "causal": causal,
        "scale": None if scale is None else checked_float("scale", scale),
        "window": None if window is None else min(window, 2 * _POSITION_LIMIT),
        "softcap": checked_softcap(softcap),
        "sinks": sinks,
        "alibi_slopes": alibi_slopes,
        "return_lse": return_lse,
    }


def checked_offset(q_offset: int | Tensor, q: Tensor) -> int | Tensor:
    batch = q.shape[0]
    if not isinstance(q_offset, Tensor):
        check_int("q_offset", q_offset, -_POSITION_LIMIT, _POSITION_LIMIT)
        # A schema has no type for "int or tensor".
        return q.new_full((batch,), q_offset, dtype=torch.int32) if is_traced() else q_offset
    check_tensor("q_offset", q_offset, INDICES, beside=q)
    if q_offset.numel() == 1:
        return q_offset.reshape(1).expand(batch)
    check_shape("q_offset", q_offset, batch)
    return q_offset


def _checked_bias(bias: Tensor, q: Tensor, scores: tuple[int, ...]) -> Tensor:
    check_tensor("bias", bias, beside=q)
    shape = (1,) * (4 - bias.ndim) + tuple(bias.shape)
    if len(shape) != 4 or any(size != 1 and size != full for size, full in zip(shape, scores, strict=True)):
        raise ValueError(
            f"bias: expected a shape that broadcasts to {format_shape(scores)}, got {format_shape(bias.shape)}"
        )
    return bias.reshape(shape)
