"""The gated delta rule, by chunks and token by token.

Within a chunk each token's update depends on those before it, through the overlaps of their keys. That is a triangular
system which does not involve the state, so one block per chunk and head inverts it, all in parallel, and
`chunk_scan.py` then walks the chunks. The norms of queries and keys become scales, and neither is written again.
A packed document is no more than a token whose decay leaves nothing, so it may start anywhere in a chunk.

Token by token, as in decoding, the cost is to read and write the state. Its columns do not meet, so a block owns a
narrow band of them, and holds it in registers over all the tokens.
"""

from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import delta_rule as configs
from tilegym.configs.cutile.chunk_scan import ChunkTile, chunk_mixes
from tilegym.kernels.cutile.chunk_scan import launch_scan, too_wide
from tilegym.kernels.cutile.chunks import (
    FORGOTTEN,
    RATE,
    RECALL,
    Chunk,
    Decays,
    allocate_mixes,
    by_head,
    count_slots,
    decays_of,
    find_chunk,
    load_keys,
    per_slot,
    places,
    store_row,
    store_scales,
    store_tile,
    times,
    token_index,
)
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.tile_math import Tile, dot, load_rows, store_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.constants import L2_NORM_EPS
from tilegym.kernels.shared.operands import cdiv, uses_tf32


@Kernel
def delta_rule_mixes(
    first_block: int,
    tile: ct.Constant[ChunkTile],
    q: ct.Array,
    k: ct.Array,
    g: ct.Array,
    beta: ct.Array,
    seq_idx: ct.Array | None,
    out_mixes: ct.Array,
    out_scales: ct.Array,
    out_solvers: ct.Array,
    out_inverses: ct.Array | None,
    scale: float,
    normalizes: ct.Constant[bool],
    tf32: ct.Constant[bool],
) -> None:
    """A solver is an inverse with beta in its columns. The gradients need both, as beta may be 0."""
    chunk = find_chunk(first_block + ct.bid(0), g, tile.tokens)
    at, own = token_index(chunk, tile.tokens), (chunk.slot, 0, 0)
    queries, keys = load_keys(q, g.shape[1], chunk, tile), load_keys(k, g.shape[1], chunk, tile)
    rates = ct.gather(beta, at).astype(ct.float32)
    decays = load_decays(g, seq_idx, chunk, tile, q.dtype == ct.float32)
    of_queries, of_keys = inverse_norms(queries, 1, normalizes) * scale, inverse_norms(keys, 1, normalizes)
    store_scales(out_scales, chunk.slot, decays, of_queries, of_keys)
    store_row(out_scales, chunk.slot, RECALL, decays.from_start * of_keys)

    weights = decays.between * of_keys[None, :]
    store_tile(out_mixes, own, times(queries, keys.transpose(), tf32) * weights * of_queries[:, None])
    overlaps = times(keys, keys.transpose(), tf32) * weights * (rates * of_keys)[:, None]
    inverse = _invert(overlaps, k.dtype, tf32)
    store_tile(out_solvers, own, inverse * rates[None, :])
    if out_inverses is not None:
        store_tile(out_inverses, own, inverse)
        store_row(out_scales, chunk.slot, RATE, rates)


def load_decays(g: ct.Array, seq_idx: ct.Array | None, chunk: Chunk, tile: ChunkTile, is_exact: bool) -> Decays:
    batch, head, tokens = token_index(chunk, tile.tokens)
    logs = ct.gather(g, (batch, head, tokens)).astype(ct.float32)
    if seq_idx is not None:
        starts = ct.gather(seq_idx, (batch, tokens)) != ct.gather(seq_idx, (batch, tokens - 1))
        logs = ct.where(starts & (tokens < g.shape[2]), FORGOTTEN, logs)
    return decays_of(logs, is_exact)


def _invert(lower: Tile, dtype: Any, tf32: bool) -> Tile:
    """The inverse of the identity plus what lies below `lower`'s diagonal.

    Given the inverses X and Y of two neighbouring blocks on the diagonal, and C in the corner between them, the block
    of twice the size has -Y C X in that corner. Two products do that for all blocks at once. Unlike a power series,
    this forms nothing that is larger than the inverse's own entries.
    """
    rows, columns = places(lower.shape[0])
    negated = ct.where(rows > columns, -lower, 0.0).astype(dtype)
    nothing = ct.zeros(lower.shape, dtype)

    def corners(level: int) -> Tile:
        return ct.where((rows ^ columns) >> level == 1, negated, nothing)

    inverse = ct.where(rows == columns, 1.0, corners(0).astype(ct.float32))
    for level in ct.static_iter(range(1, 6)):
        if 1 << level < lower.shape[0]:
            known = inverse.astype(dtype)
            inverse = dot(times(known, corners(level), tf32).astype(dtype), known, inverse, tf32)
    return inverse


