"""FlashAttention's backward pass. Each tile of weights P is computed again, from q, k and the forward pass's sums.

With dP = grad v^T, a score's gradient is dS = P * (dP - delta), where delta is each query's `sum(grad * out)`. Then
q gets dS k, k gets dS^T q, and v gets P^T grad. The first sums over keys and the others over queries, so one kernel
would need atomic adds. Two kernels each own what they sum, and repeat bit for bit, for seven products instead of five.

The queries' kernel runs first, and leaves each query's numbers in `rows` for the keys' kernel. That one works on
transposed tiles, keys down and queries across, so that P^T and dS^T go to the tensor cores straight from registers.
Heads of over 256 features go to `attention_backward_wide.py`.
"""

import functools
from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym.configs.cutile import AttentionTile
from tilegym.configs.cutile import attention as configs
from tilegym.kernels.cutile.attention import query_rows
from tilegym.kernels.cutile.attention_backward_wide import launch_wide
from tilegym.kernels.cutile.attention_pieces import (
    Pieces,
    add_weighted,
    dot_over_features,
    kept_rows,
    load_pieces,
    store_pieces,
    times,
    zero_pieces,
)
from tilegym.kernels.cutile.attention_weights import read_sums, sink_gradient, weights_of
from tilegym.kernels.cutile.launch import Kernel, as_argument
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.scores import (
    NEG_INF,
    TileRange,
    find_kept_keys,
    find_visible_keys,
    folds_scale,
    needs_mask,
    place,
    score,
    sees_keys,
    tile_range,
)
from tilegym.kernels.cutile.sequences import cut, find_query_tile, find_tile, first_slot
from tilegym.kernels.cutile.sums import launch_sum
from tilegym.kernels.cutile.tile_math import Tile
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.attention import MAX_FUSED_HEAD_DIM, Options, Scoring, count_slots
from tilegym.kernels.shared.attention_backward import Backward, register

BASE, DELTA, LOG_TOTAL = range(3)  # what `rows` holds for each query; see `PerQuery`


@Kernel
def attention_query_gradients(
    first_block: int,
    tile: ct.Constant[AttentionTile],
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    grad: ct.Array,
    grad_lse: ct.Array | None,
    out: ct.Array,
    sums: ct.Array,
    sinks: ct.Array | None,
    rows: ct.Array,
    grad_q: ct.Array | None,
    sink_parts: ct.Array | None,
    offsets: tuple[Any, ...] | None,
    fields: tuple[Any, ...],
    scoring: ct.Constant[Scoring],
    kv_heads: ct.Constant[int],
    group: ct.Constant[int],
) -> None:
    options = Options(*fields)
    batch, kv_head, head, index, own = find_query_tile(
        first_block + ct.bid(0), q, k, offsets, kv_heads, group, tile.rows
    )
    q, k, v, sums = cut(q, own.queries), cut(k, own.keys), cut(v, own.keys), cut(sums, own.queries, 3)
    if offsets is not None:  # noqa: SIM102 (this one is decided at compile time)
        if index * tile.rows >= q.shape[2]:
            return
    mine, at = query_rows(q, batch, kv_head, head, index, tile), (batch, head, index)
    grads = load_pieces(cut(grad, own.queries), at, tile.rows, tile.value_features)
    delta = _sum_products(grads, load_pieces(cut(out, own.queries), at, tile.rows, tile.value_features))
    own_grad_lse = 0.0 if grad_lse is None else ct.gather(cut(grad_lse, own.queries), (batch, head, mine.queries))
    numbers = read_sums(sums, (batch, head, mine.queries), delta, own_grad_lse, options, scoring)
    slot = first_slot(own, own.queries, tile.rows) + index
    places = slot * tile.rows + ct.arange(tile.rows, dtype=ct.int32)[:, None]
    for kind, column in ct.static_iter(((BASE, numbers.base), (DELTA, numbers.delta), (LOG_TOTAL, numbers.log_total))):
        ct.scatter(rows, (kind, batch, head, places), column)
    if grad_q is None and sink_parts is None:
        return

    queries = load_pieces(q, at, tile.rows, tile.features)
    visible = find_visible_keys(q, k, mine, None, None, options, scoring, tile)

    def step(index: Tile, gradient: Pieces, exact_delta: Tile, is_partial: Tile, has_junk: bool) -> tuple[Pieces, Tile]:
        keys = load_pieces(k, (batch, kv_head, index), tile.keys, tile.features, tile.latency)
        values = load_pieces(v, (batch, kv_head, index), tile.keys, tile.value_features, tile.latency)
        columns = index * tile.keys + ct.arange(tile.keys, dtype=ct.int32)[None, :]
        if has_junk:
            is_real = columns.transpose() < visible.length
            keys, values = kept_rows(keys, is_real), kept_rows(values, is_real)
        products = dot_over_features(queries, keys, scoring.tf32)
        grad_weights = dot_over_features(grads, values, scoring.tf32)
        scores, slope = score(products, (batch, head, mine.queries, columns), visible.positions, options, scoring)
        if is_partial:
            sees = sees_keys(visible.positions, columns, visible.length, batch, visible.own_ids, options, scoring)
            scores = ct.where(sees, scores, NEG_INF)
        weights = weights_of(scores, numbers.base, numbers.log_total, options, scoring)
        if grad_q is not None:
            grad_scores = weights * slope * (grad_weights - numbers.delta)
            gradient = add_weighted(gradient, grad_scores.astype(k.dtype), keys, scoring.tf32)
        if sink_parts is not None:  # a sink's gradient is all delta, and would show that `out` was rounded
            exact_delta += ct.sum(weights * grad_weights, 1, keepdims=True)
        return gradient, exact_delta

    gradient, exact_delta = zero_pieces(tile.rows, tile.features), ct.zeros((tile.rows, 1), ct.float32)
    for key_tile in range(visible.key_tiles.first, visible.stop_loop):
        gradient, exact_delta = step(key_tile, gradient, exact_delta, needs_mask(visible.key_tiles, key_tile), False)
    if options.kv_lens is not None:  # noqa: SIM102
        if visible.stop_loop < visible.key_tiles.stop:
            gradient, exact_delta = step(visible.stop_loop, gradient, exact_delta, True, True)
    if grad_q is not None:
        store_pieces(cut(grad_q, own.queries), at, times(gradient, options.scale))
    if sink_parts is not None:
        ct.scatter(sink_parts, (batch, slot, head), sink_gradient(sinks, head, numbers, own_grad_lse - exact_delta))


