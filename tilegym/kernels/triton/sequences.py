"""Which tokens a block works among: one row of a batch, or one of several packed sequences."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilegym.kernels.triton.arrays import Array, Record, Tile, Tiled, address, fetch_tile, store_tile


class Run(NamedTuple):
    """Tokens that lie side by side. Everywhere else, tokens are numbered from the start of their run."""

    batch: Any
    first: Any
    count: Any


@triton.jit
def fetch_head(
    x: Tiled, run: Run, head: Tile, start: Tile, features: tl.constexpr, rows: tl.constexpr, width: tl.constexpr
) -> Tile:
    """`rows` tokens of one head, and 0 past the run's end."""
    return fetch_tile(x, (run.batch, head), (run.first + start, 0), (run.first + run.count, features), rows, width)


@triton.jit
def store_head(out: Array, run: Run, head: Tile, start: Tile, features: tl.constexpr, values: Tile) -> None:
    store_tile(out, (run.batch, head), (run.first + start, 0), (run.first + run.count, features), values)


@triton.jit
def find_query_tile(
    offsets: Record, sizes: Record, kv_heads: tl.constexpr, group: tl.constexpr, rows: tl.constexpr
) -> Record:
    """A block's head, first query, and runs of queries and of keys. `sizes` counts queries, keys and sequences.

    The heads that share a KV head are neighbours in the grid, so they find its tiles in the L2 cache. The last queries
    go first: under a causal mask they take longest, and the short tiles then fill the gaps at the end.
    """
    slots = tl.cdiv(sizes[0], rows) if offsets is None else sizes[0] // rows + sizes[2]
    member, rest = tl.program_id(0) % group, tl.program_id(0) // group
    slot, rest = slots - 1 - rest % slots, rest // slots
    start, queries, keys = find_tile(slot, rest // kv_heads, offsets, sizes, 0, rows)
    return rest % kv_heads * group + member, start, queries, keys


@triton.jit
def find_tile(
    slot: Tile, batch: Tile, offsets: Record, sizes: Record, side: tl.constexpr, size: tl.constexpr
) -> Record:
    """Where the tile of queries (`side` 0) or keys (1) in a slot starts, and the two runs. See `count_slots`.

    For a spare slot it starts past its run's end.
    """
    if offsets is None:
        start, queries, keys = slot * size, Run(batch, 0, sizes[0]), Run(batch, 0, sizes[1])
    else:
        low, high = 0, sizes[2]
        while high - low > 1:
            middle = (low + high) // 2
            is_later = _offset(offsets[side], middle, sizes[side]) // size + middle > slot
            low, high = tl.where(is_later, low, middle), tl.where(is_later, middle, high)
        queries, keys = _packed_run(offsets[0], low, sizes[0]), _packed_run(offsets[1], low, sizes[1])
        index = slot - low - (keys.first if side else queries.first) // size
        start = tl.where(index < 0, sizes[side], index * size)
    return start, queries, keys


@triton.jit
def _packed_run(offsets: Array, number: Tile, tokens: Tile) -> Run:
    first = _offset(offsets, number, tokens)
    return Run(0, first, tl.maximum(_offset(offsets, number + 1, tokens) - first, 0))


@triton.jit
def _offset(offsets: Array, number: Tile, tokens: Tile) -> Tile:
    """Clamped, so that bad offsets lead nowhere outside the arrays."""
    return tl.minimum(tl.maximum(tl.load(address(offsets, (number,))), 0), tokens).to(tl.int32)
