"""The gated delta rule's gradients. Nothing is kept from the forward pass.

1. A block per chunk and head makes the mix and the solver again.
2. `chunk_scan.py` runs forwards for the state S with which each chunk begins, and for its updates U.
3. A like scan runs backwards for dS, the gradient of the state with which each chunk ends. In that file's terms, with
   `solver = inverse * beta`:

       Z  = inverse^T @ (mix^T @ dO + WRITE * K @ dS)
       dV = beta * Z
       dS = KEEP * dS + Q^T @ (READ * dO) - K^T @ (RECALL * dV)

4. The rest is parallel again, with a block per chunk and head. One kernel makes the gradients of the chunk's squares:
   `dO @ U^T` for the mix, and `-Z @ U^T` for the system that U solves, so the inverse needs none of its own. The next
   makes those of the queries, and the last those of the keys, g and beta. As one kernel, they spill.

As for Mamba2, a decay's gradient is the sum over just the paths that it weighs on, since the shorter way cancels to
noise under a strong decay. That also makes it exactly 0 where a document starts.
"""

from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym._layout import empty_if
from tilegym.configs.cutile import delta_rule as configs
from tilegym.configs.cutile.chunk_scan import ChunkTile, chunk_mixes
from tilegym.kernels.cutile.chunk_scan import launch_scan
from tilegym.kernels.cutile.chunks import (
    KEEP,
    RATE,
    READ,
    RECALL,
    WRITE,
    Chunk,
    allocate_mixes,
    by_head,
    count_slots,
    find_chunk,
    load_keys,
    load_row,
    load_tile,
    per_slot,
    places,
    store_row,
    store_tile,
    times,
    token_index,
)
from tilegym.kernels.cutile.delta_rule import delta_rule_mixes, inverse_norms, load_decays
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.tile_math import Tile, dot
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.operands import cdiv, uses_tf32

# The rows of a slot's `terms`: the inverse norms, and the gradients of g and beta that come from within the chunk.
OF_QUERIES, OF_KEYS, OF_DECAY, OF_RATE = range(4)


@Kernel
def delta_rule_scan_back(
    first_block: int,
    tile: ct.Constant[ChunkTile],
    q: ct.Array,
    k: ct.Array,
    grad_out: ct.Array,
    mixes: ct.Array,
    scales: ct.Array,
    inverses: ct.Array,
    grad_final: ct.Array | None,
    grad_v: ct.Array | None,
    grad_initial: ct.Array | None,
    grad_states: ct.Array | None,
    grad_errors: ct.Array | None,
    tf32: ct.Constant[bool],
) -> None:
    """It works on the transposes, as `scan_chunks` does. The last two get each slot's dS^T and Z^T."""
    heads, chunks = ct.int32(grad_out.shape[1]), ct.cdiv(ct.int32(grad_out.shape[2]), tile.tokens)
    rest, part = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(grad_out.shape[3]), tile.values))
    batch, head = divmod(rest, heads)
    shape, square = (tile.values, tile.features), (tile.tokens, tile.tokens)
    if grad_final is None:
        of_state = ct.zeros(shape, ct.float32)
    else:
        of_state = load_tile(grad_final, (batch, head, part, 0), shape).astype(ct.float32)

    for step in range(chunks):
        index = chunks - 1 - step
        slot = (batch * chunks + index) * heads + head
        chunk, at = Chunk(slot, batch, head, index), (batch, head, index, part)
        keys, queries = load_keys(k, heads, chunk, tile), load_keys(q, heads, chunk, tile)
        of_out = load_tile(grad_out, at, (tile.tokens, tile.values), tile.latency).transpose()
        rounded = of_state.astype(k.dtype)
        if grad_states is not None:
            store_tile(grad_states, (slot, part, 0), rounded)
        of_updates = times(rounded, keys.transpose(), tf32) * load_row(scales, slot, WRITE, tile.tokens)[None, :]
        of_updates = dot(of_out, load_tile(mixes, (slot, 0, 0), square, tile.latency), of_updates, tf32)
        of_errors = times(of_updates.astype(k.dtype), load_tile(inverses, (slot, 0, 0), square, tile.latency), tf32)
        if grad_errors is not None:
            store_tile(grad_errors, (slot, part, 0), of_errors)
        of_values = of_errors * load_row(scales, slot, RATE, tile.tokens)[None, :]
        if grad_v is not None:
            store_tile(grad_v, at, of_values.transpose())
        of_state *= ct.gather(scales, (slot, KEEP, 0))
        of_state = _scaled_dot(of_out, load_row(scales, slot, READ, tile.tokens), queries, of_state, tf32)
        of_state = _scaled_dot(of_values, -load_row(scales, slot, RECALL, tile.tokens), keys, of_state, tf32)

    if grad_initial is not None:
        store_tile(grad_initial, (batch, head, part, 0), of_state)


