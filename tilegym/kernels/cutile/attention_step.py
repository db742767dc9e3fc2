"""All of a decoding step between the q, k, v projections and the output's: norms, RoPE, the cache write and attention.

As in `attention_decode.py`, a block takes all query heads of one KV head, and several blocks may share that head's
keys. They take its tiles in turn, so their shares stay even at any length, which only the device knows.

Most sequences are a few tiles long, so the time goes to waiting, and only other blocks can fill it. To make a block
small, scores and sums are transposed: the keys take the tensor cores' long side, and eight query heads the short one.
Four such blocks fit a multiprocessor.

The new key and value are not read back from the cache: they start the first block's softmax, and no block waits for the
write. Loading a first tile of the cache before the projections are done made the step slower. Pages are read as runs,
by TMA (see `pages.py`): `ct.gather` takes three times as long, and a `ct.load` for each page a quarter longer.
"""

from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym.configs.cutile import attention_step as configs
from tilegym.configs.cutile.paged import PagedTile
from tilegym.kernels.cutile.attention_decode import merge_parts
from tilegym.kernels.cutile.compiling import AlignedTableVariant
from tilegym.kernels.cutile.launch import ChainKernel
from tilegym.kernels.cutile.online_softmax import add_sink, weigh
from tilegym.kernels.cutile.pages import as_runs, is_aligned, load_runs, run_length
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.scores import NEG_INF, load_head
from tilegym.kernels.cutile.tile_math import ZERO, Tile, await_inputs, divide, dot
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.constants import LOG2_E
from tilegym.kernels.shared.decoding import MAX_SPLITS, Arguments, register_step
from tilegym.kernels.shared.operands import cdiv


class _TableKernel(ChainKernel):
    variant_type = AlignedTableVariant


