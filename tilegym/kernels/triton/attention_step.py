"""All of a decoding step between the q, k, v projections and the output's: norms, RoPE, the cache write and attention.

As in `attention_decode.py`, the query heads of one KV head are the rows of a tile, and several blocks may share that
head's keys. They take its tiles in turn, so their shares stay even at any length, which only the device knows. Tiles
count back from the newest token, and each row finds its own slot, so the end of the ring needs no special case.

The new key and value are not read back from the cache: they start the first block's softmax, and no block waits for the
write.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tilegym.configs.triton import AttentionTile
from tilegym.configs.triton import attention_step as configs
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared import decoding
from tilegym.kernels.shared.decoding import Arguments
from tilegym.kernels.shared.operands import cdiv
from tilegym.kernels.triton.arrays import Array, MaybeArray, Record, Tile, address, fetch, load, store
from tilegym.kernels.triton.attention_decode import MAX_SPLITS, merge_parts
from tilegym.kernels.triton.launch import ChainKernel
from tilegym.kernels.triton.online_softmax import add_sink, share_of
from tilegym.kernels.triton.registration import BACKEND
from tilegym.kernels.triton.tile_math import LOG2_E, NEG_INF, await_inputs, dot, tanh


@ChainKernel
def attention_of_step(
    tile: tl.constexpr,
    q: Array,
    k: Array,
    v: Array,
    k_cache: Array,
    v_cache: Array,
    block_table: MaybeArray,
    positions: Array,
    starts: MaybeArray,
    cos: Array,
    sin: Array,
    q_norm_weight: MaybeArray,
    k_norm_weight: MaybeArray,
    sinks: MaybeArray,
    out: Array,
    out_sums: MaybeArray,
    eps: float,
    offset: float,
    scale: float,
    softcap: float,
    window: int,
    slots: int,
    splits: int,
    pages: int,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    width: tl.constexpr,
    rotary_dim: tl.constexpr,
    interleaved: tl.constexpr,
    page: tl.constexpr,
    tf32: tl.constexpr,
) -> None:
    """With `out_sums`, the two get each block's share, for `attention_merge`. `window` is at most `slots`."""
    split, rest = tl.program_id(0) % splits, tl.program_id(0) // splits
    index, rest = rest % tl.cdiv(group, tile.rows), rest // tl.cdiv(group, tile.rows)
    batch, kv_head = rest // kv_heads, rest % kv_heads

    # The `past` tokens in sight lie just before `slot`, going round the end of the cache.
    position = tl.load(address(positions, (batch,)))
    since_start = position
    if starts is not None:
        since_start = position - tl.maximum(tl.load(address(starts, (batch,))), 0)
    slot = ((position % slots + slots) % slots).to(tl.int32)
    past = tl.maximum(0, tl.minimum(since_start, window - 1)).to(tl.int32)

    new_row, new_slot = _locate(block_table, batch, slot, True, pages, page)
    await_inputs(tile)
    features, members = tl.arange(0, tile.features)[None, :], index * tile.rows + tl.arange(0, tile.rows)[:, None]
    heads, is_feature = kv_head * group + members, features < width
    angles = features // 2 if interleaved else features
    rope = (load(cos, (batch, angles), features < rotary_dim), load(sin, (batch, angles), features < rotary_dim))
    queries = _normed_and_rotated(
        q, (batch, heads), members < group, q_norm_weight, eps, offset, rope, width, rotary_dim, interleaved
    )
    new_key = _normed_and_rotated(
        k, (batch, kv_head), True, k_norm_weight, eps, offset, rope, width, rotary_dim, interleaved
    )
    new_value = fetch(v, (batch, kv_head, features), is_feature)
    store(k_cache, (new_row, kv_head, new_slot, features), new_key, is_feature & (split + index == 0))
    store(v_cache, (new_row, kv_head, new_slot, features), new_value, is_feature & (split + index == 0))

    own_score = _score(tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1), scale, softcap)
    row_max = tl.where(split == 0, own_score, NEG_INF)
    total = tl.where(split == 0, own_score * 0 + 1, 0.0)  # a NaN would not survive the maximum
    weighted = total[:, None] * new_value.to(tl.float32)
    for first in range(split * tile.keys, past, splits * tile.keys):
        ages = first + 1 + tl.arange(0, tile.keys)
        columns = tl.where(ages <= slot, slot - ages, slot - ages + slots)[:, None]
        rows, columns = _locate(block_table, batch, columns, ages[:, None] <= past, pages, page)
        at = (rows, kv_head, columns, features)
        keys = fetch(k_cache, at, (ages[:, None] <= past) & is_feature)
        values = fetch(v_cache, at, (ages[:, None] <= past) & is_feature)
        scores = tl.where(ages[None, :] <= past, _score(dot(queries, keys.T, None, tf32), scale, softcap), NEG_INF)
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        base = tl.where(new_max == NEG_INF, 0.0, new_max)
        weights, decay = tl.exp2((scores - base[:, None]) * LOG2_E), tl.exp2((row_max - base) * LOG2_E)
        row_max, total = new_max, total * decay + tl.sum(weights, 1)
        weighted = dot(weights.to(values.dtype), values, weighted * decay[:, None], tf32)

    row = batch if out_sums is None else batch * MAX_SPLITS + split
    result = weighted * share_of(total)[:, None]
    result = add_sink(result, row_max[:, None], total[:, None], sinks, tl.where(members < group, heads, 0))[0]
    store(out, (row, heads, 0, features), result, (members < group) & is_feature)
    if out_sums is not None:
        store(out_sums, (row, heads, 0, 0), row_max[:, None], members < group)
        store(out_sums, (row, heads, 1, 0), total[:, None], members < group)


