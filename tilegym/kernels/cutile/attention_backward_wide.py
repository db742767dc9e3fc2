"""Attention's backward pass for heads of over 256 features. `attention_backward.py` has the formulas.

Its kernels keep a gradient in registers and two operands in shared memory. With 512 features that leaves room for tiny
tiles only, and takes eight products. But a score then costs 5120 FLOPs, beside which 10 bytes of traffic are little.
So here P and dS go through memory, and each of the five products is an ordinary GEMM.

                    keys
              |#####          |
              |######         |  <- a panel: a few tiles of queries, of every head
      queries |#######        |
              |########       |

Only a panel's scores exist at a time, so memory grows linearly. A panel finishes its queries' gradient, and adds to
those of the keys and values, in fp32. Panels run in order and each block owns what it writes, so the bits repeat.
Only tiles that some query sees are written. `spans` says which, so that the products need to know of no mask.
"""

from typing import Any

import cuda.tile as ct
import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym.configs.cutile import AttentionTile, GemmTile, RowTile
from tilegym.configs.cutile import attention as configs
from tilegym.configs.cutile.attention import PANEL_SLOTS
from tilegym.kernels.cutile.attention import query_rows
from tilegym.kernels.cutile.attention_weights import read_sums, sink_gradient, weights_of
from tilegym.kernels.cutile.launch import INT32_LIMIT, Kernel, as_argument
from tilegym.kernels.cutile.scores import NEG_INF, find_visible_keys, needs_mask, score, sees_keys
from tilegym.kernels.cutile.sequences import cut, find_tile, first_slot
from tilegym.kernels.cutile.tile_math import ZERO, Tile, across, dot, down, load_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.attention import Options, Scoring, count_slots
from tilegym.kernels.shared.attention_backward import Backward
from tilegym.kernels.shared.operands import cdiv

# What `spans` holds for each slot of queries: the tiles of keys that it sees, and the sequence that they are in.
FIRST, STOP, SEQUENCE = range(3)
_PLACE_BITS = (PANEL_SLOTS - 1).bit_length()
_WAVES = 4  # of blocks that make scores, so that the last ones leave little of the GPU idle


@Kernel
def attention_deltas(
    first_block: int, tile: ct.Constant[RowTile], grad: ct.Array, out: ct.Array, deltas: ct.Array
) -> None:
    rest, index = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(out.shape[2]), tile.rows))
    batch, head = divmod(rest, ct.int32(out.shape[1]))
    products = load_rows(grad, (batch, head, index, 0), tile) * load_rows(out, (batch, head, index, 0), tile)
    ct.scatter(deltas, (batch, head, down(index, tile.rows)), ct.sum(products, 1, keepdims=True))


@Kernel
def attention_panel_scores(
    first_block: int,
    tile: ct.Constant[AttentionTile],
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    grad: ct.Array,
    grad_lse: ct.Array | None,
    deltas: ct.Array,
    sums: ct.Array,
    sinks: ct.Array | None,
    out_weights: ct.Array | None,
    out_grad_scores: ct.Array | None,
    sink_parts: ct.Array | None,
    spans: ct.Array,
    offsets: tuple[Any, ...] | None,
    start: int,
    slots: int,
    fields: tuple[Any, ...],
    shares: int,
    scoring: ct.Constant[Scoring],
) -> None:
    """P and dS for `slots` from `start` on. A block owns a tile of queries, and one in `shares` of its key tiles.

    q and v have the same width, so that one loop makes both products and all its loads are made ahead.
    """
    options, heads = Options(*fields), ct.int32(q.shape[1])
    rest, share = divmod(first_block + ct.bid(0), shares)
    rest, place = divmod(rest, slots)
    batch, head = divmod(rest, heads)
    kv_head, slot = head // (heads // ct.int32(k.shape[1])), start + place
    index, own = find_tile(slot, q, k, offsets, 0, tile.rows)
    q, grad, k, v = cut(q, own.queries), cut(grad, own.queries), cut(k, own.keys), cut(v, own.keys)
    if offsets is not None:  # noqa: SIM102 (this one is decided at compile time)
        if index * tile.rows >= q.shape[2]:
            return
    mine = query_rows(q, batch, kv_head, head, index, tile)
    visible = find_visible_keys(q, k, mine, None, None, options, scoring, tile)
    key_tiles, at = visible.key_tiles, (batch, head, mine.queries)
    if (head == 0) & (share == 0):
        for kind, number in ct.static_iter(((FIRST, key_tiles.first), (STOP, key_tiles.stop), (SEQUENCE, own.number))):
            ct.scatter(spans, (batch, slot, kind), number)
    if options.kv_lens is not None:  # the junk beyond is then loaded as zeros
        k, v = cut(k, (0, visible.length)), cut(v, (0, visible.length))
    own_grad_lse = 0.0 if grad_lse is None else ct.gather(cut(grad_lse, own.queries), at)
    delta = ct.gather(cut(deltas, own.queries), at)
    numbers = read_sums(cut(sums, own.queries, 3), at, delta, own_grad_lse, options, scoring)

    def add_product(total: Tile, of_queries: ct.Array, of_keys: ct.Array, column: Tile, step: Tile) -> Tile:
        left = _load(of_queries, (batch, head, index, step), (tile.rows, tile.features), tile.latency)
        right = _load(of_keys, (batch, kv_head, column, step), (tile.keys, tile.features), tile.latency)
        return dot(left, right.transpose(), total, scoring.tf32)

    exact_delta = ct.zeros((tile.rows, 1), ct.float32)
    for column in range(key_tiles.first + share, key_tiles.stop, shares):
        columns = across(column, tile.keys)
        products = ct.zeros((tile.rows, tile.keys), ct.float32)
        centred = products - numbers.delta  # dP - delta. Were both sums to start at 0, each `wgmma` would be waited for
        for step in range(ct.cdiv(ct.int32(q.shape[3]), tile.features)):
            products = add_product(products, q, k, column, step)
            if out_grad_scores is not None or sink_parts is not None:
                centred = add_product(centred, grad, v, column, step)
        scores, slope = score(products, (*at, columns), visible.positions, options, scoring)
        if needs_mask(key_tiles, column):
            sees = sees_keys(visible.positions, columns, visible.length, batch, visible.own_ids, options, scoring)
            scores = ct.where(sees, scores, NEG_INF)
        weights = weights_of(scores, numbers.base, numbers.log_total, options, scoring)
        if out_weights is not None:
            _store(out_weights, (batch, head, place, column), weights)
        if out_grad_scores is not None:
            _store(out_grad_scores, (batch, head, place, column), weights * slope * centred)
        if sink_parts is not None:
            exact_delta += ct.sum(weights * (centred + numbers.delta), 1, keepdims=True)
    if sink_parts is not None:
        part = sink_gradient(sinks, head, numbers, ct.where(share == 0, own_grad_lse, 0.0) - exact_delta)
        ct.scatter(sink_parts, (batch, slot * shares + share, head), part)


