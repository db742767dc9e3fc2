"""flash-attn 2's two main functions, on our attention ops. What those cannot do is refused by name."""

import math
from typing import Any

import torch
from torch import Tensor

from tilegym import ops
from tilegym._context_parallel import refuse_within_context_parallel
from tilegym._sdpa import sdpa
from tilegym.ops._checks import INDICES, check_int, check_shape, check_tensor, checked_float


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn.flash_attn_func`, on `ops.attention`. Query i stands at position `p = i + Sk - Sq` among the keys.

    Args:
        q: `[B,Sq,Hq,D]`. k and v are `[B,Sk,Hkv,D]`, where Hkv divides Hq.
        dropout_p: the share of the weights to drop, also in evaluation. Above 0, torch's fused attention serves.
        softmax_scale: multiplies `q . k`; by default `D ** -0.5`.
        causal: a query sees no key after p.
        window_size: `(left, right)`: it sees the keys from `p - left` to `p + right`, both included. -1 is no limit.
        softcap: if positive, a scaled score s becomes `softcap * tanh(s / softcap)`.
        alibi_slopes: `[Hq]` or `[B,Hq]`; the score of key j loses the slope times `abs(p - j)`.
        deterministic: the gradients repeat bit for bit, as our kernels' always do.
        return_attn_probs: the result is `(out, lse, probs)`. As in flash-attn without dropout, `probs` is empty.

    Returns:
        `[B,Sq,Hq,D]` in q's dtype. The LSE is fp32 `[B,Hq,Sq]`. A query that sees no key gets zeros, and an LSE of
        +inf.

    Raises:
        NotImplementedError: `dropout_p` comes with `softcap`, `deterministic` or `return_attn_probs`.
        ValueError: a shape or a number is wrong. A wrong type or dtype is a `TypeError`.

    Example:
        >>> q, k, v = torch.randn(3, 2, 128, 8, 64, dtype=torch.bfloat16)
        >>> out = tilegym.nn.functional.flash_attn_func(q, k, v, causal=True, window_size=(63, 0))
    """
    _check_operands(q, k, v, ("B", "Sq", "Hq", "D"), ("B", "Sk", "Hkv", "D"))
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    check_shape("k", k, batch, "Sk", "Hkv", "D")
    _check_slopes(alibi_slopes, q, batch, heads)
    left, right = _checked_window(window_size, causal)
    options = _checked_options(softmax_scale, softcap, deterministic, return_attn_probs)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if _checked_dropout(dropout_p):
        if options["softcap"] or options["return_lse"]:
            raise NotImplementedError("dropout_p: expected 0 with softcap, deterministic or return_attn_probs")
        out = _with_dropout(q, k, v, dropout_p, options["scale"], left, right, alibi_slopes)
        return out.transpose(1, 2).contiguous()

    if (reach := _reach(left, right)) is not None:
        options |= reach
    elif alibi_slopes is None:  # the same keys as a causal query sees from `right` positions later
        right = queries if right is None else min(right, queries)
        window = None if left is None else left + right + 1
        options |= {"causal": True, "window": window, "q_offset": keys - queries + right}
    else:
        options["bias"] = _bias(q, k, left, right, None)
    has_rows = alibi_slopes is not None and alibi_slopes.ndim == 2
    if alibi_slopes is not None and has_rows:  # the op has a slope for each head, so the rows become more heads
        q, k, v, alibi_slopes = (
            q.flatten(0, 1)[None],
            k.flatten(0, 1)[None],
            v.flatten(0, 1)[None],
            alibi_slopes.flatten(),
        )
    result = ops.attention(q, k, v, alibi_slopes=alibi_slopes, **options)
    out, lse = result if options["return_lse"] else (result, None)
    if has_rows:
        out, lse = out[0].unflatten(0, (batch, heads)), None if lse is None else lse[0].unflatten(0, (batch, heads))
    return _results(out.transpose(1, 2), lse, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn.flash_attn_varlen_func`: `flash_attn_func`, with its options, within each of N packed sequences.

    Args:
        q: `[Tq,Hq,D]`. k and v are `[Tk,Hkv,D]`, or with a `block_table` `[pages,page,Hkv,D]`.
        cu_seqlens_q: `[N+1]`; sequence n has the queries from entry n up to entry n + 1. Likewise `cu_seqlens_k`.
        max_seqlen_q: at least the most queries of any sequence. Likewise `max_seqlen_k`.
        dropout_p: as in `flash_attn_func`, and so are `softmax_scale`, `causal`, `window_size`, `softcap`,
            `alibi_slopes`, `deterministic` and `return_attn_probs`.
        block_table: `[N,M]`; key t of sequence n lies at `t % page` in the page `block_table[n, t // page]`.

    Returns:
        `[Tq,Hq,D]` in q's dtype. The LSE is fp32 `[Hq,Tq]`.

    Raises:
        NotImplementedError: `dropout_p` is not 0, `alibi_slopes` is `[N,Hq]`, or the window reaches to the right,
            but not as far as to the left.
        ValueError: a shape or a number is wrong. A wrong type or dtype is a `TypeError`.

    Example:
        >>> q, k, v = torch.randn(3, 100, 8, 64, dtype=torch.bfloat16)
        >>> offsets = torch.tensor([0, 30, 100], dtype=torch.int32)
        >>> out = tilegym.nn.functional.flash_attn_varlen_func(q, k, v, offsets, offsets, 70, 70, causal=True)
    """
    tokens = ("Tk",) if block_table is None else ("pages", "page")
    _check_operands(q, k, v, ("Tq", "Hq", "D"), (*tokens, "Hkv", "D"))
    _check_slopes(alibi_slopes, q, "N", q.shape[1])
    max_seqlen_q, max_seqlen_k = (int(x) if isinstance(x, Tensor) else x for x in (max_seqlen_q, max_seqlen_k))
    reach = _reach(*_checked_window(window_size, causal))
    if reach is None:
        raise NotImplementedError(
            f"window_size: expected a right side of 0 or equal to the left for packed sequences, got {window_size}"
        )
    if _checked_dropout(dropout_p):
        raise NotImplementedError(f"dropout_p: expected 0 for packed sequences, got {dropout_p}")
    if alibi_slopes is not None and alibi_slopes.ndim == 2:
        raise NotImplementedError("alibi_slopes: expected [Hq] for packed sequences, got slopes for each sequence")
    options = _checked_options(softmax_scale, softcap, deterministic, return_attn_probs)
    options |= {**reach, "alibi_slopes": alibi_slopes}
    if block_table is not None:
        out, lse = _on_pages(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, block_table, options)
    else:
        result = ops.attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options)
        out, lse = result if options["return_lse"] else (result, None)
    return _results(out, lse, return_attn_probs)


def _on_pages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    key_starts: Tensor,
    most: int,
    table: Tensor,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """The paged op takes rows of one length. Each is padded on the left, so that its last query meets its last key."""
    check_tensor("block_table", table, INDICES, beside=q)
    check_shape("block_table", table, "N", "M")
    for name, offsets in (("cu_seqlens_q", starts), ("cu_seqlens_k", key_starts)):
        check_tensor(name, offsets, INDICES, beside=q)
        check_shape(name, offsets, table.shape[0] + 1)
    check_int("max_seqlen_q", most, min(1, q.shape[0]))
    ends, tokens = starts[1:].long(), torch.arange(q.shape[0], device=q.device)
    most = min(most, q.shape[0])
    padded = q[(ends[:, None] - most + tokens[:most]).clamp(min=0)]
    result = ops.paged_attention(padded.transpose(1, 2), k, v, table, key_starts.diff(), **options)
    out, lse = result if options["return_lse"] else (result, None)
    rows = torch.bucketize(tokens, ends[:-1], right=True)
    places = (tokens - ends[rows] + most).clamp(max=most - 1)  # tokens may follow the last sequence
    places = places.where(places >= 0, most)  # `max_seqlen_q` is too low: an error, and not another query's result
    return out[rows, :, places], None if lse is None else lse[rows, :, places].T.contiguous()


def _with_dropout(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    scale: float | None,
    left: int | None,
    right: int | None,
    slopes: Tensor | None,
) -> Tensor:
    refuse_within_context_parallel("dropout on flash-attn's terms")
    options: dict[str, Any] = {"dropout_p": dropout_p, "scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
    if left is None and slopes is None and (right is None or (right == 0 and q.shape[2] == k.shape[2])):
        return sdpa(q, k, v, is_causal=right == 0, **options)
    bias = _bias(q, k, left, right, slopes)
    is_blind = (bias == -math.inf).all(-1, keepdim=True)  # some of torch's kernels give NaN there
    return sdpa(q, k, v, attn_mask=bias.masked_fill(is_blind, 0).to(q.dtype), **options).masked_fill(is_blind, 0)


def _bias(q: Tensor, k: Tensor, left: int | None, right: int | None, slopes: Tensor | None) -> Tensor:
    """The window and ALiBi as numbers to add to the scores of q `[B,Hq,Sq,D]`."""
    queries, keys = q.shape[2], k.shape[2]
    behind = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
    bias = q.new_zeros(behind.shape) if slopes is None else -slopes[..., None, None] * behind.abs()
    if left is not None:
        bias = bias.masked_fill(behind > left, -math.inf)
    return bias if right is None else bias.masked_fill(-behind > right, -math.inf)


def _reach(left: int | None, right: int | None) -> dict[str, Any] | None:
    """The window in the ops' terms, which can say it if it is causal or even."""
    return {"causal": right == 0, "window": None if left is None else left + 1} if right in (0, left) else None


