"""What the kernels of the chunked recurrences share: which chunk a block has, its decays, and its scratch memory.

A *slot* is one chunk of one head. Slots are numbered by batch row, then chunk, then head, so that heads with the same
keys are neighbours, and each scratch array has one entry per slot. Tokens come as `[B,H,T,D]` views.
"""

from dataclasses import dataclass

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs.cutile.chunk_scan import ChunkTile
from tilegym.kernels.cutile.tile_math import ZERO, Tile, dot, exp2
from tilegym.kernels.shared.constants import LOG2_E
from tilegym.kernels.shared.operands import cdiv, suits_tma

# The rows of a slot's `scales`, each with a number per token. `chunk_scan.py` says what they multiply.
READ, WRITE, KEEP, RECALL, RATE = range(5)  # the last is beta, for the delta rule's gradients

FORGOTTEN = -128.0  # the log of a decay that is 0 in fp32


@dataclass(frozen=True)
class Chunk:
    slot: Tile
    batch: Tile
    head: Tile
    index: Tile


@dataclass(frozen=True)
class Decays:
    """How much is left of the state, or of a token's write to it. None is the inverse of a decay, which overflows."""

    from_start: Tile  # of the chunk, until each token
    to_end: Tile  # from each token
    whole: Tile
    between: Tile  # until the token of the row, from that of the column; 0 above the diagonal


def find_chunk(slot: Tile, x: ct.Array, tokens: int) -> Chunk:
    row, head = divmod(slot, ct.int32(x.shape[1]))
    batch, index = divmod(row, ct.cdiv(ct.int32(x.shape[2]), tokens))
    return Chunk(slot, batch, head, index)


def places(tokens: int) -> tuple[Tile, Tile]:
    """A token's place in its chunk, as a column and as a row."""
    place = ct.arange(tokens, dtype=ct.int32)
    return place[:, None], place[None, :]


def token_index(chunk: Chunk, tokens: int) -> tuple[Tile, Tile, Tile]:
    """The chunk's elements in a `[B,H,T]` array. Past the end they read as 0, which leaves a state as it is."""
    return chunk.batch, chunk.head, chunk.index * tokens + ct.arange(tokens, dtype=ct.int32)


def load_keys(keys: ct.Array, heads: Tile, chunk: Chunk, tile: ChunkTile) -> Tile:
    """The chunk's keys or queries, which several of the `heads` may share."""
    at = (chunk.batch, ct.int32(chunk.head // (heads // keys.shape[1])), chunk.index, 0)
    return load_tile(keys, at, (tile.tokens, tile.features), tile.latency)


def load_tile(x: ct.Array, at: tuple[Tile, ...], shape: tuple[int, int], latency: int | None = None) -> Tile:
    """A tile of the last two axes."""
    return ct.load(x, at, _with_rank(shape, x.ndim), padding_mode=ZERO, latency=latency).reshape(shape)


def store_tile(out: ct.Array, at: tuple[Tile, ...], values: Tile) -> None:
    ct.store(out, at, values.astype(out.dtype).reshape(_with_rank(values.shape, out.ndim)))


def _with_rank(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (1, 1, *shape)[4 - rank :]


def load_row(rows: ct.Array, slot: Tile, row: Tile, tokens: int, delay: int = 0) -> Tile:
    """From a scratch array with several rows per slot, each a number per token. `delay` zeros are shifted in."""
    return ct.gather(rows, (slot, row, ct.arange(tokens, dtype=ct.int32) - delay))


def store_row(rows: ct.Array, slot: Tile, row: Tile, values: Tile) -> None:
    ct.scatter(rows, (slot, row, ct.arange(values.shape[0], dtype=ct.int32)), values)


def times(a: Tile, b: Tile, tf32: bool) -> Tile:
    return dot(a, b, ct.zeros((a.shape[0], b.shape[1]), ct.float32), tf32)


def decays_of(logs: Tile, is_exact: bool) -> Decays:
    """Each is the exponential of a difference of running sums, which cancel.

    Their size is bounded by cutting off each step at `FORGOTTEN`. That is enough for 16 bits; fp32 needs float64 sums.
    """
    size = logs.shape[0]
    rows, columns = places(size)
    logs = ct.where(logs < FORGOTTEN, FORGOTTEN, logs).astype(ct.float64 if is_exact else ct.float32)
    sums = ct.sum(ct.where(columns <= rows, logs[None, :] * LOG2_E, 0.0), 1)  # `ct.cumsum` fails tileiras 13.5.37 here
    total = ct.extract(sums, (size - 1,), (1,))

    def power(exponent: Tile) -> Tile:
        return exp2(exponent.astype(ct.float32))

    between = ct.where(rows >= columns, power(sums[:, None] - sums[None, :]), 0.0)
    return Decays(power(sums), power(total - sums), power(total), between)


def store_scales(scales: ct.Array, slot: Tile, decays: Decays, of_queries: Tile, of_keys: Tile) -> None:
    """For queries and keys that are still to be multiplied by these numbers."""
    store_row(scales, slot, READ, decays.from_start * of_queries)
    store_row(scales, slot, WRITE, decays.to_end * of_keys)
    store_row(scales, slot, KEEP, decays.whole)


def by_head(*tensors: Tensor) -> list[Tensor]:
    """`[B,T,H,D]` as `[B,H,T,D]` that TMA can load, copied if need be."""
    return [(x if x.stride(3) == 1 and suits_tma(x) else x.contiguous()).transpose(1, 2) for x in tensors]


def count_slots(x: Tensor, tile: ChunkTile) -> int:
    return x.shape[0] * x.shape[1] * cdiv(x.shape[2], tile.tokens)


def per_slot(x: Tensor, tile: ChunkTile, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Scratch memory. Its rounded size keeps a length from changing what the compiler specialises on."""
    return x.new_empty((cdiv(count_slots(x, tile), 16) * 16, *shape), dtype=dtype)


def allocate_mixes(x: Tensor, tile: ChunkTile, last_row: int = RECALL) -> tuple[Tensor, Tensor]:
    """Each slot's mix and its scales."""
    scales = per_slot(x, tile, last_row + 1, tile.tokens, dtype=torch.float32)
    return per_slot(x, tile, tile.tokens, tile.tokens), scales