def _scaled_dot(left: Tile, scales: Tile, keys: Tile, total: Tile, tf32: bool) -> Tile:
    """`total + left @ diag(scales) @ keys`. The scales hold the keys' inverse norms, so in fp16 they go to the keys."""
    if keys.dtype == ct.float16:
        return dot(left.astype(keys.dtype), (keys * scales[:, None]).astype(keys.dtype), total, tf32)
    return dot((left * scales[None, :]).astype(keys.dtype), keys, total, tf32)


@Kernel
def delta_rule_mix_gradients(
    first_block: int,
    tile: ct.Constant[ChunkTile],
    g: ct.Array,
    inputs: tuple[Any, ...],
    grad_out: ct.Array,
    updates: ct.Array,
    grad_errors: ct.Array,
    grad_products: ct.Array,
    grad_overlaps: ct.Array,
    terms: ct.Array,
    scale: float,
    normalizes: ct.Constant[bool],
    tf32: ct.Constant[bool],
) -> None:
    """The products are `Q @ K^T` and the overlaps `K @ K^T`, both after the norms."""
    q, k, v, beta, seq_idx = inputs
    chunk = find_chunk(first_block + ct.bid(0), g, tile.tokens)
    slot, (rows, columns) = chunk.slot, places(tile.tokens)
    of_mix = of_system = of_values = ct.zeros((tile.tokens, tile.tokens), ct.float32)
    for part in range(ct.cdiv(ct.int32(v.shape[3]), tile.values)):
        written = _load_scanned(updates, slot, part, tile.tokens, tile)
        of_errors = _load_scanned(grad_errors, slot, part, tile.tokens, tile).transpose()
        of_mix = dot(_load_values(grad_out, chunk, part, tile), written, of_mix, tf32)
        of_system = dot(of_errors, written, of_system, tf32)
        of_values = dot(of_errors, _load_values(v, chunk, part, tile).transpose(), of_values, tf32)

    queries, keys = load_keys(q, g.shape[1], chunk, tile), load_keys(k, g.shape[1], chunk, tile)
    of_queries, of_keys = inverse_norms(queries, 1, normalizes) * scale, inverse_norms(keys, 1, normalizes)
    rates = ct.gather(beta, token_index(chunk, tile.tokens)).astype(ct.float32)
    decays = load_decays(g, seq_idx, chunk, tile, q.dtype == ct.float32)
    of_products, of_system = of_mix * decays.between, ct.where(rows > columns, -of_system * decays.between, 0.0)
    store_tile(grad_products, (slot, 0, 0), of_products)
    store_tile(grad_overlaps, (slot, 0, 0), of_system * rates[:, None])

    paths = of_system * times(keys, keys.transpose(), tf32) * of_keys[:, None] * of_keys[None, :]
    store_row(terms, slot, OF_RATE, ct.sum(ct.where(rows == columns, of_values, paths), 1))
    products = times(queries, keys.transpose(), tf32) * of_queries[:, None] * of_keys[None, :]
    paths = paths * rates[:, None] + of_products * products
    is_earlier = (rows < columns).astype(ct.float32)
    from_earlier = times(paths, is_earlier, tf32 or q.dtype != ct.float32)  # TF32 has fp32's range
    store_row(terms, slot, OF_DECAY, ct.sum(ct.where(rows >= columns, from_earlier, 0.0), 0))
    store_row(terms, slot, OF_QUERIES, of_queries)
    store_row(terms, slot, OF_KEYS, of_keys)


@Kernel
def delta_rule_query_gradients(
    first_block: int,
    tile: ct.Constant[ChunkTile],
    q: ct.Array,
    k: ct.Array,
    grad_out: ct.Array,
    states: ct.Array,
    grad_products: ct.Array,
    scales: ct.Array,
    terms: ct.Array,
    grad_q: ct.Array | None,
    grad_reads: ct.Array | None,
    scale: float,
    normalizes: ct.Constant[bool],
    tf32: ct.Constant[bool],
) -> None:
    """`grad_reads` gets the gradient of the log of each token's READ, through its query."""
    chunk = find_chunk(first_block + ct.bid(0), grad_out, tile.tokens)
    slot, size, heads = chunk.slot, tile.tokens, grad_out.shape[1]
    total = ct.zeros((size, tile.features), ct.float32)
    for part in range(ct.cdiv(ct.int32(grad_out.shape[3]), tile.values)):
        state = _load_scanned(states, slot, part, tile.features, tile)
        total = dot(_load_values(grad_out, chunk, part, tile), state, total, tf32)
    queries, of_queries = load_keys(q, heads, chunk, tile), load_row(terms, slot, OF_QUERIES, size)
    read = load_row(scales, slot, READ, size)
    if grad_reads is not None:
        store_row(grad_reads, slot, 0, ct.sum(total * queries, 1) * read)
    if grad_q is not None:
        total *= (read / of_queries)[:, None]
        of_products, keys = load_tile(grad_products, (slot, 0, 0), (size, size)), load_keys(k, heads, chunk, tile)
        total = _scaled_dot(of_products, load_row(terms, slot, OF_KEYS, size), keys, total, tf32)
        if normalizes:
            total = _tangent(total, queries, of_queries / scale)
        store_tile(grad_q, (chunk.batch, chunk.head, chunk.index, 0), total * of_queries[:, None])