@_TableKernel
def attention_of_step(
    first_block: int,
    tile: ct.Constant[PagedTile],
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    k_cache: ct.Array,
    v_cache: ct.Array,
    block_table: ct.Array | None,
    positions: ct.Array,
    starts: ct.Array | None,
    cos: ct.Array,
    sin: ct.Array,
    q_norm_weight: ct.Array | None,
    k_norm_weight: ct.Array | None,
    sinks: ct.Array | None,
    out: ct.Array,
    out_sums: ct.Array | None,
    k_runs: tuple[Any, ...],
    v_runs: tuple[Any, ...],
    eps: float,
    offset: float,
    scale: float,
    softcap: float | None,
    window: int,
    slots: int,
    splits: int,
    width: ct.Constant[int],
    rotary_dim: ct.Constant[int],
    interleaved: ct.Constant[bool],
    page: ct.Constant[int | None],
    tf32: ct.Constant[bool],
) -> None:
    """With `out_sums`, the two get each block's share, for `attention_merge`. `window` is at most `slots`.

    The caches are written as themselves, and read through `k_runs` and `v_runs`: an array, and its two `Steps`.
    """
    kv_heads = ct.int32(k_cache.shape[1])
    group = ct.int32(q.shape[1]) // kv_heads
    rest, split = divmod(first_block + ct.bid(0), splits)
    rest, index = divmod(rest, ct.cdiv(group, tile.rows))
    batch, kv_head = divmod(rest, kv_heads)

    # The `past` tokens in sight lie just before `slot`, going round the end of the cache.
    position = ct.load(positions, (batch,), ())
    since_start = position if starts is None else position - ct.maximum(ct.load(starts, (batch,), ()), 0)
    slot, past = ct.int32(position % slots), ct.int32(ct.maximum(0, ct.minimum(since_start, window - 1)))
    all_tiles, first_tile = ct.cdiv(slots, tile.keys), (slot - past) % slots // tile.keys
    tiles = ct.minimum(ct.cdiv(slot, tile.keys) - first_tile + ct.where(past > slot, all_tiles, 0), all_tiles)

    def find_pages(slots: Tile) -> Tile:
        return ct.minimum(ct.maximum(ct.gather(block_table, (batch, slots // page)), 0), k_cache.shape[0] - 1)

    def load(cache: tuple[Any, ...], number: Tile) -> Tile:
        runs, page_step, run_step = cache
        if block_table is None:
            return load_head(runs, (batch, kv_head, number), (tile.keys, tile.features), tile.latency)
        run = run_length(tile)
        count = tile.keys // run
        if tile.starts_early and run == page and block_table.dtype == ct.int32:
            # A chain's table is trusted. Left as they are, its entries are loaded ahead, beside q.
            pages = ct.load(block_table, (batch, number), (1, count), padding_mode=ZERO, latency=tile.latency)
            return load_runs(runs, pages.reshape((count,)), kv_head, tile.features, tile)
        firsts = number * tile.keys + ct.arange(count, dtype=ct.int32) * run
        numbers = find_pages(firsts) * page_step + firsts % page // run * run_step
        return load_runs(runs, numbers, kv_head, tile.features, tile)

    new_row, new_slot = (batch, slot) if block_table is None else (find_pages(slot), slot % page)
    await_inputs(tile)

    # Every head reads its own copy of what they share: one row for all would be loaded element by element.
    features = ct.arange(tile.features, dtype=ct.int32)[None, :]
    members = index * tile.rows + ct.arange(tile.rows, dtype=ct.int32)[:, None]
    heads, copies = kv_head * group + members, ct.where(members < group, batch, -1)  # gather and scatter skip -1
    angles = (copies, ct.where(features < rotary_dim, features // 2, -1) if interleaved else features)
    rope = (ct.gather(cos, angles, padding_value=1), ct.gather(sin, angles), rotary_dim, interleaved)
    queries = _normed_and_rotated(q, (copies, heads), q_norm_weight, eps, offset, rope, width)
    new_key = _normed_and_rotated(k, (copies, kv_head), k_norm_weight, eps, offset, rope, width)
    new_value = ct.gather(v, (copies, kv_head, features))
    new_place = (new_row, ct.where(members + split == 0, kv_head, -1), new_slot, features)
    ct.scatter(k_cache, new_place, new_key)
    ct.scatter(v_cache, new_place, new_value)

    def sees(columns: Tile) -> Tile:
        return (ct.where(columns < slot, slot, slot + slots) - columns <= past) & (columns < slots)

    def score(products: Tile) -> Tile:
        if softcap is None:
            return products * scale
        exactness = ct.RoundingMode.FULL if q.dtype == ct.float32 else ct.RoundingMode.APPROX
        return ct.tanh(products * (scale / softcap), rounding_mode=exactness) * softcap

    own_score = score(ct.sum(queries.astype(ct.float32) * new_key, 1, keepdims=True))
    row_max = ct.where(split == 0, own_score, NEG_INF)
    total = ct.where(split == 0, own_score * 0 + 1, 0.0)  # a NaN would not survive the maximum
    row_max, total, weighted = row_max.transpose(), total.transpose(), (total * new_value).transpose()
    for step in range(split, tiles, splits):
        number = ct.where(first_tile + step < all_tiles, first_tile + step, first_tile + step - all_tiles)
        keys, values = load(k_runs, number), load(v_runs, number)
        is_seen = sees(number * tile.keys + ct.arange(tile.keys, dtype=ct.int32)[:, None])
        values = ct.where(is_seen, values, ct.zeros(values.shape, values.dtype))  # the others may be NaN
        products = dot(keys, queries.transpose(), ct.zeros((tile.keys, tile.rows), ct.float32), tf32)
        row_max, weights, decay = weigh(ct.where(is_seen, score(products), NEG_INF), row_max, LOG2_E, False, 0)
        total = total * decay + ct.sum(weights, 0, keepdims=True)
        weighted = dot(values.transpose(), weights.astype(values.dtype), weighted * decay, tf32)

    result = (weighted * ct.where(total == 0, 0.0, divide(1.0, total))).transpose()
    row_max, total = row_max.transpose(), total.transpose()
    if sinks is not None:
        result, row_max, total = add_sink(result, row_max, total, ct.gather(sinks, heads).astype(ct.float32))
    rows = copies if out_sums is None else ct.where(members < group, batch * MAX_SPLITS + split, -1)
    ct.scatter(out, (rows, heads, 0, features), result.astype(out.dtype))
    if out_sums is not None:
        ct.scatter(out_sums, (rows, heads, 0, 0), row_max)
        ct.scatter(out_sums, (rows, heads, 1, 0), total)


def _normed_and_rotated(
    x: ct.Array, at: tuple[Tile, Tile], gains: ct.Array | None, eps: float, offset: float, rope: Tile, width: int
) -> Tile:
    """Heads of `x` after their RMSNorm and RoPE. A feature's partner is loaded and not shuffled."""
    cos, sin, rotary_dim, interleaved = rope
    features = ct.arange(cos.shape[1], dtype=ct.int32)[None, :]
    is_first = features < rotary_dim // 2

    def read(shift: Tile, mask: Tile) -> Tile:
        return ct.gather(x, (*at, features + shift), mask=mask).astype(ct.float32)

    def scaled(shift: Tile, mask: Tile) -> Tile:
        gain = 1.0 if gains is None else ct.gather(gains, features + shift).astype(ct.float32) + offset
        return read(shift, mask) * gain

    if interleaved:
        is_even = features % 2 == 0
        partners = scaled(ct.where(is_even, 1, -1), features < rotary_dim) * ct.where(is_even, -1.0, 1.0)
    else:
        partners = scaled(-(rotary_dim // 2), features < rotary_dim) - scaled(rotary_dim // 2, is_first)  # one is 0
    rotated = scaled(0, True) * cos + partners * sin
    if gains is not None:
        values = read(0, True)
        rotated *= ct.rsqrt(ct.sum(values * values, 1, keepdims=True) * (1 / width) + eps)
    return rotated.astype(x.dtype)


def _plan(q: Tensor, k_cache: Tensor, v_cache: Tensor, is_paged: bool, window: int) -> tuple[PagedTile, int]:
    (batch, heads, width), (_, kv_heads, page, _), gpu = q.shape, k_cache.shape, gpu_of(q)
    pages = (page & -page, is_aligned(k_cache) and is_aligned(v_cache)) if is_paged else (None, True)
    tile = configs.attention_step(gpu, batch * kv_heads, heads // kv_heads, width, q.element_size(), *pages)
    blocks = batch * kv_heads * cdiv(heads // kv_heads, tile.rows)
    return tile, configs.step_splits(gpu, tile, blocks, window if is_paged else None)


def _launch(blocks: int, tile: PagedTile, arrays: Arguments, numbers: Arguments, constants: Arguments) -> None:
    def runs(cache: Tensor) -> Arguments:
        if block_table is None:
            return cache, 0, 0
        array, steps = as_runs(cache.transpose(1, 2), run_length(tile))
        return array, *steps

    k_cache, v_cache, block_table = arrays[3:6]
    attention_of_step.launch(blocks, tile, *arrays, runs(k_cache), runs(v_cache), *numbers, *constants)


register_step(BACKEND, _plan, _launch, merge_parts)
