import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym._context_parallel import is_context_parallel, refuse_within_context_parallel
from tilegym._layout import aligned, as_one_row, as_packed
from tilegym._sdpa import sdpa
from tilegym.kernels.pytorch.common import (
    can_check_values,
    check_offsets,
    reference,
    widened,
    without_autocast,
)

# Queries are taken in runs with at most this many scores, so memory grows linearly with length.
_SCORES_PER_RUN = 2**28


def is_plain(q: Tensor, k: Tensor, *, causal: bool, scale: float | None, return_lse: bool, **masks: Any) -> bool:
    """Whether PyTorch's fused attention can take the call as it is, with no mask built."""
    # Its causal mask starts top-left, and ours ends bottom-right.
    corners_agree = not causal or q.shape[2] in (1, k.shape[2])
    ordinary = not return_lse and (scale is None or scale > 0) and q.numel() > 0 and k.numel() > 0
    return corners_agree and ordinary and q.dtype != torch.float64 and all(option is None for option in masks.values())


@reference
def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor | tuple[Tensor, Tensor]:
    if q.element_size() == 1:  # PyTorch has no arithmetic in float8, and fp16 holds all of its numbers
        with without_autocast(q):
            wide = attention(q.half(), k.half(), v.half(), **options)
        return wide.to(q.dtype) if isinstance(wide, Tensor) else (wide[0].to(q.dtype), wide[1])
    batch, heads, queries, _ = q.shape
    keys, kv_lens, offset = k.shape[2], options["kv_lens"], options["q_offset"]
    q, k, v, plain = aligned(q), aligned(k), aligned(v), is_plain(q, k, **options)
    # Only the flash kernel takes grouped heads as they are; without it PyTorch would store every score.
    has_flash = q.shape[3] == v.shape[3] and (not q.is_cuda or (q.element_size() == 2 and q.shape[3] <= 256))
    if not (plain and has_flash):
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    if plain:
        is_causal = options["causal"] and (queries > 1 or is_context_parallel())
        # Under torch.compile, `bool` leaves a comparison of sizes symbolic, and only a branch decides it.
        causal, has_flash = (True if x else False for x in (is_causal, has_flash))  # noqa: SIM210
        return sdpa(q, k, v, is_causal=causal, scale=options["scale"], enable_gqa=has_flash)
    refuse_within_context_parallel("masks, softcaps, sinks or an LSE")

    key_positions = torch.arange(keys, device=q.device)
    lengths = torch.full((batch,), keys, device=q.device) if kv_lens is None else kv_lens.clamp(0, keys)
    kept = key_positions < lengths[:, None]
    if kv_lens is not None:  # a weight of zero does not silence NaN
        k, v = (torch.where(kept[:, None, :, None], x, 0) for x in (k, v))
    if options["key_mask"] is not None:
        kept = kept & (options["key_mask"] != 0)
    first = lengths - queries if offset is None else torch.zeros_like(lengths) + offset
    positions = first[:, None] + torch.arange(queries, device=q.device)

    def attend(rows: slice) -> tuple[Tensor, Tensor | None]:
        bias = options["bias"]
        if bias is not None and bias.shape[2] != 1:
            bias = bias[:, :, rows]
        distance = positions[:, None, rows, None] - key_positions
        visible = _visible(kept, positions[:, rows], distance, **options)
        return _attend(q[:, :, rows], k, v, visible, distance, **{**options, "bias": bias})

    return _in_runs(attend, q, keys, options["return_lse"])