@Kernel
def attention_key_gradients(
    first_block: int,
    tile: ct.Constant[AttentionTile],
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    grad: ct.Array,
    rows: ct.Array,
    grad_k: ct.Array | None,
    grad_v: ct.Array | None,
    offsets: tuple[Any, ...] | None,
    fields: tuple[Any, ...],
    splits: int,
    scoring: ct.Constant[Scoring],
    kv_heads: ct.Constant[int],
    group: ct.Constant[int],
    slot_rows: ct.Constant[int],
) -> None:
    """A block owns a tile of keys, and one of `splits` shares of their query heads. Each share has its own batch in
    the results. The first keys go first: under a causal mask the most queries see them."""
    options, batches = Options(*fields), ct.int32(q.shape[0])
    rest, split = divmod(first_block + ct.bid(0), splits)
    rest, kv_head = divmod(rest, kv_heads)
    slot, batch = divmod(rest, batches)
    index, own = find_tile(slot, q, k, offsets, 1, tile.keys)
    q, grad, k, v = cut(q, own.queries), cut(grad, own.queries), cut(k, own.keys), cut(v, own.keys)
    if offsets is not None:  # noqa: SIM102 (this one is decided at compile time)
        if index * tile.keys >= k.shape[2]:
            return
    keys = load_pieces(k, (batch, kv_head, index), tile.keys, tile.features)
    values = () if grad_k is None else load_pieces(v, (batch, kv_head, index), tile.keys, tile.value_features)
    columns = index * tile.keys + ct.arange(tile.keys, dtype=ct.int32)[:, None]
    length, offset = place(q, k, batch, options, scoring)
    query_tiles = _find_query_tiles(q, index, batch, length, offset, options, scoring, tile)
    tiles, members = query_tiles.stop - query_tiles.first, group // splits
    first_rows = first_slot(own, own.queries, slot_rows) * (slot_rows // tile.rows)

    key_gradient = zero_pieces(tile.keys, tile.features)
    value_gradient = zero_pieces(tile.keys, tile.value_features)
    for step in range(members * tiles):
        member, from_last = divmod(step, tiles)
        head, query_tile = kv_head * group + split * members + member, query_tiles.stop - 1 - from_last
        queries = load_pieces(q, (batch, head, query_tile), tile.rows, tile.features, tile.latency)
        grads = load_pieces(grad, (batch, head, query_tile), tile.rows, tile.value_features, tile.latency)
        at = (batch, head, first_rows + query_tile)
        base = _load_numbers(rows, BASE, at, tile)
        log_total = None if folds_scale(options, scoring) else _load_numbers(rows, LOG_TOTAL, at, tile)
        numbers = query_tile * tile.rows + ct.arange(tile.rows, dtype=ct.int32)[None, :]
        positions = offset + numbers
        products = dot_over_features(keys, queries, scoring.tf32)
        scores, slope = score(products, (batch, head, numbers, columns), positions, options, scoring)
        if needs_mask(query_tiles, query_tile):
            ids = None if options.segment_ids is None else ct.gather(options.segment_ids, (batch, positions))
            scores = ct.where(sees_keys(positions, columns, length, batch, ids, options, scoring), scores, NEG_INF)
        weights = weights_of(scores, base, log_total, options, scoring)
        if grad_v is not None:
            value_gradient = add_weighted(value_gradient, weights.astype(q.dtype), grads, scoring.tf32)
        if grad_k is not None:
            grad_weights = dot_over_features(values, grads, scoring.tf32)
            grad_scores = weights * slope * (grad_weights - _load_numbers(rows, DELTA, at, tile))
            key_gradient = add_weighted(key_gradient, grad_scores.astype(q.dtype), queries, scoring.tf32)

    # A key's row depends on no other key's, so those hidden from everyone need no mask until now.
    kept = columns < length
    if options.key_mask is not None:
        kept = kept & (ct.gather(options.key_mask, (batch, columns)) != 0)
    at = (split * batches + batch, kv_head, index)
    if grad_k is not None:
        store_pieces(cut(grad_k, own.keys), at, kept_rows(times(key_gradient, options.scale), kept))
    if grad_v is not None:
        store_pieces(cut(grad_v, own.keys), at, kept_rows(value_gradient, kept))


def _sum_products(a: Pieces, b: Pieces) -> Tile:
    """Of each row."""
    sums = tuple(
        ct.sum(a[i].astype(ct.float32) * b[i].astype(ct.float32), 1, keepdims=True)
        for i in ct.static_iter(range(len(a)))
    )
    return sums[0] if len(sums) == 1 else sums[0] + sums[1]


def _load_numbers(rows: ct.Array, kind: int, at: tuple[Tile, Tile, Tile], tile: AttentionTile) -> Tile:
    return ct.load(rows, (kind, *at), (1, 1, 1, tile.rows), latency=tile.latency).reshape((1, tile.rows))


def _find_query_tiles(
    q: ct.Array,
    index: Tile,
    batch: Tile,
    length: Tile,
    offset: Tile,
    options: Options,
    scoring: Scoring,
    tile: AttentionTile,
) -> TileRange:
    """The tiles of queries that see a tile of keys. It is `look` the other way round."""
    first_key = index * tile.keys
    last_key, end = ct.minimum(first_key + tile.keys, length) - 1, offset + ct.int32(q.shape[2])

    def watch(key: Tile) -> tuple[Tile, Tile]:
        """The positions `[start, stop)` that see a key."""
        start, stop = offset, end
        if scoring.causal or scoring.windowed:
            start = ct.minimum(ct.maximum(key if scoring.causal else key - options.window + 1, offset), end)
        if scoring.windowed:
            stop = ct.minimum(ct.maximum(key + options.window, offset), end)
        return start, stop

    (start, full_stop), (full_start, stop) = watch(first_key), watch(last_key)
    if options.segment_ids is not None:
        columns = ct.minimum(first_key + ct.arange(tile.keys, dtype=ct.int32), last_key)
        ids, stop = (
            ct.gather(options.segment_ids, (batch, columns)),
            ct.minimum(stop, ct.int32(options.segment_ids.shape[1])),
        )
        start, stop, solid = find_kept_keys(ct.maximum(start, 0), stop, batch, ids, None, options.segment_ids)
        start, stop = ct.maximum(start, offset), ct.maximum(stop, offset)
        full_start, full_stop = ct.maximum(full_start, start), ct.where(solid, ct.minimum(full_stop, stop), offset)
    if options.key_mask is not None:
        first_kept, stop_kept, _ = find_kept_keys(first_key, last_key + 1, batch, None, options.key_mask, None)
        stop = ct.where(first_kept < stop_kept, stop, start)
    stop = ct.where(first_key < length, stop, start)
    return tile_range(start - offset, full_start - offset, full_stop - offset, stop - offset, tile.rows)


def _launch(work: Backward) -> Tensor | None:
    (batch, heads, queries, features), (_, kv_heads, keys, value_features) = work.q.shape, work.v.shape
    if max(features, value_features) > MAX_FUSED_HEAD_DIM:
        return launch_wide(work)
    gpu, inputs, offsets = gpu_of(work.q), (work.q, work.k, work.v, work.grad), work.offsets
    fields, constants = as_argument(work.options), (work.scoring, kv_heads, heads // kv_heads)
    query_tile, key_tile = configs.attention_backward(gpu, features, value_features, work.q.element_size())
    if not (slots := count_slots(queries, offsets, query_tile.rows)):
        return work.sums.new_empty(0)
    sink_parts = work.sums.new_zeros((batch, slots, heads)) if work.wants_sinks else None
    rows = work.sums.new_empty((3, batch, heads, slots * query_tile.rows))
    arrays = (*inputs, work.grad_lse, work.out, work.sums, work.sinks, rows, work.grad_q, sink_parts, offsets)
    attention_query_gradients.launch(batch * heads * slots, query_tile, *arrays, fields, *constants)

    blocks, width = (
        batch * kv_heads * count_slots(keys, offsets, key_tile.keys),
        key_tile.features + key_tile.value_features,
    )
    add_parts = functools.partial(launch_sum, tile=configs.FLAT_SUM)
    for part_k, part_v, splits in work.key_launches(blocks, key_tile.resident_blocks(gpu), width, add_parts):
        rest = (rows, part_k, part_v, offsets, fields, splits, *constants, query_tile.rows)
        attention_key_gradients.launch(blocks * splits, key_tile, *inputs, *rest)
    return None if sink_parts is None else sink_parts.flatten(0, 1)


register(BACKEND, _launch, launch_sum)
