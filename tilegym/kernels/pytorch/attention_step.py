import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym.kernels.pytorch.common import can_check_values, reference, widened, without_autocast
from tilegym.kernels.pytorch.rms_norm import rms_norm


@reference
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
    starts: Tensor | None,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    eps: float,
    offset: float,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    block_table: Tensor | None,
    interleaved: bool,
    gate: Tensor | None,
    query_length: int,
) -> Tensor:
    """All rows write before any reads, so the `query_length` asks nothing more of it."""
    (batch, kv_heads, width), page, half = k.shape, k_cache.shape[2], cos.shape[1] // 2
    slots = page * (1 if block_table is None else block_table.shape[1])

    def normed(x: Tensor, gains: Tensor | None) -> Tensor:
        return x if gains is None else rms_norm(widened(x), (width,), gains, eps, None, offset=offset)

    def gated(out: Tensor) -> Tensor:
        return out if gate is None else out * gate.sigmoid()

    heads = widened(torch.cat((normed(q, q_norm_weight), normed(k, k_norm_weight)), 1))
    turning, rest = heads.split_with_sizes((2 * half, width - 2 * half), -1)
    if interleaved:
        cos, sin = (table[:, :half].repeat_interleave(2, 1) for table in (cos, sin))
        partners = torch.stack((-turning[..., 1::2], turning[..., ::2]), -1).flatten(-2)
    else:
        partners = torch.cat((-turning[..., half:], turning[..., :half]), -1)
    rotated = torch.addcmul(turning * cos[:, None], partners, sin[:, None])
    heads = (torch.cat((rotated, rest), -1) if rest.numel() else rotated).to(q.dtype)
    queries, new_keys = heads.split_with_sizes((q.shape[1], kv_heads), 1)

    is_plain = starts is None and softcap is None and sinks is None and block_table is not None
    if is_plain and (lengths := _lengths(positions, min(window or slots, slots))):
        assert block_table is not None
        longest, (entries, places, beyond, mask) = max(lengths), _ends_of(lengths, page)
        table = block_table[:, : -(-longest // page)].clamp(0, k_cache.shape[0] - 1)
        at = (table[entries], slice(None), places)
        k_cache[at], v_cache[at] = new_keys, v
        keys, values = _gathered(k_cache, table, longest), _gathered(v_cache, table, longest)
        if mask is not None:  # a weight of zero does not silence NaN
            keys[beyond] = values[beyond] = 0
        with without_autocast(q):  # a group's heads are the queries of its KV head
            grouped = queries.view(batch, kv_heads, -1, width)
            return gated(F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(1, 2))

    slot = positions % slots
    if block_table is None:
        rows, keys, values = torch.arange(batch, device=q.device), k_cache, v_cache
        keys[rows, :, slot], values[rows, :, slot] = new_keys, v
    else:
        table = block_table.clamp(0, k_cache.shape[0] - 1)
        at = (table.gather(1, slot.long()[:, None] // page)[:, 0], slice(None), slot % page)
        k_cache[at], v_cache[at] = new_keys, v
        keys, values = _gathered(k_cache, table, slots), _gathered(v_cache, table, slots)
    past = (positions if starts is None else positions - starts.clamp(min=0)).clamp(0, min(window or slots, slots) - 1)
    is_hidden = ((slot[:, None] - torch.arange(slots, device=q.device)) % slots > past[:, None])[:, None]

    with without_autocast(q):
        scores = widened(queries.unflatten(1, (kv_heads, q.shape[1] // kv_heads))) @ widened(keys).mT
        scores = scores * (width**-0.5 if scale is None else scale)
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        scores = scores.masked_fill(is_hidden[:, :, None], -torch.inf)
        if sinks is not None:  # one more key, with no value
            scores = torch.cat((scores, sinks.reshape(kv_heads, -1, 1).expand(batch, -1, -1, -1).to(scores.dtype)), -1)
        weights = scores.softmax(-1)[..., :slots].to(v.dtype)
        return gated((weights @ values.masked_fill(is_hidden[..., None], 0)).flatten(1, 2))


def _lengths(positions: Tensor, most: int) -> tuple[int, ...]:
    """Each row's count of keys, if it sees them all. Only on the CPU does it cost nothing to find that out."""
    lengths = tuple(position + 1 for position in positions.tolist()) if can_check_values(positions) else ()
    return lengths if all(0 < length <= most for length in lengths) else ()


class _Ends(NamedTuple):
    entries: tuple[Tensor | slice, Tensor | int]  # of the block table, that name the new tokens' pages
    places: Tensor | int  # of the new tokens, in those pages
    beyond: tuple[Tensor | slice, ...] = ()  # the keys past a shorter row's end
    mask: Tensor | None = None  # of the other keys


@functools.lru_cache(1)  # every layer of a step asks the same
def _ends_of(lengths: tuple[int, ...], page: int) -> _Ends:
    if len(set(lengths)) == 1:
        return _Ends((slice(None), -1), (lengths[0] - 1) % page)
    with torch.inference_mode(False), torch.device("cpu"):  # a later call may be in another mode
        last = torch.tensor(lengths) - 1
        is_seen = torch.arange(max(lengths)) <= last[:, None]
        rows, keys = (~is_seen).nonzero(as_tuple=True)
        entries = (torch.arange(len(lengths)), last // page)
        return _Ends(entries, last % page, (rows, slice(None), keys), is_seen[:, None, None])


def _gathered(pages: Tensor, table: Tensor, tokens: int) -> Tensor:
    """`[B,Hkv,tokens,D]`."""
    (batch, count), (_, heads, page, width) = table.shape, pages.shape
    rows = pages.transpose(1, 2).index_select(0, table.flatten())
    return rows.reshape(batch, count * page, heads, width).narrow(1, 0, tokens).transpose(1, 2)