def inverse_norms(x: Tile, axis: int, normalizes: bool) -> Tile:
    if not normalizes:
        return ct.full((x.shape[1 - axis],), 1.0, ct.float32)
    wide = x.astype(ct.float32)
    return ct.rsqrt(ct.sum(wide * wide, axis) + L2_NORM_EPS)


@Kernel
def delta_rule_steps(
    first_block: int,
    tile: ct.Constant[RowTile],
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    g: ct.Array,
    beta: ct.Array,
    initial: ct.Array | None,
    out: ct.Array,
    out_final: ct.Array,
    scale: float,
    normalizes: ct.Constant[bool],
) -> None:
    heads = ct.int32(v.shape[2])
    rest, part = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(v.shape[3]), tile.columns))
    batch, head = divmod(rest, heads)
    key_head, own = head // (heads // ct.int32(k.shape[2])), (batch, head, 0, part)
    features = ct.arange(tile.rows, dtype=ct.int32)[:, None]
    columns = part * tile.columns + ct.arange(tile.columns, dtype=ct.int32)[None, :]
    state = ct.zeros((tile.rows, tile.columns), ct.float32) if initial is None else load_rows(initial, own, tile)
    for token in range(ct.int32(v.shape[1])):
        at = (batch, token, head)
        query = ct.gather(q, (batch, token, key_head, features)).astype(ct.float32)
        key = ct.gather(k, (batch, token, key_head, features)).astype(ct.float32)
        value, rate = ct.gather(v, (*at, columns)).astype(ct.float32), ct.gather(beta, at).astype(ct.float32)
        state *= ct.exp(ct.gather(g, at).astype(ct.float32))
        recalled = ct.sum(key * state, 0, keepdims=True)  # before the norms, or the state's load would wait for them
        of_query, of_key = inverse_norms(query, 0, normalizes) * scale, inverse_norms(key, 0, normalizes)
        state += key * (rate * of_key * (value - recalled * of_key))
        ct.scatter(out, (*at, columns), (ct.sum(query * state, 0, keepdims=True) * of_query).astype(out.dtype))
    store_rows(out_final, own, state)


def _declines(query: Tensor, *_: Any, **__: Any) -> str | None:
    return too_wide(query)


def _allocate(key: Tensor, value: Tensor, initial_state: Tensor | None) -> tuple[Tensor, Tensor]:
    """The result and the final state. With no tokens they are complete."""
    batch, tokens, heads, width = value.shape
    final = value.new_empty((batch, heads, key.shape[3], width), dtype=torch.float32)
    if tokens == 0:
        final = final.zero_() if initial_state is None else final.copy_(initial_state)
    return value.new_empty(value.shape), final


@BACKEND.implements("chunk_gated_delta_rule", declines=_declines)
def chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int,
    initial_state: Tensor | None,
    output_final_state: bool,
    normalizes: bool,
    *,
    seq_idx: Tensor | None,
) -> tuple[Tensor, Tensor]:
    out, final = _allocate(key, value, initial_state)
    if out.numel():
        q, k, v = by_head(query, key, value)
        tile = chunk_mixes(gpu_of(q), k.shape[3], k.element_size(), True)
        mixes, scales = allocate_mixes(v, tile)
        solvers = per_slot(v, tile, tile.tokens, tile.tokens)
        arrays = (q, k, g.mT, beta.mT, seq_idx, mixes, scales, solvers, None)
        delta_rule_mixes.launch(count_slots(v, tile), tile, *arrays, k.shape[3] ** -0.5, normalizes, uses_tf32(q))
        initial = None if initial_state is None else initial_state.mT
        launch_scan(q, k, v, mixes, scales, initial, solvers=solvers, out=out, final=final.mT)
    return out, final


@BACKEND.implements("recurrent_gated_delta_rule", declines=_declines)
def recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    output_final_state: bool,
    normalizes: bool,
) -> tuple[Tensor, Tensor]:
    out, final = _allocate(key, value, initial_state)
    if out.numel():
        batch, heads, features, width = final.shape
        tile = configs.delta_rule_steps(gpu_of(query), batch * heads, features)
        arrays = (query, key, value, g, beta, initial_state, out, final)
        delta_rule_steps.launch(batch * heads * cdiv(width, tile.columns), tile, *arrays, features**-0.5, normalizes)
    return out, final
