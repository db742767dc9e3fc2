"""Packed sequences. A block finds its sequence and cuts the arrays down to it; the kernel then sees a batch of one.

The grid has a slot for every tile that there might be; `count_slots` says which belong to which sequence.
"""

from dataclasses import dataclass
from typing import Any

import cuda.tile as ct

from tilegym.kernels.cutile.tile_math import Tile


@dataclass(frozen=True)
class Sequence:
    """The `(start, stop)` of its queries and of its keys, which are None unless the tokens are packed."""

    number: Tile
    queries: Any
    keys: Any


def first_slot(sequence: Sequence, span: Any, size: int) -> Tile:
    return 0 if span is None else span[0] // size + sequence.number


def find_query_tile(
    block: Tile, q: ct.Array, k: ct.Array, offsets: Any, kv_heads: int, group: int, size: int
) -> tuple[Tile, Tile, Tile, Tile, Sequence]:
    """A block's batch, KV head, head, tile within its sequence, and sequence. The last queries go first."""
    tokens = ct.int32(q.shape[2])
    slots = ct.cdiv(tokens, size) if offsets is None else tokens // size + ct.int32(offsets[0].shape[0]) - 1
    rest, member = divmod(block, group)
    rest, from_end = divmod(rest, slots)
    batch, kv_head = divmod(rest, kv_heads)
    index, sequence = find_tile(slots - 1 - from_end, q, k, offsets, 0, size)
    return batch, kv_head, kv_head * group + member, index, sequence


def find_tile(slot: Tile, q: ct.Array, k: ct.Array, offsets: Any, side: int, size: int) -> tuple[Tile, Sequence]:
    """The tile of queries (`side` 0) or keys (1) in a slot. For a spare slot it lies past its sequence's end."""
    if offsets is None:
        return slot, Sequence(0, None, None)
    tokens = (ct.int32(q.shape[2]), ct.int32(k.shape[2]))

    def offset(which: int, number: Tile) -> Tile:  # clamped, so that bad offsets lead nowhere outside the arrays
        return ct.int32(ct.minimum(ct.maximum(ct.gather(offsets[which], number), 0), tokens[which]))

    low, high = ct.int32(0), ct.int32(offsets[0].shape[0]) - 1
    while high - low > 1:
        middle = (low + high) // 2
        is_later = offset(side, middle) // size + middle > slot
        low, high = ct.where(is_later, low, middle), ct.where(is_later, middle, high)

    def span(which: int) -> tuple[Tile, Tile]:
        start = offset(which, low)
        return start, ct.maximum(start, offset(which, low + 1))

    sequence = Sequence(low, span(0), span(1))
    index = slot - first_slot(sequence, sequence.keys if side else sequence.queries, size)
    return ct.where(index < 0, tokens[side] // size + 1, index), sequence


def cut(x: ct.Array, span: Any, axis: int = 2) -> ct.Array:
    if span is None:
        return x
    start = ct.minimum(span[0], ct.int32(x.shape[axis]) - 1)  # even an empty slice has to start inside
    return x.slice(axis, start, start + span[1] - span[0])
