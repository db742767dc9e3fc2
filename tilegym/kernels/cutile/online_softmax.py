"""The inner loop of attention, which prefill and decode share: a tile of query rows against a run of key tiles.

Scores never leave the block. Each row keeps a running maximum, a running sum of weights and a running weighted sum of
values, and rescales the last two when the first grows (FlashAttention).

Key tiles come in three kinds. Those that no row can see are never loaded. Those that every row sees whole skip the
masking. The few at the edges are masked. The last two kinds share a loop with a branch in it, which suits prefill.
A long decode is 6% faster with a loop for each, unless there is a mask per key: then the compiler stops loading ahead.
"""

import math
from dataclasses import dataclass

import cuda.tile as ct

from tilegym.configs.cutile import AttentionTile
from tilegym.kernels.cutile.tile_math import LOG2_E, ZERO, Tile, dot, exp2

NEG_INF = -math.inf
_SCAN = 2048  # mask entries read per step when looking for a tile's keys


@dataclass(frozen=True)
class Scoring:
    """The options that shape the code, and so are compiled in."""

    causal: bool
    windowed: bool
    softcapped: bool
    ends_at_last_key: bool  # `Options.shift` counts from the number of real keys
    scale_is_positive: bool
    tf32: bool
    exact_tanh: bool  # the hardware's is good for 16-bit results, but not for an fp32 one such as the LSE


@dataclass(frozen=True)
class Options:
    """The options that are read at run time."""

    key_mask: ct.Array | None
    kv_lens: ct.Array | None
    q_offsets: ct.Array | None
    segment_ids: ct.Array | None
    bias: ct.Array | None
    slopes: ct.Array | None
    shift: int
    window: int
    scale: float
    softcap: float


@dataclass(frozen=True)
class Rows:
    """Which queries a block holds. `heads` and `queries` are columns with an entry per row."""

    batch: Tile
    kv_head: Tile
    heads: Tile
    queries: Tile
    first_query: Tile
    last_query: Tile


