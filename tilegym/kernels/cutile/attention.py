"""FlashAttention. A block owns a tile of one head's queries and streams keys and values past it.

The heads that share a KV head are neighbours in the grid, so they find its tiles in the L2 cache. Within a KV head the
last queries go first: under a causal mask they take longest, and the short tiles then fill the gaps at the end.
A few queries on a cache would leave most multiprocessors idle, and go to `attention_decode.py` instead.
"""

from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym._layout import MAX_HEAD_DIM
from tilegym.configs.cutile import AttentionTile
from tilegym.configs.cutile import attention as configs
from tilegym.kernels.cutile.attention_decode import launch_decode
from tilegym.kernels.cutile.attention_pieces import load_pieces, store_pieces, times
from tilegym.kernels.cutile.launch import Kernel, as_argument
from tilegym.kernels.cutile.online_softmax import add_sink, attend
from tilegym.kernels.cutile.pages import Paging
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.scores import Rows, find_visible_keys
from tilegym.kernels.cutile.sequences import cut, find_query_tile
from tilegym.kernels.cutile.tile_math import Tile
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.attention import Offsets, Options, Scoring, count_slots, register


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
    pages: tuple[Any, ...] | None,
) -> None:
    batch, kv_head, head, index, own = find_query_tile(
        first_block + ct.bid(0), q, k, offsets, kv_heads, group, tile.rows
    )
    q, k, v = cut(q, own.queries), cut(k, own.keys), cut(v, own.keys)
    if offsets is not None:  # noqa: SIM102 (this one is decided at compile time)
        if index * tile.rows >= q.shape[2]:
            return
    rows = query_rows(q, batch, kv_head, head, index, tile)
    queries = load_pieces(q, (batch, head, index), tile.rows, tile.features)
    paging = None if pages is None else Paging(*pages)
    visible = find_visible_keys(
        q, k, rows, None, None, Options(*options), scoring, tile, None if paging is None else paging.capacity
    )
    result, row_max, total = attend(queries, k, v, rows, visible, Options(*options), scoring, tile, paging)
    if sinks is not None:
        share, row_max, total = add_sink(1.0, row_max, total, ct.gather(sinks, head).astype(ct.float32))
        result = times(result, share)
    store_pieces(cut(out, own.queries), (batch, head, index), result)
    if out_lse is not None:
        ct.scatter(cut(out_lse, own.queries), (batch, head, rows.queries), row_max + ct.log(total))
    if out_sums is not None:
        sums = cut(out_sums, own.queries, 3)
        ct.scatter(sums, (0, batch, head, rows.queries), row_max)
        ct.scatter(sums, (1, batch, head, rows.queries), total)


def query_rows(q: ct.Array, batch: Tile, kv_head: Tile, head: Tile, index: Tile, tile: AttentionTile) -> Rows:
    first = index * tile.rows
    queries = first + ct.arange(tile.rows, dtype=ct.int32)[:, None]
    return Rows(batch, kv_head, head, queries, first, ct.minimum(first + tile.rows, ct.int32(q.shape[2])) - 1)


def launch_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    sums: Tensor | None,
    offsets: Offsets | None,
    options: Options,
    scoring: Scoring,
    paging: Paging | None = None,
    tile: AttentionTile | None = None,
) -> None:
    (batch, heads, queries, features), kv_heads = q.shape, k.shape[1]
    tile = tile or configs.attention(gpu_of(q), features, v.shape[3], q.element_size())
    blocks = batch * heads * count_slots(queries, offsets, tile.rows)
    arrays = (q, k, v, sinks, out, lse, sums, offsets)
    settings = (as_argument(options), scoring, kv_heads, heads // kv_heads, paging and as_argument(paging))
    attention_prefill.launch(blocks, tile, *arrays, *settings)


register(BACKEND, launch_prefill, launch_decode, has_float8=True, trains_up_to=MAX_HEAD_DIM)
