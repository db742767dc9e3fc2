"""The inner loop of attention, which prefill and decode share: a tile of query rows against a run of key tiles.

Scores never leave the block. Each row keeps a running maximum, a running sum of weights and a running weighted sum of
values, and rescales the last two when the first grows (FlashAttention).

Full and partial tiles (see `scores.py`) share a loop with a branch in it, which suits prefill. A long decode is 6%
faster with a loop for each, unless there is a mask per key: then the compiler stops loading ahead.
"""

from typing import Any

import cuda.tile as ct

from tilegym.kernels.cutile.attention_pieces import (
    Pieces,
    add_weighted,
    converted,
    dot_over_features,
    kept_rows,
    load_pieces,
    times,
    zero_pieces,
)
from tilegym.kernels.cutile.pages import Paging, find_runs, load_runs
from tilegym.kernels.cutile.scores import (
    NEG_INF,
    Rows,
    VisibleKeys,
    folds_scale,
    needs_mask,
    score,
    score_unit,
    sees_keys,
)
from tilegym.kernels.cutile.tile_math import Tile, exp2
from tilegym.kernels.shared.attention import Options, Scoring
from tilegym.kernels.shared.constants import LOG2_E


def attend(
    q: Pieces,
    k: ct.Array,
    v: ct.Array,
    rows: Rows,
    visible: VisibleKeys,
    options: Options,
    scoring: Scoring,
    tile: Any,
    paging: Paging | None = None,
) -> tuple[Pieces, Tile, Tile]:
    """Returns the result, and as columns each row's top score and its sum of weights relative to that.

    The LSE is `row_max + log(total)`, but a bias of -1e9 would round the second term away, so callers get both.
    `tile` is an `AttentionTile`. With `paging` it is a `PagedTile`, and k and v are arrays of runs (see `pages.py`).
    """
    key_tiles, unit = visible.key_tiles, score_unit(options, scoring)
    unit2 = unit * LOG2_E

    k_scale, v_scale = (None, None) if paging is None else (paging.k_scale, paging.v_scale)

    def load(x: ct.Array, at: Tile, width: int) -> Pieces:
        if paging is None:
            return load_pieces(x, (rows.batch, rows.kv_head, at), tile.keys, width, tile.latency)
        return (load_runs(x, at, rows.kv_head, width, tile),)

    def scaled(x: Tile, scale: ct.Array | None) -> Tile:
        return x if scale is None else x * ct.gather(scale, rows.kv_head).astype(ct.float32)

    def step(
        index: Tile, row_max: Tile, total: Tile, weighted: Pieces, is_partial: Tile, has_junk: bool
    ) -> tuple[Tile, Tile, Pieces]:
        keys_at, values_at = (index, index) if paging is None else find_runs(paging, rows.batch, index, tile)
        keys = converted(load(k, keys_at, tile.features), q[0].dtype)
        products = scaled(dot_over_features(q, keys, scoring.tf32), k_scale)
        within = ct.arange(tile.keys, dtype=ct.int32)[None, :]
        columns = index * tile.keys + within
        at = (rows.batch, rows.heads, rows.queries, columns)
        # For ALiBi. Counted from the tile's first key they are exact as floats, and no score needs a conversion.
        distances = (visible.positions - index * tile.keys).astype(ct.float32) - within.astype(ct.float32)
        scores, _ = score(products, at, visible.positions, options, scoring, distances)
        if is_partial:
            sees = sees_keys(visible.positions, columns, visible.length, rows.batch, visible.own_ids, options, scoring)
            scores = ct.where(sees, scores, NEG_INF)

        new_max, weights, decay = weigh(scores, row_max, unit2, folds_scale(options, scoring))

        values = load(v, values_at, tile.value_features)
        if v.dtype == ct.float8_e4m3fn or v.dtype == ct.float8_e5m2:  # weights in float8 would lose the small ones
            values = converted(values, ct.float32 if q[0].dtype == ct.float32 else ct.float16)
        if has_junk:  # a weight of zero does not silence NaN
            values = kept_rows(values, columns.transpose() < visible.length)
        total = total * decay + ct.sum(weights, 1, keepdims=True)
        weights = weights.astype(values[0].dtype)
        return new_max, total, add_weighted(times(weighted, decay), weights, values, scoring.tf32)

    row_max, total = ct.full((tile.rows, 1), NEG_INF, ct.float32), ct.zeros((tile.rows, 1), ct.float32)
    weighted = zero_pieces(tile.rows, tile.value_features)
    if tile.peels and options.key_mask is None and options.segment_ids is None:
        for index in range(key_tiles.first_full, key_tiles.stop_full):
            row_max, total, weighted = step(index, row_max, total, weighted, False, False)
        full_tiles = key_tiles.stop_full - key_tiles.first_full
        for partial in range(key_tiles.first, visible.stop_loop - full_tiles):
            index = ct.where(partial < key_tiles.first_full, partial, partial + full_tiles)
            row_max, total, weighted = step(index, row_max, total, weighted, True, False)
    else:
        for index in range(key_tiles.first, visible.stop_loop):
            row_max, total, weighted = step(index, row_max, total, weighted, needs_mask(key_tiles, index), False)
    if options.kv_lens is not None:  # noqa: SIM102 (this one is decided at compile time)
        if visible.stop_loop < key_tiles.stop:
            row_max, total, weighted = step(visible.stop_loop, row_max, total, weighted, True, True)
    return times(weighted, scaled(ct.where(total == 0, 0.0, 1 / total), v_scale)), row_max * unit, total


def weigh(scores: Tile, row_max: Tile, unit2: Tile, folds: bool, axis: int = 1) -> tuple[Tile, Tile, Tile]:
    """The new maximum over `axis`, the weights relative to it, and the factor that moves earlier sums there.

    `unit2` turns a score into a power of 2. With `folds`, scaling and subtracting are one instruction.
    """
    new_max = ct.maximum(row_max, ct.max(scores, axis, keepdims=True))
    base = ct.where(new_max == NEG_INF, 0.0, new_max)
    # A bias may be near fp32's limit, and has to cancel before it is multiplied.
    weights = exp2(scores * unit2 - base * unit2 if folds else (scores - base) * unit2)
    return new_max, weights, exp2((row_max - base) * unit2)


def add_sink(result: Tile, row_max: Tile, total: Tile, sink: Tile) -> tuple[Tile, Tile, Tile]:
    """Give the softmax one more logit, which has no value."""
    base = ct.maximum(row_max, sink)
    base = ct.where(base == NEG_INF, 0.0, base)
    keys = total * exp2((row_max - base) * LOG2_E)
    total = keys + exp2((sink - base) * LOG2_E)
    return result * ct.where(total == 0, 0.0, keys / total), base, total