@reference
def attention_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, *_: int, **options: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """Where the offsets can be read for free, a sequence at a time, which spares the squares between sequences."""
    check_offsets("cu_seqlens_q", cu_seqlens_q, q.shape[0])
    check_offsets("cu_seqlens_k", cu_seqlens_k, k.shape[0])
    if not can_check_values(q) or len(cu_seqlens_q) == 1:
        return _in_one_row(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    starts, key_starts = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
    options |= dict.fromkeys(("kv_lens", "q_offset", "key_mask", "segment_ids", "bias"))
    results: list[Any] = []
    for (start, stop), (first, last) in zip(itertools.pairwise(starts), itertools.pairwise(key_starts), strict=True):
        with without_autocast(q):
            results.append(attention(*map(as_one_row, (q[start:stop], k[first:last], v[first:last])), **options))
    strays = (starts[0], len(q) - starts[-1])
    outs, lses = zip(*results, strict=True) if options["return_lse"] else (results, ())
    before, after = (q.new_zeros((count, q.shape[1], v.shape[2])) for count in strays)
    out = torch.cat((before, *map(as_packed, outs), after))
    return (out, F.pad(torch.cat(lses, 2)[0], strays, value=-math.inf)) if lses else out


def _in_one_row(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, **options: Any) -> Any:
    """A token is placed by its distance from the end of its sequence."""
    query_ids, query_places = _sequences_of(cu_seqlens_q, q.shape[0])
    key_ids, key_places = _sequences_of(cu_seqlens_k, k.shape[0])
    kept = ((key_ids > 0) & (key_ids < cu_seqlens_k.shape[0]))[None]
    k, v = (torch.where(kept.T[:, :, None], x, 0).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    q, k, v = (aligned(as_one_row(x)) for x in (q, k, v))

    def attend(rows: slice) -> tuple[Tensor, Tensor | None]:
        distance = (query_places[rows, None] - key_places)[None, None]
        visible = _visible(kept, query_places[None, rows], distance, segment_ids=None, **options)
        return _attend(
            q[:, :, rows], k, v, visible & (query_ids[rows, None] == key_ids), distance, bias=None, **options
        )

    result = _in_runs(attend, q, k.shape[2], options["return_lse"])
    if not options["return_lse"]:
        return as_packed(result)
    is_stray = (query_ids == 0) | (query_ids == cu_seqlens_q.shape[0])
    return as_packed(result[0]), result[1].squeeze(0).masked_fill(is_stray, -math.inf)


def _sequences_of(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """For each token, how many offsets it has reached, and its place counted from the next one."""
    offsets, places = offsets.clamp(0, tokens).contiguous(), torch.arange(tokens, device=offsets.device)
    ids = torch.bucketize(places, offsets, right=True)
    return ids, places - offsets[ids.clamp(max=offsets.shape[0] - 1)]


def _in_runs(attend: Callable[[slice], tuple[Tensor, Tensor | None]], q: Tensor, keys: int, return_lse: bool) -> Any:
    batch, heads, queries, _ = q.shape
    if torch.compiler.is_compiling():  # a loop would fix the length into the graph
        runs = [slice(None)]
    else:
        run = max(1, _SCORES_PER_RUN // max(1, batch * heads * keys))
        runs = [slice(start, start + run) for start in range(0, max(queries, 1), run)]
    with without_autocast(q):
        outs, lses = zip(*[attend(rows) for rows in runs], strict=True)
    return (torch.cat(outs, 2), torch.cat(lses, 2)) if return_lse else torch.cat(outs, 2)


def _visible(
    kept: Tensor,
    positions: Tensor,
    distance: Tensor,
    *,
    causal: bool,
    window: int | None,
    segment_ids: Tensor | None,
    **_: Any,
) -> Tensor:
    visible = kept[:, None, None, :].expand(distance.shape)
    if causal:
        visible = visible & (distance >= 0)
    if window is not None:
        visible = visible & (distance.abs() < window)
    if segment_ids is not None and kept.shape[1] > 0:
        inside = positions.clamp(0, kept.shape[1] - 1)
        same = segment_ids.gather(1, inside)[:, :, None] == segment_ids[:, None, :]
        visible = visible & (same & (inside == positions)[:, :, None])[:, None]
    return visible


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    distance: Tensor,
    *,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    return_lse: bool,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    masks_alone = not return_lse and all(option is None for option in (softcap, sinks, alibi_slopes))
    if masks_alone and (bias is None or bias.dtype == q.dtype) and (scale is None or scale > 0) and visible.numel() > 0:
        visible = visible if bias is None else visible & (bias != -math.inf)
        sees_any = visible.any(-1, keepdim=True)
        mask = visible | ~sees_any  # a row with no key would give NaN
        if bias is not None:
            mask = torch.where(visible, bias, 0).masked_fill(~mask, -math.inf)
        return torch.where(sees_any, sdpa(q, k, v, attn_mask=mask.contiguous(), scale=scale), 0), None

    scores = widened(q) @ widened(k).mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias.to(scores.dtype)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(scores.dtype)[:, None, None] * distance.abs()
    # The sink is one more key, with no value; without a sink that key is hidden.
    sink = scores.new_full((1,), -math.inf) if sinks is None else sinks.to(scores.dtype)
    logits = torch.cat((scores.masked_fill(~visible, -math.inf), sink[:, None, None].expand(*q.shape[:3], 1)), -1)
    blind = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(blind, 0)  # keeps NaN out of the softmax and its gradient
    out = logits.softmax(-1).masked_fill(blind, 0)[..., :-1] @ widened(v)
    return out.to(q.dtype), logits.logsumexp(-1).masked_fill(blind[..., 0], -math.inf) if return_lse else None
