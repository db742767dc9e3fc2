"""Latent attention where a block owns the heads of one query: decoding, and queries that each list their own keys.

The heads share their keys, so those are read once, and the time is that of reading them. 16 heads would fill a quarter
of the tensor cores' long side, so the keys take it: scores are `[keys, heads]`, and the result `[features, heads]`.
A result of 512 features then takes 64 registers per thread, and not 256. A latent that is both key and value is loaded
once, for both products.

If decoding leaves too few blocks, each takes only a run of the keys, and `splitk_reduce.py` merges their results.
"""

import math
from collections.abc import Callable
from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym._layout import empty_heads_like
from tilegym.configs.cutile import mla as configs
from tilegym.configs.cutile.mla import LatentTile
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.mla import too_wide
from tilegym.kernels.cutile.online_softmax import weigh
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.scores import NEG_INF
from tilegym.kernels.cutile.splitk_reduce import launch_merge
from tilegym.kernels.cutile.tile_math import ZERO, Tile, across, dot
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.constants import LOG2_E
from tilegym.kernels.shared.decoding import MAX_SPLITS
from tilegym.kernels.shared.operands import cdiv, uses_tf32


@Kernel
def mla_decode(
    first_block: int,
    tile: ct.Constant[LatentTile],
    q: ct.Array,
    qpe: ct.Array,
    kv: ct.Array,
    kpe: ct.Array,
    out: ct.Array,
    out_lse: ct.Array,
    unit2: float,
    splits: int,
    tf32: ct.Constant[bool],
) -> None:
    """`out` is `[B,H,n,D]` and `out_lse` `[B,H,n]`, with room for each of the `splits` runs."""
    rest, own = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(q.shape[1]), tile.rows))
    batch, split = divmod(rest, splits)
    length = ct.int32(kv.shape[1])

    def load(x: ct.Array, index: Tile, shape: tuple[int, int], latency: int | None = None) -> Tile:
        return ct.load(x, (batch, index, 0), (1, *shape), padding_mode=ZERO, latency=latency).reshape(shape)

    def fetch(index: Tile) -> tuple[Tile, ...]:
        latents = load(kv, index, (tile.keys, tile.features), tile.latency)
        is_real = index * tile.keys + ct.arange(tile.keys, dtype=ct.int32)[:, None] < length
        return latents, load(kpe, index, (tile.keys, tile.rotary_features), tile.latency), latents, is_real

    heads = load(q, own, (tile.rows, tile.features)), load(qpe, own, (tile.rows, tile.rotary_features))
    count = ct.cdiv(length, tile.keys)
    result, lse = _attend(*heads, fetch, count * split // splits, count * (split + 1) // splits, unit2, tile, tf32)
    ct.store(out, (batch, own, split, 0), result.astype(out.dtype)[None, :, None, :])
    ct.scatter(out_lse, (batch, own * tile.rows + ct.arange(tile.rows, dtype=ct.int32)[None, :], split), lse)


@Kernel
def mla_listed_keys(
    first_block: int,
    tile: ct.Constant[LatentTile],
    q: ct.Array,
    k: ct.Array,
    v: ct.Array | None,
    indices: ct.Array,
    qpe: ct.Array,
    kpe: ct.Array,
    out: ct.Array,
    out_lse: ct.Array | None,
    unit2: float,
    causal: ct.Constant[bool],
    tf32: ct.Constant[bool],
) -> None:
    """q, qpe and the results are `[B,Hkv,group,Sq,...]`. Without v, the keys are the values."""
    rest, own = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(q.shape[2]), tile.rows))
    rest, query = divmod(rest, ct.int32(q.shape[3]))
    batch, kv_head = divmod(rest, ct.int32(q.shape[1]))
    at = (batch, kv_head, own, query, 0)

    def fetch(index: Tile) -> tuple[Tile, ...]:
        return fetch_listed(k, v, indices, kpe, (batch, query, kv_head, index), causal, tile)

    heads = load_heads(q, at, tile.rows, tile.features), load_heads(qpe, at, tile.rows, tile.rotary_features)
    result, lse = _attend(*heads, fetch, 0, ct.cdiv(ct.int32(indices.shape[3]), tile.keys), unit2, tile, tf32)
    ct.store(out, at, result.astype(out.dtype)[None, None, :, None, :])
    if out_lse is not None:
        ct.scatter(out_lse, (batch, kv_head, across(own, tile.rows), query), lse)


def load_heads(x: ct.Array, at: tuple[Tile, ...], rows: int, features: int) -> Tile:
    """A tile of one query's heads, from `[B,Hkv,group,Sq,D]`."""
    return ct.load(x, at, (1, 1, rows, 1, features), padding_mode=ZERO).reshape((rows, features))


def fetch_listed(
    k: ct.Array,
    v: ct.Array | None,
    indices: ct.Array,
    kpe: ct.Array,
    at: tuple[Tile, ...],
    causal: bool,
    tile: LatentTile,
) -> tuple[Tile, ...]:
    """The keys, rotary keys and values that the tile `at` of `indices` lists, and which of them count."""
    (batch, query, kv_head, index), length = at, ct.int32(k.shape[2])
    reach = ct.minimum(query + 1, length) if causal else length
    # Were the indices gathered too, every address made from them would pass through shared memory.
    listed = ct.load(indices, at, (1, 1, 1, tile.keys), allow_tma=False)
    listed, entries = listed.reshape((tile.keys,)), index * tile.keys + ct.arange(tile.keys, dtype=ct.int32)
    is_seen = ((entries < indices.shape[3]) & (listed >= 0) & (listed < reach))[:, None]
    rows = listed.astype(ct.int32)[:, None]

    def gather(x: ct.Array, head: Tile, features: int) -> Tile:
        columns = ct.arange(features, dtype=ct.int32)[None, :]
        return ct.gather(x, (batch, head, rows, columns), mask=is_seen)  # so a hidden key may be NaN

    keys = gather(k, kv_head, tile.features)
    values = keys if v is None else gather(v, kv_head, tile.value_features)
    return keys, gather(kpe, 0, tile.rotary_features), values, is_seen