@Kernel
def delta_rule_key_gradients(
    first_block: int,
    tile: ct.Constant[ChunkTile],
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    scanned: tuple[Any, ...],
    grad_products: ct.Array,
    grad_overlaps: ct.Array,
    scales: ct.Array,
    terms: ct.Array,
    grad_reads: ct.Array | None,
    grad_k: ct.Array | None,
    grad_g: ct.Array | None,
    grad_beta: ct.Array | None,
    normalizes: ct.Constant[bool],
    tf32: ct.Constant[bool],
) -> None:
    """A decay weighs on the reads at and after its token, on the writes before it, and on what the state keeps."""
    states, updates, grad_states, grad_errors = scanned
    chunk = find_chunk(first_block + ct.bid(0), v, tile.tokens)
    slot, size, heads = chunk.slot, tile.tokens, v.shape[1]
    recalled = written = ct.zeros((size, tile.features), ct.float32)
    kept = ct.zeros((tile.values,), ct.float32)
    for part in range(ct.cdiv(ct.int32(v.shape[3]), tile.values)):
        state = _load_scanned(states, slot, part, tile.features, tile)
        of_state = _load_scanned(grad_states, slot, part, tile.features, tile)
        recalled = dot(_load_scanned(grad_errors, slot, part, size, tile).transpose(), state, recalled, tf32)
        written = dot(_load_scanned(updates, slot, part, size, tile).transpose(), of_state, written, tf32)
        kept += ct.sum(state.astype(ct.float32) * of_state, 1)

    keys, rates, at = load_keys(k, heads, chunk, tile), load_row(scales, slot, RATE, size), token_index(chunk, size)
    recall, write = load_row(scales, slot, RECALL, size), load_row(scales, slot, WRITE, size)
    recalls = ct.sum(recalled * keys, 1) * recall
    if grad_beta is not None:
        ct.scatter(grad_beta, at, (load_row(terms, slot, OF_RATE, size) - recalls).astype(grad_beta.dtype))
    if grad_g is not None and grad_reads is not None:
        reads = load_row(grad_reads, slot, 0, size) - recalls * rates
        writes, (rows, columns) = ct.sum(written * keys, 1) * write, places(size)
        across = ct.sum(ct.where(rows >= columns, reads[:, None], writes[:, None]), 0)
        of_logs = load_row(terms, slot, OF_DECAY, size) + across + ct.sum(kept) * ct.gather(scales, (slot, KEEP, 0))
        ct.scatter(grad_g, at, of_logs.astype(grad_g.dtype))
    if grad_k is not None:
        of_keys = load_row(terms, slot, OF_KEYS, size)
        total = written * (write / of_keys)[:, None] - recalled * (recall * rates / of_keys)[:, None]
        of_products, queries = load_tile(grad_products, (slot, 0, 0), (size, size)), load_keys(q, heads, chunk, tile)
        total = _scaled_dot(of_products.transpose(), load_row(terms, slot, OF_QUERIES, size), queries, total, tf32)
        of_overlaps = load_tile(grad_overlaps, (slot, 0, 0), (size, size))
        total = _scaled_dot(of_overlaps + of_overlaps.transpose(), of_keys, keys, total, tf32)
        if normalizes:
            keys = load_keys(k, heads, chunk, tile)  # again, or they would wait in registers as fp32, and spill
            total = _tangent(total, keys, of_keys) * of_keys[:, None]
        store_tile(grad_k, (chunk.batch, chunk.head, chunk.index, 0), total)


def _load_values(x: ct.Array, chunk: Chunk, part: Tile, tile: ChunkTile) -> Tile:
    return load_tile(x, (chunk.batch, chunk.head, chunk.index, part), (tile.tokens, tile.values), tile.latency)