def attend(
    q: Tile,
    k: ct.Array,
    v: ct.Array,
    rows: Rows,
    split: Tile,
    splits: Tile,
    options: Options,
    scoring: Scoring,
    tile: AttentionTile,
) -> tuple[Tile, Tile, Tile]:
    """Attend to one of `splits` equal runs of the visible keys.

    Returns the result, and as columns each row's top score and its sum of weights relative to that. The LSE is
    `peak + log(total)`, but a bias of -1e9 would round the second term away, so whoever goes on needs both.
    """
    length = ct.int32(k.shape[2])
    if options.kv_lens is not None:
        length = ct.int32(ct.maximum(0, ct.minimum(ct.gather(options.kv_lens, rows.batch), length)))
    offset = options.shift + (length if scoring.ends_at_last_key else 0)
    if options.q_offsets is not None:
        offset += ct.int32(ct.gather(options.q_offsets, rows.batch))
    positions = offset + rows.queries

    # Some row sees keys in [start, stop); every row sees those in [clear_start, clear_stop).
    start, clear_stop = _reach(offset + rows.first_query, length, options.window, scoring)
    clear_start, stop = _reach(offset + rows.last_query, length, options.window, scoring)
    if splits is not None:
        first, count = start // tile.keys, ct.cdiv(stop, tile.keys) - start // tile.keys
        start = ct.maximum(start, (first + count * split // splits) * tile.keys)
        stop = ct.minimum(stop, (first + count * (split + 1) // splits) * tile.keys)
    own_ids = None
    if options.segment_ids is not None:
        own_ids = ct.gather(options.segment_ids, (rows.batch, ct.minimum(positions, offset + rows.last_query)))
    if options.key_mask is not None or options.segment_ids is not None:
        start, stop, solid = _find_kept_keys(start, stop, rows.batch, own_ids, options)
        if options.segment_ids is not None:
            solid = solid & (offset + rows.first_query >= 0) & (offset + rows.last_query < k.shape[2])
        clear_start, clear_stop = ct.maximum(clear_start, start), ct.where(solid, ct.minimum(clear_stop, stop), 0)

    first_tile = start // tile.keys
    stop_tile = ct.where(start < stop, ct.cdiv(stop, tile.keys), first_tile)
    first_clear = ct.minimum(ct.maximum(ct.cdiv(clear_start, tile.keys), first_tile), stop_tile)
    stop_clear = ct.maximum(ct.minimum(clear_stop // tile.keys, stop_tile), first_clear)
    # The tile that `kv_lens` cuts through has its values cleaned in registers. That is slow, so it leaves the loop.
    stop_loop = (
        stop_tile if options.kv_lens is None else ct.maximum(ct.minimum(stop_tile, length // tile.keys), first_tile)
    )

    # Where nothing is added to the scores, their scale rides along in the multiply that exp2 needs anyway.
    adds = options.bias is not None or options.slopes is not None
    folds_scale = not adds and (scoring.softcapped or scoring.scale_is_positive)
    unit = (options.softcap if scoring.softcapped else options.scale) if folds_scale else 1.0
    unit2 = unit * LOG2_E
    inner_scale = options.scale / options.softcap

    def step(
        index: Tile, peak: Tile, total: Tile, weighted: Tile, at_edge: Tile, has_junk: bool
    ) -> tuple[Tile, Tile, Tile]:
        at = (rows.batch, rows.kv_head, index, 0)
        keys = ct.load(k, at, (1, 1, tile.keys, tile.features), padding_mode=ZERO, latency=tile.latency)
        keys = keys.reshape((tile.keys, tile.features)).transpose()
        scores = dot(q, keys, ct.zeros((tile.rows, tile.keys), ct.float32), scoring.tf32)
        columns = index * tile.keys + ct.arange(tile.keys, dtype=ct.int32)[None, :]
        if scoring.softcapped:
            exactness = ct.RoundingMode.FULL if scoring.exact_tanh else ct.RoundingMode.APPROX
            scores = ct.tanh(scores * inner_scale, rounding_mode=exactness)
        if not folds_scale:
            scores = scores * (options.softcap if scoring.softcapped else options.scale)
        if options.bias is not None:
            scores += ct.gather(options.bias, (rows.batch, rows.heads, rows.queries, columns)).astype(ct.float32)
        if options.slopes is not None:
            scores -= ct.gather(options.slopes, rows.heads).astype(ct.float32) * ct.abs(positions - columns)
        if at_edge:
            scores = ct.where(_sees(positions, columns, length, rows.batch, own_ids, options, scoring), scores, NEG_INF)

        new_peak = ct.maximum(peak, ct.max(scores, 1, keepdims=True))
        base = ct.where(new_peak == NEG_INF, 0.0, new_peak)
        # A bias may be near fp32's limit, and has to cancel before it is multiplied.
        weights = exp2(scores * unit2 - base * unit2) if folds_scale else exp2((scores - base) * unit2)
        decay = exp2((peak - base) * unit2)

        values = ct.load(v, at, (1, 1, tile.keys, tile.value_features), padding_mode=ZERO, latency=tile.latency)
        values = values.reshape((tile.keys, tile.value_features))
        if has_junk:  # a weight of zero does not silence NaN
            values = ct.where(columns.transpose() < length, values, ct.zeros(values.shape, values.dtype))
        total = total * decay + ct.sum(weights, 1, keepdims=True)
        return new_peak, total, dot(weights.astype(v.dtype), values, weighted * decay, scoring.tf32)

    peak, total = ct.full((tile.rows, 1), NEG_INF, ct.float32), ct.zeros((tile.rows, 1), ct.float32)
    weighted = ct.zeros((tile.rows, tile.value_features), ct.float32)
    if tile.peels and options.key_mask is None and options.segment_ids is None:
        for index in range(first_clear, stop_clear):
            peak, total, weighted = step(index, peak, total, weighted, False, False)
        clear_tiles = stop_clear - first_clear
        for edge in range(first_tile, stop_loop - clear_tiles):
            index = ct.where(edge < first_clear, edge, edge + clear_tiles)
            peak, total, weighted = step(index, peak, total, weighted, True, False)
    else:
        for index in range(first_tile, stop_loop):
            at_edge = (index < first_clear) | (index >= stop_clear)
            peak, total, weighted = step(index, peak, total, weighted, at_edge, False)
    if options.kv_lens is not None:  # noqa: SIM102 (this one is decided at compile time)
        if stop_loop < stop_tile:
            peak, total, weighted = step(stop_loop, peak, total, weighted, True, True)
    return weighted * ct.where(total == 0, 0.0, 1 / total), peak * unit, total


def add_sink(result: Tile, peak: Tile, total: Tile, sink: Tile) -> tuple[Tile, Tile, Tile]:
    """Give the softmax one more logit, which has no value."""
    base = ct.maximum(peak, sink)
    base = ct.where(base == NEG_INF, 0.0, base)
    keys = total * exp2((peak - base) * LOG2_E)
    total = keys + exp2((sink - base) * LOG2_E)
    return result * ct.where(total == 0, 0.0, keys / total), base, total


def _reach(position: Tile, length: Tile, window: Tile, scoring: Scoring) -> tuple[Tile, Tile]:
    """The keys `[start, stop)` that causality and the window leave to a query at `position`."""
    start, stop = ct.int32(0), length
    if scoring.windowed:
        start = ct.minimum(ct.maximum(position - window + 1, 0), length)
    if scoring.causal or scoring.windowed:
        stop = ct.minimum(ct.maximum(position + (1 if scoring.causal else window), 0), length)
    return start, stop


def _sees(
    positions: Tile, columns: Tile, length: Tile, batch: Tile, own_ids: Tile, options: Options, scoring: Scoring
) -> Tile:
    start, stop = _reach(positions, length, options.window, scoring)
    if options.segment_ids is not None:  # a query outside the keys has no id
        stop = ct.where((positions >= 0) & (positions < options.segment_ids.shape[1]), stop, 0)
    sees = columns < stop
    if scoring.windowed:
        sees = sees & (columns >= start)
    if options.key_mask is not None:
        sees = sees & (ct.gather(options.key_mask, (batch, columns)) != 0)
    if options.segment_ids is not None:
        sees = sees & (ct.gather(options.segment_ids, (batch, columns)) == own_ids)
    return sees


def _find_kept_keys(start: Tile, stop: Tile, batch: Tile, own_ids: Tile, options: Options) -> tuple[Tile, Tile, Tile]:
    """Narrow `[start, stop)` to the keys that the mask and the segments keep, and say if all rows keep all of those.

    This reads a few bytes per key where attending to it reads hundreds, and it needs no launch of its own.
    """
    lowest, highest = ct.full((_SCAN,), 2**31 - 1, ct.int32), ct.full((_SCAN,), -1, ct.int32)
    count = ct.zeros((_SCAN,), ct.int32)
    for chunk in range(start // _SCAN, ct.cdiv(stop, _SCAN)):
        columns = chunk * _SCAN + ct.arange(_SCAN, dtype=ct.int32)
        kept = (columns >= start) & (columns < stop)
        if options.key_mask is not None:
            kept = kept & (ct.gather(options.key_mask, (batch, columns)) != 0)
        if options.segment_ids is not None:
            ids = ct.gather(options.segment_ids, (batch, columns))
            kept = kept & (ids >= ct.min(own_ids)) & (ids <= ct.max(own_ids))
        lowest, highest = ct.minimum(lowest, ct.where(kept, columns, 2**31 - 1)), ct.where(kept, columns, highest)
        count += kept.astype(ct.int32)
    stop = ct.max(highest) + 1
    start = ct.minimum(ct.min(lowest), stop)
    solid = ct.sum(count) == stop - start
    if options.segment_ids is not None:
        solid = solid & (ct.min(own_ids) == ct.max(own_ids))
    return start, stop, solid