def _attend(
    q: Tile,
    qpe: Tile,
    fetch: Callable[[Tile], tuple[Tile, ...]],
    first: Tile,
    stop: Tile,
    unit2: Tile,
    tile: LatentTile,
    tf32: bool,
) -> tuple[Tile, Tile]:
    """The result and the base-2 LSE. `fetch` gives a tile's keys, rotary keys and values, and which of them count."""
    row_max = ct.full((1, tile.rows), NEG_INF, ct.float32)
    totals = ct.zeros((tile.keys, tile.rows), ct.float32)  # a sum over the keys crosses warps, so it is left to the end
    weighted = ct.zeros((tile.value_features, tile.rows), ct.float32)
    for index in range(first, stop):
        keys, rotary_keys, values, counts = fetch(index)
        products = dot(keys, q.transpose(), ct.zeros((tile.keys, tile.rows), ct.float32), tf32)
        products = dot(rotary_keys, qpe.transpose(), products, tf32)
        row_max, weights, decay = weigh(ct.where(counts, products * unit2, NEG_INF), row_max, 1.0, False, 0)
        totals = totals * decay + weights
        weighted = dot(values.transpose(), weights.astype(values.dtype), weighted * decay, tf32)
    total = ct.sum(totals, 0, keepdims=True)
    return (weighted * ct.where(total == 0, 0.0, 1 / total)).transpose(), row_max + ct.log2(total)


def _decoding_declines(q: Tensor, qpe: Tensor, *_: Any) -> str | None:
    return too_wide(q, q, qpe)


@BACKEND.implements("mla_decoding", declines=_decoding_declines)
def mla_decoding(q: Tensor, qpe: Tensor, kv: Tensor, kpe: Tensor, sm_scale: float) -> tuple[Tensor, Tensor]:
    (batch, heads, features), keys, gpu = q.shape, kv.shape[1], gpu_of(q)
    out, lse = q.new_empty(q.shape), q.new_empty((batch, heads), dtype=torch.float32)
    if kv.numel() == 0:
        return out.zero_(), lse.fill_(-math.inf)
    tile = configs.mla_decoding(gpu, heads, features, qpe.shape[2], q.element_size())
    blocks, unit2, tf32 = batch * cdiv(heads, tile.rows), sm_scale * LOG2_E, uses_tf32(q)
    room = min(tile.resident_blocks(gpu) // blocks, MAX_SPLITS)
    if room < 2:  # asked before the length has its say, so that a growing cache stays on one compiled kernel
        mla_decode.launch(blocks, tile, q, qpe, kv, kpe, out[:, :, None], lse[:, :, None], unit2, 1, tf32)
        return out, lse
    parts = lse.new_empty((batch, heads, room, features))
    part_lse, splits = lse.new_empty((batch, heads, room)), min(room, cdiv(keys, tile.keys))
    mla_decode.launch(blocks * splits, tile, q, qpe, kv, kpe, parts, part_lse, unit2, splits, tf32)
    launch_merge(parts, part_lse, out, lse, splits)
    return out, lse


def _sparse_declines(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, qpe: Tensor, *_: Any) -> str | None:
    return too_wide(q, v, qpe)


@BACKEND.implements("sparse_mla", declines=_sparse_declines)
def sparse_mla(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, qpe: Tensor, kpe: Tensor, is_causal: bool, scaling: float
) -> Tensor:
    return _launch_sparse(None, q, k, v, indices, qpe, kpe, is_causal, scaling)


@BACKEND.implements_training_op
def sparse_mla_forward(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    lse = q.new_full(q.shape[:3], -math.inf, dtype=torch.float32)  # and so it stays if there is no key
    return _launch_sparse(lse, q, *rest), lse


def _launch_sparse(
    lse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    qpe: Tensor,
    kpe: Tensor,
    is_causal: bool,
    scaling: float,
) -> Tensor:
    (batch, heads, queries, features), kv_heads = q.shape, k.shape[1]
    result, group = empty_heads_like(q, v.shape[3]), heads // kv_heads
    if indices.numel() == 0 or k.numel() == 0:
        return result.zero_()
    tile = configs.sparse_mla(gpu_of(q), group, features, v.shape[3], qpe.shape[3], q.element_size())
    q, qpe, out = (x.unflatten(1, (kv_heads, group)) for x in (q, qpe, result))
    arrays = (
        q,
        k,
        None if v.is_set_to(k) else v,
        indices,
        qpe,
        kpe,
        out,
        None if lse is None else lse.unflatten(1, (kv_heads, group)),
    )
    blocks = batch * kv_heads * queries * cdiv(group, tile.rows)
    mla_listed_keys.launch(blocks, tile, *arrays, scaling * LOG2_E, is_causal, uses_tf32(q))
    return result