def _load_scanned(x: ct.Array, slot: Tile, part: Tile, columns: int, tile: ChunkTile) -> Tile:
    """What a scan has stored, with a row for each of the values' features."""
    return load_tile(x, (slot, part, 0), (tile.values, columns), tile.latency)


def _tangent(grad: Tile, x: Tile, inverse_norms: Tile) -> Tile:
    """Each row of the gradient without its part along x, which the norm would undo."""
    return grad - x * (ct.sum(grad * x, 1) * inverse_norms * inverse_norms)[:, None]


@BACKEND.implements_training_op
def delta_rule_backward(
    wanted: list[bool], grad_out: Tensor, grad_final: Tensor | None, *rest: Any
) -> tuple[Tensor | None, ...]:
    query, key, value, g, beta, initial, seq_idx, normalizes = rest
    if value.numel() == 0:
        gradients = [None if x is None else x.zero_() for x in map(empty_if, wanted, rest[:6])]
        if gradients[5] is not None and grad_final is not None:
            gradients[5].copy_(grad_final)
        return tuple(gradients)

    grad_v, grad_g, grad_beta, grad_initial = map(empty_if, wanted[2:], rest[2:6])
    q, k, v, grad_out = by_head(query, key, value, grad_out)
    (batch, heads, tokens, width), (key_heads, features) = v.shape, key.shape[2:]
    gpu, itemsize, tf32 = gpu_of(v), v.element_size(), uses_tf32(v)
    tile, options = chunk_mixes(gpu, features, itemsize, True), (features**-0.5, normalizes, tf32)
    slots, (mixes, scales) = count_slots(v, tile), allocate_mixes(v, tile, RATE)
    solvers, inverses = (per_slot(v, tile, tile.tokens, tile.tokens) for _ in range(2))
    delta_rule_mixes.launch(slots, tile, q, k, g.mT, beta.mT, seq_idx, mixes, scales, solvers, inverses, *options)

    def scan_back(grad_states: Tensor | None, grad_errors: Tensor | None) -> None:
        scan = configs.delta_rule_scan_back(gpu, batch * heads, features, width, itemsize)
        results = (_heads_first(grad_v), _transposed(grad_initial), grad_states, grad_errors)
        arrays = (q, k, grad_out, mixes, scales, inverses, _transposed(grad_final), *results)
        delta_rule_scan_back.launch(batch * heads * cdiv(width, scan.values), scan, *arrays, tf32)

    if not any(wanted[:2]) and grad_g is None and grad_beta is None:
        scan_back(None, None)
        return None, None, grad_v, None, None, grad_initial

    scanned = tuple(per_slot(v, tile, width, columns) for columns in (cdiv(features, 16) * 16, tile.tokens) * 2)
    states, updates, grad_states, grad_errors = scanned
    launch_scan(q, k, v, mixes, scales, _transposed(initial), solvers=solvers, states=states, updates=updates)
    scan_back(grad_states, grad_errors)

    for_mixes, for_queries, for_keys = configs.delta_rule_gradients(gpu, features, itemsize)
    squares = (solvers, inverses)  # which are no longer needed, and make room for two gradients
    terms = per_slot(v, tile, OF_RATE + 1, tile.tokens, dtype=torch.float32)
    inputs = (g.mT, (q, k, v, beta.mT, seq_idx), grad_out, updates, grad_errors)
    delta_rule_mix_gradients.launch(slots, for_mixes, *inputs, *squares, terms, *options)

    grad_q, grad_k = (v.new_empty((batch, tokens, heads, features)) if each else None for each in wanted[:2])
    grad_reads = None if grad_g is None else per_slot(v, tile, 1, tile.tokens, dtype=torch.float32)
    if grad_q is not None or grad_g is not None:
        for_q = (q, k, grad_out, states, squares[0], scales, terms, _heads_first(grad_q), grad_reads)
        delta_rule_query_gradients.launch(slots, for_queries, *for_q, *options)
    if grad_k is not None or grad_g is not None or grad_beta is not None:
        for_k = (q, k, v, scanned, *squares, scales, terms, grad_reads, _heads_first(grad_k))
        delta_rule_key_gradients.launch(
            slots, for_keys, *for_k, _transposed(grad_g), _transposed(grad_beta), *options[1:]
        )
    if heads > key_heads:  # each head of the values has made its own share
        grad_q, grad_k = (None if x is None else x.unflatten(2, (key_heads, -1)).sum(3) for x in (grad_q, grad_k))
    return grad_q, grad_k, grad_v, grad_g, grad_beta, grad_initial


def _heads_first(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.transpose(1, 2)


def _transposed(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.mT
