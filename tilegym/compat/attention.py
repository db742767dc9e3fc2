"""NVIDIA's attention ops. They differ from `ops.attention` in layout, in where queries sit, and in window lengths."""

import math
from typing import Any

import torch
from torch import Tensor

from tilegym import ops
from tilegym.compat._spelling import spelling_of
from tilegym.ops._attention import checked_offset
from tilegym.ops._checks import FLOAT8S, FLOATS, INDICES, MASKS, check_int, check_shape, check_tensor, check_variants


@spelling_of("attention")
def fmha(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scaling: float | None = None,
    is_causal: bool = True,
    *,
    backend: str | None = None,
    **variant: Any,
) -> Tensor:
    """`attention`, causal by default. The last query lines up with the last key."""
    check_variants("fmha", variant)
    return ops.attention(q, k, v, causal=is_causal, scale=scaling, backend=backend)


@spelling_of("attention")
def fmha_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sm_scale: float | None,
    kv_len_per_split: int | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """One query per head, `[B,H,1,D]`, which sees every key."""
    check_operand("q", q, "B", "H", 1, "D")
    return ops.attention(q, k, v, scale=sm_scale, backend=backend)


@spelling_of("attention")
def fmha_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scaling: float | None = None,
    is_causal: bool = True,
    q_lens: Tensor | None = None,
    kv_lens: Tensor | None = None,
    *,
    backend: str | None = None,
    **variant: Any,
) -> Tensor:
    """`fmha` on rows that are padded on the right; the lengths are `[B]`. Results past `q_lens` mean nothing."""
    check_variants("fmha_varlen", variant)
    return ops.attention(q, k, v, causal=is_causal, scale=scaling, backend=backend, **_lengths(q, k, q_lens, kv_lens))


@spelling_of("attention")
def fmha_variant(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scaling: float | None = None,
    is_causal: bool = True,
    q_lens: Tensor | None = None,
    kv_lens: Tensor | None = None,
    bias_type: str | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    window_size: int = 0,
    random_mask: Tensor | None = None,
    layout: str = "bnsd",
    *,
    soft_cap: float | None = None,
    backend: str | None = None,
    **variant: Any,
) -> Tensor:
    """`fmha_varlen` with more options.

    Args:
        bias_type: "vector" for a `bias` of `[B,H,1,Sk]`, "matrix" for `[B,H,Sq,Sk]`, or "alibi" for slopes `[H]`.
        dropout: has to be 0, and so `seed` has no effect.
        window_size: if positive, a query sees only keys at most this many positions away.
        random_mask: `[B,H,Sq,Sk]`, non-zero for the keys to hide.
        layout: of q, k, v and the result: "bnsd" is `[B,H,S,D]`, and "nsbd" is `[H,S,B,D]`.
    """
    check_variants("fmha_variant", variant)
    refuse_dropout(dropout)
    if layout not in ("bnsd", "nsbd"):
        raise ValueError(f"layout: expected 'bnsd' or 'nsbd', got {layout!r}")
    for name, operand in (("q", q), ("k", k), ("v", v)):
        check_operand(name, operand, *("HSBD" if layout == "nsbd" else "BHSD"))
    if layout == "nsbd":
        q, k, v = (x.permute(2, 0, 1, 3) for x in (q, k, v))
    options = {**_lengths(q, k, q_lens, kv_lens), **_bias_options(bias_type, bias, q, k.shape[2])}
    if random_mask is not None:
        check_tensor("random_mask", random_mask, MASKS | FLOATS | {torch.int8, torch.int16}, beside=q)
        check_shape("random_mask", random_mask, "B", "H", q.shape[2], k.shape[2])
        options["bias"] = hiding(random_mask.bool(), options.get("bias"))
    options |= {"causal": is_causal, "scale": scaling, "window": _inclusive(window_size), "softcap": soft_cap}
    out = ops.attention(q, k, v, backend=backend, **options)
    return out.permute(1, 2, 0, 3).contiguous() if layout == "nsbd" else out


@spelling_of("attention")
def swa_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window_size: int,
    scaling: float | None = None,
    is_causal: bool = True,
    *,
    backend: str | None = None,
) -> Tensor:
    """Query i sees the keys after `i - window_size`: up to i if causal, else all. With no positive size it is Sk."""
    check_operand("k", k, "B", "Hkv", "Sk", "D")
    keys = k.shape[2]
    window = _positive("window_size", window_size) or max(keys, 1)
    # Our window has two sides. Moving the queries past the last key, and widening it by as much, leaves only the left.
    shift = 0 if is_causal else keys
    return ops.attention(
        q, k, v, causal=is_causal, scale=scaling, window=window + shift, q_offset=shift, backend=backend
    )


@spelling_of("attention")
def gemma_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scaling: float | None = None,
    window_size: int = 0,
    soft_cap: float | None = None,
    is_causal: bool = True,
    *,
    backend: str | None = None,
    **variant: Any,
) -> Tensor:
    """Query i lines up with key i, and sees keys at most `window_size` away (0: all). A lone query is never causal."""
    check_variants("gemma_attention", variant)
    check_operand("q", q, "B", "H", "Sq", "D")
    causal, window = False if q.shape[2] == 1 else is_causal, _inclusive(window_size)
    return ops.attention(
        q, k, v, causal=causal, scale=scaling, window=window, softcap=soft_cap, q_offset=0, backend=backend
    )