def _results(out: Tensor, lse: Any, return_attn_probs: bool) -> Any:
    out = out.contiguous()  # callers view the heads as one dim
    return (out, lse.masked_fill(lse == -math.inf, math.inf), out.new_empty(0)) if return_attn_probs else out


def _check_operands(q: Tensor, k: Tensor, v: Tensor, q_shape: tuple[str, ...], k_shape: tuple[str, ...]) -> None:
    """Here, and not by the op, so that an error has the shapes in the caller's order."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, beside=q)
    check_shape("q", q, *q_shape)
    check_shape("k", k, *k_shape[:-1], q.shape[-1])
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"k: expected a number of heads that divides q's {q.shape[-2]}, got {k.shape[-2]}")
    check_shape("v", v, *k.shape[:-1], "Dv")


def _check_slopes(slopes: Tensor | None, q: Tensor, rows: int | str, heads: int) -> None:
    if slopes is not None:
        check_tensor("alibi_slopes", slopes, beside=q)
        check_shape("alibi_slopes", slopes, *((rows, heads) if slopes.ndim == 2 else (heads,)))


def _checked_window(window_size: tuple[int, int], causal: bool) -> tuple[int | None, int | None]:
    """How far a query sees to its left and to its right. None is no limit."""
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size: expected (left, right), got {window_size!r}")
    for side in window_size:
        check_int("window_size", side, -1)
    left, right = (None if side < 0 else side for side in window_size)
    return left, 0 if causal else right


def _checked_dropout(dropout_p: float) -> float:
    if checked_float("dropout_p", dropout_p, 0.0) >= 1:
        raise ValueError(f"dropout_p: expected a float below 1, got {dropout_p}")
    return dropout_p


def _checked_options(scale: float | None, softcap: float, deterministic: bool, wants_lse: bool) -> dict[str, Any]:
    return {
        "scale": None if scale is None else checked_float("softmax_scale", scale),
        "softcap": softcap if checked_float("softcap", softcap) > 0 else None,
        # For an LSE the reference takes plain products, whose gradients repeat where those of torch's kernels do not.
        "return_lse": bool(wants_lse or deterministic),
    }