@Kernel
def attention_panel_queries(
    first_block: int,
    tile: ct.Constant[GemmTile],
    grad_scores: ct.Array,
    k: ct.Array,
    kv_lens: ct.Array | None,
    grad_q: ct.Array,
    spans: ct.Array,
    offsets: tuple[Any, ...] | None,
    start: int,
    slots: int,
    scale: float,
    tf32: ct.Constant[bool],
) -> None:
    """`grad_q = scale * dS @ k`. A block owns a tile of queries and of features."""
    heads = ct.int32(grad_q.shape[1])
    rest, column = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(k.shape[3]), tile.n))
    rest, place = divmod(rest, slots)
    batch, head = divmod(rest, heads)
    kv_head, slot = head // (heads // ct.int32(k.shape[1])), start + place
    index, own = find_tile(slot, grad_q, k, offsets, 0, tile.m)
    grad_q, k = cut(grad_q, own.queries), cut(k, own.keys)
    if offsets is not None:  # noqa: SIM102 (this one is decided at compile time)
        if index * tile.m >= grad_q.shape[2]:
            return
    if kv_lens is not None:  # the junk beyond is then loaded as zeros
        k = cut(k, (0, ct.int32(ct.maximum(0, ct.minimum(ct.load(kv_lens, (batch,), ()), ct.int32(k.shape[2]))))))
    first, stop = ct.load(spans, (batch, slot, FIRST), ()), ct.load(spans, (batch, slot, STOP), ())
    steps = tile.m // tile.k  # in a tile of keys
    total = ct.zeros((tile.m, tile.n), ct.float32)
    for step in range(first * steps, ct.minimum(stop * steps, ct.cdiv(ct.int32(k.shape[2]), tile.k))):
        left = _load(grad_scores, (batch, head, place, step), (tile.m, tile.k), tile.latency)
        total = dot(left, _load(k, (batch, kv_head, step, column), (tile.k, tile.n), tile.latency), total, tf32)
    _store(grad_q, (batch, head, index, column), total * scale)