@spelling_of("attention")
def gemma_attention_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scaling: float | None = None,
    window_size: int = 0,
    soft_cap: float | None = None,
    kv_len_per_split: int | None = None,
    *,
    sm_scale: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """One query, at the last key, which sees the last `window_size + 1` keys (0: all). `sm_scale` is `scaling`."""
    check_operand("q", q, "B", "H", 1, "D")
    if scaling is not None and sm_scale is not None and scaling != sm_scale:
        raise TypeError(f"sm_scale: it is another name for scaling, which is already {scaling}")
    scale = sm_scale if scaling is None else scaling
    return ops.attention(q, k, v, scale=scale, window=_inclusive(window_size), softcap=soft_cap, backend=backend)


@spelling_of("attention")
def attention_sink(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    sm_scale: float | None = 0.125,
    sliding_window: int | None = None,
    start_q: int | Tensor = 0,
    *,
    backend: str | None = None,
) -> Tensor:
    """Causal attention with sinks, of query `[B,Sq,Hkv,G,D]` over key and value `[B,Sk,Hkv,D]`, as `[B,Sq,Hkv*G*D]`.

    Query 0 lines up with key `start_q`. A query sees `sliding_window` keys, its own included (None or 0: all).
    """
    check_operand("key", key, "B", "Sk", "Hkv", "D")
    check_operand("value", value, *key.shape[:3], "Dv")
    check_operand("query", query, key.shape[0], "Sq", key.shape[2], "G", key.shape[3])
    q, k, v = (x.transpose(1, 2) for x in (query.flatten(2, 3), key, value))
    window = _positive("sliding_window", sliding_window)
    # What follows the last query is the unwritten part of a cache, and may be NaN.
    options: dict[str, Any] = {"scale": sm_scale, "window": window, "sinks": sinks}
    start = checked_offset(start_q, q)
    if isinstance(start, Tensor):
        options["kv_lens"] = (start + q.shape[2]).clamp(0, k.shape[2])
    else:
        k, v = (x[:, :, : max(start + q.shape[2], 0)] for x in (k, v))
    out = ops.attention(q, k, v, causal=True, q_offset=start, backend=backend, **options)
    return out.transpose(1, 2).flatten(2)


@spelling_of("attention")
def attention_sink_decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    sm_scale: float | None = 0.125,
    sliding_window: int | None = None,
    start_q: int | Tensor = 0,
    kv_len_per_split: int | None = None,
    *,
    backend: str | None = None,
) -> Tensor:
    """`attention_sink` for one query, whose position is `start_q`."""
    check_operand("query", query, "B", 1, "Hkv", "G", "D")
    return attention_sink(query, key, value, sinks, sm_scale, sliding_window, start_q, backend=backend)


def check_operand(name: str, value: Tensor, *shape: int | str) -> None:
    """Only what a spelling needs to rearrange it; `ops.attention` checks the rest."""
    check_tensor(name, value, FLOATS | FLOAT8S)
    check_shape(name, value, *shape)


def refuse_dropout(dropout: float) -> None:
    if dropout != 0:
        raise NotImplementedError(f"dropout: tilegym's attention has none, so expected 0, got {dropout}")


def hiding(hidden: Tensor, bias: Tensor | None) -> Tensor:
    """`bias`, or zeros, with -inf wherever `hidden` is true."""
    return torch.where(hidden, -math.inf, hidden.new_zeros((), dtype=torch.bfloat16) if bias is None else bias)


def _positive(name: str, window: int | None) -> int | None:
    if window is None:
        return None
    check_int(name, window, -(2**63))
    return window if window > 0 else None


def _inclusive(window_size: int | None) -> int | None:
    """Our `window` for one that also holds the keys exactly `window_size` away."""
    window = _positive("window_size", window_size)
    return None if window is None else window + 1


def _lengths(q: Tensor, k: Tensor, q_lens: Tensor | None, kv_lens: Tensor | None) -> dict[str, Any]:
    """The options that line a row's last real query up with its last real key."""
    if q_lens is None:
        return {"kv_lens": kv_lens}
    check_operand("q", q, "B", "H", "Sq", "D")
    check_operand("k", k, "B", "Hkv", "Sk", "D")
    for name, lengths in (("q_lens", q_lens), ("kv_lens", kv_lens)):
        if lengths is not None:
            check_tensor(name, lengths, INDICES, beside=q)
            check_shape(name, lengths, q.shape[0])
    return {"kv_lens": kv_lens, "q_offset": (k.shape[2] if kv_lens is None else kv_lens) - q_lens}


def _bias_options(bias_type: str | None, bias: Tensor | None, q: Tensor, keys: int) -> dict[str, Any]:
    shapes: dict[str, tuple[int | str, ...]] = {
        "vector": ("B", "H", 1, keys),
        "matrix": ("B", "H", q.shape[2], keys),
        "alibi": (q.shape[1],),
    }
    if bias_type in (None, "none") and bias is None:
        return {}
    if bias_type not in shapes or bias is None:
        raise ValueError(f"bias_type: expected one of {list(shapes)} with a bias, or None without, got {bias_type!r}")
    check_tensor("bias", bias, beside=q)
    check_shape("bias", bias, *shapes[bias_type])
    return {"alibi_slopes" if bias_type == "alibi" else "bias": bias}