@triton.jit
def _score(products: Tile, scale: Tile, softcap: Tile) -> Tile:
    return products * scale if softcap is None else tanh(products * (scale / softcap), True) * softcap


@triton.jit
def _locate(block_table: MaybeArray, batch: Tile, slots: Tile, mask: Tile, pages: Tile, page: tl.constexpr) -> Record:
    """A row's slots as places on the cache's first and third axes."""
    rows = batch
    if block_table is not None:
        rows = tl.minimum(tl.maximum(fetch(block_table, (batch, slots // page), mask), 0), pages - 1)
        slots = slots % page
    return rows, slots


@triton.jit
def _normed_and_rotated(
    x: Array,
    at: Record,
    is_head: Tile,
    gains: MaybeArray,
    eps: Tile,
    offset: Tile,
    rope: Record,
    width: tl.constexpr,
    rotary_dim: tl.constexpr,
    interleaved: tl.constexpr,
) -> Tile:
    """Heads of `x` after their RMSNorm and RoPE. A feature's partner is loaded and not shuffled."""
    features = tl.arange(0, rope[0].shape[1])[None, :]
    is_feature, is_rotary = features < width, features < rotary_dim
    is_first = features % 2 == 0 if interleaved else features < rotary_dim // 2
    distance: tl.constexpr = 1 if interleaved else rotary_dim // 2
    partners = tl.where(is_first, features + distance, features - distance)
    own = load(x, (at[0], at[1], features), is_feature & is_head)
    other = load(x, (at[0], at[1], partners), is_rotary & is_head)
    if gains is not None:
        scale = tl.where(is_head, tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / width + eps), 0.0)
        own *= scale * (load(gains, (features,), is_feature) + offset)
        other *= scale * (load(gains, (partners,), is_rotary) + offset)
    rotated = own * rope[0] + tl.where(is_first, -other, other) * rope[1]
    return tl.where(is_rotary, rotated, own).to(x.start.dtype.element_ty)


def _launch(blocks: int, tile: AttentionTile, arrays: Arguments, numbers: Arguments, constants: Arguments) -> None:
    heads, (pages, kv_heads, _, _) = arrays[0].shape[1], arrays[3].shape
    attention_of_step.launch(blocks, tile, *arrays, *numbers, pages, kv_heads, heads // kv_heads, *constants)


def _plan(q: Tensor, k_cache: Tensor, *_: Any) -> tuple[AttentionTile, int]:
    (batch, heads, width), kv_heads, gpu = q.shape, k_cache.shape[1], gpu_of(q)
    tile = configs.attention_step(gpu, batch * kv_heads, width, q.element_size())
    return tile, tile.resident_blocks(gpu) // (batch * kv_heads * cdiv(heads // kv_heads, tile.rows))


def _merge(*arguments: Any) -> None:
    merge_parts(*arguments[:-1])  # its tile holds the most splits that any call has


decoding.register_step(BACKEND, _plan, _launch, _merge)