@Kernel
def attention_panel_keys(
    first_block: int,
    tile: ct.Constant[GemmTile],
    panel: ct.Array,
    x: ct.Array,
    totals: ct.Array,
    spans: ct.Array,
    offsets: tuple[Any, ...] | None,
    start: int,
    slots: int,
    tf32: ct.Constant[bool],
) -> None:
    """`totals += panel.T @ x`, over a KV head's query heads: dS and q for the keys, or P and grad for the values."""
    batches, kv_heads = ct.int32(x.shape[0]), ct.int32(totals.shape[1])
    rest, column = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(x.shape[3]), tile.n))
    rest, kv_head = divmod(rest, kv_heads)
    key_slot, batch = divmod(rest, batches)
    index, own = find_tile(key_slot, x, totals, offsets, 1, tile.m)
    x, totals, group = cut(x, own.queries), cut(totals, own.keys), ct.int32(x.shape[1]) // kv_heads

    # The places in the panel that see these keys, as the digits of one number. The loop below then has no branch.
    places, count = ct.int32(0), ct.int32(0)
    for place in ct.static_iter(range(PANEL_SLOTS)):
        first, stop, sequence = tuple(
            ct.gather(spans, (batch, start + place, kind)) for kind in ct.static_iter(range(3))
        )
        sees = ct.int32((place < slots) & (sequence == own.number) & (first <= index) & (index < stop))
        places, count = places + (sees * place << count * _PLACE_BITS), count + sees
    if count == 0:
        return

    steps, at = tile.m // tile.k, (batch, kv_head, index, column)
    first_index, last_row = start - first_slot(own, own.queries, tile.m), (ct.int32(x.shape[2]) - 1) // tile.k
    total = _load(totals, at, (tile.m, tile.n))
    for step in range(group * count * steps):
        rest, part = divmod(step, steps)
        member, digit = divmod(rest, count)
        head, seen_by = kv_head * group + member, (places >> digit * _PLACE_BITS) % PANEL_SLOTS
        left = _load(panel, (batch, head, seen_by * steps + part, index), (tile.k, tile.m), tile.latency)
        row = ct.minimum((first_index + seen_by) * steps + part, last_row)  # past the last query, `left` is zero
        total = dot(left.transpose(), _load(x, (batch, head, row, column), (tile.k, tile.n), tile.latency), total, tf32)
    _store(totals, at, total)


def _load(x: ct.Array, at: tuple[Tile, ...], shape: tuple[int, int], latency: int | None = None) -> Tile:
    return ct.load(x, at, (1, 1, *shape), padding_mode=ZERO, latency=latency).reshape(shape)


def _store(out: ct.Array, at: tuple[Tile, ...], values: Tile) -> None:
    ct.store(out, at, values.astype(out.dtype)[None, None, :, :])


def launch_wide(work: Backward) -> Tensor | None:
    """Returns rows whose sum is the sinks' gradient, if that is wanted."""
    q, k, offsets, options, tf32 = work.q, work.k, work.offsets, work.options, work.scoring.tf32
    (batch, heads, queries, features), (_, kv_heads, keys, value_features) = q.shape, work.v.shape
    gpu = gpu_of(q)
    score_tile, tile = configs.wide_attention_backward(gpu, q.element_size())
    if not (slots := count_slots(queries, offsets, tile.m)):
        return work.sums.new_empty(0)
    key_tiles, key_blocks = cdiv(keys, tile.m), batch * kv_heads * count_slots(keys, offsets, tile.m)
    fitting = (INT32_LIMIT - 1) // (batch * heads * key_tiles * tile.m**2)  # a larger array would rule out TMA
    height = max(1, min(configs.panel_slots(gpu, batch * heads), slots, fitting))
    shares = min(cdiv(_WAVES * score_tile.resident_blocks(gpu), batch * heads * height), key_tiles)

    of_k, of_v, shape = _totals(work.grad_k), _totals(work.grad_v), (batch, heads, height * tile.m, key_tiles * tile.m)
    weights = None if of_v is None else q.new_empty(shape)
    grad_scores = None if of_k is None and work.grad_q is None else q.new_empty(shape)
    sink_parts = work.sums.new_zeros((batch, slots * shares, heads)) if work.wants_sinks else None
    spans = q.new_zeros((batch, cdiv(slots, 16) * 16, 3), dtype=torch.int32)
    operands = (_padded(x, max(features, value_features)) for x in (q, k, work.v, work.grad))
    arrays = (*operands, work.grad_lse, _deltas(work), work.sums, work.sinks, weights, grad_scores, sink_parts)
    settings = (as_argument(options), shares, work.scoring)

    for start in range(0, slots, height):
        count = min(height, slots - start)
        panel, blocks = (spans, offsets, start, count), batch * heads * count
        attention_panel_scores.launch(blocks * shares, score_tile, *arrays, *panel, *settings)
        if work.grad_q is not None:
            product = (grad_scores, k, options.kv_lens, work.grad_q)
            attention_panel_queries.launch(blocks * cdiv(features, tile.n), tile, *product, *panel, options.scale, tf32)
        for scores, x, totals in ((grad_scores, q, of_k), (weights, work.grad, of_v)):
            if totals is not None:
                attention_panel_keys.launch(
                    key_blocks * cdiv(x.shape[3], tile.n), tile, scores, x, totals, *panel, tf32
                )
    if work.grad_k is not None and of_k is not None:
        work.grad_k.copy_(of_k.mul_(options.scale))
    if work.grad_v is not None and of_v is not None:
        work.grad_v.copy_(of_v)
    return None if sink_parts is None else sink_parts.flatten(0, 1)


def _deltas(work: Backward) -> Tensor:
    batch, heads, queries, features = work.out.shape
    deltas, tile = work.sums.new_empty((batch, heads, queries)), configs.deltas(features)
    attention_deltas.launch(batch * heads * cdiv(queries, tile.rows), tile, work.grad, work.out, deltas)
    return deltas


def _totals(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None or gradient.numel() == 0 else torch.zeros_like(gradient, dtype=torch.float32)


def _padded(x: Tensor, features: int) -> Tensor:
    return x if x.shape[3] == features else F.pad(x, (0, features - x.shape[3]))
