"""Attention for a few queries over a long cache. The time is that of reading the cache.

All query heads of a KV head, with all their queries, are the rows of one tile, so the cache is read once per group.
If that leaves too few blocks, each takes only a run of the keys (split-KV), and a second kernel merges the runs'
results by their maxima and totals.
"""

import math
from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym.configs.cutile import AttentionTile, RowTile
from tilegym.configs.cutile import attention as configs
from tilegym.kernels.cutile.launch import ChainKernel, Kernel, as_argument
from tilegym.kernels.cutile.online_softmax import add_sink, attend
from tilegym.kernels.cutile.pages import Paging
from tilegym.kernels.cutile.scores import NEG_INF, Rows, find_visible_keys
from tilegym.kernels.cutile.tile_math import await_inputs, exp2
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.attention import Options, Scoring
from tilegym.kernels.shared.constants import LOG2_E
from tilegym.kernels.shared.decoding import MAX_SPLITS, allocate_parts, count_splits
from tilegym.kernels.shared.operands import cdiv


@Kernel
def attention_decode(
    first_block: int,
    tile: ct.Constant[AttentionTile],
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    sinks: ct.Array | None,
    out: ct.Array,
    out_lse: ct.Array | None,
    options: tuple[Any, ...],
    scoring: ct.Constant[Scoring],
    pages: tuple[Any, ...] | None,
    splits: int | None,
) -> None:
    """With `splits`, `out` has the runs' results and `out_lse` their maxima and totals, as `[B * MAX_SPLITS, ...]`."""
    kv_heads, length = ct.int32(k.shape[1]), ct.int32(q.shape[2])
    group = ct.int32(q.shape[1]) // kv_heads
    rest, index = divmod(first_block + ct.bid(0), ct.cdiv(group * length, tile.rows))
    split = None
    if splits is not None:
        rest, split = divmod(rest, splits)
    batch, kv_head = divmod(rest, kv_heads)

    if tile.starts_early:
        ct.grid_dependency_control_wait()
    # Rows past the group's last get a query number out of bounds, which gather and scatter skip.
    queries, members = divmod(index * tile.rows + ct.arange(tile.rows, dtype=ct.int32)[:, None], group)
    heads = kv_head * group + members
    rows = Rows(batch, kv_head, heads, queries, 0, length - 1)
    own = ct.gather(q, (batch, heads, queries, ct.arange(tile.features, dtype=ct.int32)[None, :]))
    paging = None if pages is None else Paging(*pages)
    visible = find_visible_keys(
        q, k, rows, split, splits, Options(*options), scoring, tile, None if paging is None else paging.capacity
    )
    (result,), row_max, total = attend((own,), k, v, rows, visible, Options(*options), scoring, tile, paging)
    if sinks is not None:
        result, row_max, total = add_sink(result, row_max, total, ct.gather(sinks, heads).astype(ct.float32))
    slot = batch if splits is None else batch * MAX_SPLITS + split
    features = ct.arange(tile.value_features, dtype=ct.int32)[None, :]
    ct.scatter(out, (slot, heads, queries, features), result.astype(out.dtype))
    if splits is not None:
        ct.scatter(out_lse, (slot, heads, 0, queries), row_max)
        ct.scatter(out_lse, (slot, heads, 1, queries), total)
    elif out_lse is not None:
        ct.scatter(out_lse, (slot, heads, queries), row_max + ct.log(total))


@ChainKernel
def attention_merge(
    first_block: int,
    tile: ct.Constant[RowTile],
    parts: ct.Array,
    part_sums: ct.Array,
    sinks: ct.Array | None,
    out: ct.Array,
    out_lse: ct.Array | None,
    splits: int,
) -> None:
    rest, column = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(out.shape[3]), tile.columns))
    rest, query = divmod(rest, ct.int32(out.shape[2]))
    batch, head = divmod(rest, ct.int32(out.shape[1]))
    split = ct.arange(tile.rows, dtype=ct.int32)[:, None]
    slots = batch * MAX_SPLITS + split
    features = column * tile.columns + ct.arange(tile.columns, dtype=ct.int32)[None, :]

    await_inputs(tile)
    maxima = ct.gather(part_sums, (slots, head, 0, query), mask=split < splits, padding_value=NEG_INF)
    totals = ct.gather(part_sums, (slots, head, 1, query), mask=split < splits)
    results = ct.gather(parts, (slots, head, query, features), mask=split < splits)
    row_max = ct.max(maxima)
    weights = totals * exp2((maxima - ct.where(row_max == NEG_INF, 0.0, row_max)) * LOG2_E)
    total = ct.sum(weights)
    result = ct.sum(results * weights, 0, keepdims=True) * ct.where(total == 0, 0.0, 1 / total)
    if sinks is not None:
        result, row_max, total = add_sink(result, row_max, total, ct.gather(sinks, head).astype(ct.float32))
    ct.scatter(out, (batch, head, query, features), result.astype(out.dtype))
    if out_lse is not None:
        ct.scatter(out_lse, (batch, head, query), row_max + ct.log(total), mask=column == 0)


def launch_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    options: Options,
    scoring: Scoring,
    paging: Paging | None = None,
    tile: AttentionTile | None = None,
) -> None:
    batch, heads, queries, features = q.shape
    _, kv_heads, keys, value_features = v.shape
    gpu, rows = gpu_of(q), heads // kv_heads * queries
    settings = (as_argument(options), scoring, paging and as_argument(paging))
    tile = tile or configs.decode(
        gpu, batch * kv_heads, rows, features, value_features, q.element_size(), options.bias is not None
    )
    blocks = batch * kv_heads * cdiv(rows, tile.rows)
    key_tiles = cdiv(keys if paging is None else paging.capacity, tile.keys)
    if (splits := count_splits(tile.resident_blocks(gpu), blocks, key_tiles)) is None:
        attention_decode.launch(blocks, tile, q, k, v, sinks, out, lse, *settings, None)
        return
    parts, part_sums = allocate_parts(out)
    attention_decode.launch(blocks * splits, tile, q, k, v, None, parts, part_sums, *settings, splits)
    merge_parts(parts, part_sums, sinks, out, lse, splits)


def merge_parts(
    parts: Tensor,
    part_sums: Tensor,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    splits: int,
    most_splits: int = MAX_SPLITS,
) -> None:
    merger = RowTile(8, 128) if most_splits <= 8 else RowTile(MAX_SPLITS, 32)
    blocks = math.prod(out.shape[:3]) * cdiv(out.shape[3], merger.columns)
    attention_merge.launch(blocks, merger, parts, part_sums, sinks, out, lse, splits)
