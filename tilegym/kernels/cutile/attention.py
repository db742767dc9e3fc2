"""FlashAttention. A block owns a tile of one head's queries and streams keys and values past it.

The heads that share a KV head are neighbours in the grid, so they find its tiles in the L2 cache. Within a KV head the
last queries go first: under a causal mask they take longest, and the short tiles then fill the gaps at the end.
A few queries on a cache would leave most multiprocessors idle, and go to `decode.py` instead.
"""

import math
from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym._layout import as_one_row, as_packed, empty_heads_like
from tilegym.backend.implementation import needs_gradient
from tilegym.configs import cutile as configs
from tilegym.configs.cutile import AttentionTile
from tilegym.kernels.cutile.decode import MAX_QUERIES, launch_decode
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.online_softmax import add_sink, attend
from tilegym.kernels.cutile.registration import UNTUNED, implements, implements_step, is_tuned_for
from tilegym.kernels.cutile.scores import Options, Rows, Scoring, encode_options, load_head, look, store_head
from tilegym.kernels.cutile.sequences import Offsets, count_slots, cut, find_query_tile
from tilegym.kernels.cutile.tile_math import Tile
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.pytorch.attention import is_plain

MAX_HEAD_DIM, MAX_TRAINED_HEAD_DIM = 512, 256


@Kernel
def attention_prefill(
    first_block: int,
    tile: ct.Constant[AttentionTile],
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    sinks: ct.Array | None,
    out: ct.Array,
    out_lse: ct.Array | None,
    out_sums: ct.Array | None,
    offsets: tuple[Any, ...] | None,
    options: tuple[Any, ...],
    scoring: ct.Constant[Scoring],
    kv_heads: ct.Constant[int],
    group: ct.Constant[int],
) -> None:
    batch, kv_head, head, index, own = find_query_tile(
        first_block + ct.bid(0), q, k, offsets, kv_heads, group, tile.rows
    )
    q, k, v = cut(q, own.queries), cut(k, own.keys), cut(v, own.keys)
    if offsets is not None:  # noqa: SIM102 (this one is decided at compile time)
        if index * tile.rows >= q.shape[2]:
            return
    rows = query_rows(q, batch, kv_head, head, index, tile)
    queries = load_head(q, (batch, head, index), (tile.rows, tile.features))
    sight = look(q, k, rows, None, None, Options(*options), scoring, tile)
    result, peak, total = attend(queries, k, v, rows, sight, Options(*options), scoring, tile)
    if sinks is not None:
        result, peak, total = add_sink(result, peak, total, ct.gather(sinks, head).astype(ct.float32))
    store_head(cut(out, own.queries), (batch, head, index), result)
    if out_lse is not None:
        ct.scatter(cut(out_lse, own.queries), (batch, head, rows.queries), peak + ct.log(total))
    if out_sums is not None:
        sums = cut(out_sums, own.queries, 3)
        ct.scatter(sums, (0, batch, head, rows.queries), peak)
        ct.scatter(sums, (1, batch, head, rows.queries), total)


def query_rows(q: ct.Array, batch: Tile, kv_head: Tile, head: Tile, index: Tile, tile: AttentionTile) -> Rows:
    first = index * tile.rows
    queries = first + ct.arange(tile.rows, dtype=ct.int32)[:, None]
    return Rows(batch, kv_head, head, queries, first, ct.minimum(first + tile.rows, ct.int32(q.shape[2])) - 1)


def _declines(q: Tensor, k: Tensor, v: Tensor, *_: Any, sinks: Tensor | None, **__: Any) -> str | None:
    if max(q.shape[-1], v.shape[-1]) > (MAX_TRAINED_HEAD_DIM if needs_gradient(q, k, v, sinks) else MAX_HEAD_DIM):
        return f"it takes head dims up to {MAX_HEAD_DIM}, and with gradients up to {MAX_TRAINED_HEAD_DIM}"
    return None


def _yields(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> str | None:
    return UNTUNED if q.is_cuda and not is_tuned_for(q) and is_plain(q, k, **options) else None


@implements("attention", declines=_declines, yields=_yields)
def attention(q: Tensor, k: Tensor, v: Tensor, *, sinks: Tensor | None, **options: Any) -> Any:
    out, lse = _attend(q, k, v, sinks, None, None, options)
    return out if lse is None else (out, lse)


@implements("attention_varlen", declines=_declines)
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
    out, lse = _attend(as_one_row(q), as_one_row(k), as_one_row(v), sinks, (cu_seqlens_q, cu_seqlens_k), None, options)
    return as_packed(out) if lse is None else (as_packed(out), lse[0])


@implements_step
def attention_forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *flat: Any) -> tuple[Any, ...]:
    sums = q.new_empty((2, *q.shape[:3]), dtype=torch.float32)
    offsets, options = named_options(*flat)
    return *_attend(q, k, v, sinks, offsets, sums, options), sums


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
    """A step's flat arguments, as the op's launcher has them."""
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


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    offsets: Offsets | None,
    sums: Tensor | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    batch, heads, queries, features = q.shape
    out = empty_heads_like(q, v.shape[3])
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32) if options["return_lse"] else None
    if q.numel() == 0:
        return out, lse
    if offsets is not None:  # for the queries of no sequence
        out.zero_()
        lse = None if lse is None else lse.fill_(-math.inf)
    k, v, options = with_a_key(k, v, options)
    encoded = encode_options(q, k.shape[2], **options)
    if queries <= MAX_QUERIES and queries < k.shape[2] and offsets is None and sums is None:
        launch_decode(q, k, v, sinks, out, lse, *encoded)
    else:
        tile = configs.attention(gpu_of(q), features, v.shape[3], q.element_size())
        blocks = batch * heads * count_slots(queries, offsets, tile.rows)
        arrays = (q, k, v, sinks, out, lse, sums, offsets)
        attention_prefill.launch(blocks, tile, *arrays, *encoded, k.shape[1], heads // k.shape[1])
    return out, lse
