"""The sequential half of a chunked recurrence: Mamba2, its gradients, and the gated delta rule.

A parallel kernel has already reduced what happens within each chunk to a square `mix` and a few scales per token.
With a chunk's tokens as the rows of Q, K and V, and the state S as `[keys, values]`, what is left is

    U = V, or for the delta rule  U = solver @ (V - RECALL * K @ S)
    O = READ * Q @ S + mix @ U
    S = KEEP * S + K^T @ (WRITE * U)

The state's columns do not meet, so a block owns some of one head's, and holds them in registers from the first chunk
to the last. It works on the transposes of these equations. Then every left operand is a result that is still in
registers, and every right operand comes straight from memory, which is how the tensor cores want them.

Mamba2's gradients follow the same equations from the last chunk to the first, with queries and keys in each other's
place. The delta rule's have a scan of their own, in `delta_rule_backward.py`.
"""

import cuda.tile as ct
from torch import Tensor

from tilegym.configs.cutile import chunk_scan as configs
from tilegym.configs.cutile.chunk_scan import ChunkTile
from tilegym.kernels.cutile.chunks import (
    KEEP,
    READ,
    RECALL,
    WRITE,
    Chunk,
    load_keys,
    load_row,
    load_tile,
    store_tile,
    times,
)
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.tile_math import dot
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.operands import cdiv, uses_tf32

MAX_FEATURES = 256


@Kernel
def scan_chunks(
    first_block: int,
    tile: ct.Constant[ChunkTile],
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    mixes: ct.Array,
    scales: ct.Array,
    solvers: ct.Array | None,
    initial: ct.Array | None,
    out: ct.Array | None,
    out_final: ct.Array | None,
    out_states: ct.Array | None,
    out_updates: ct.Array | None,
    backwards: ct.Constant[bool],
    tf32: ct.Constant[bool],
) -> None:
    """States are `[..., values, keys]`. `out_states` gets the one with which a slot begins, `out_updates` its U^T."""
    heads, chunks = ct.int32(v.shape[1]), ct.cdiv(ct.int32(v.shape[2]), tile.tokens)
    rest, part = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(v.shape[3]), tile.values))
    batch, head = divmod(rest, heads)
    shape, square = (tile.values, tile.features), (tile.tokens, tile.tokens)
    if initial is None:
        state = ct.zeros(shape, ct.float32)
    else:
        state = load_tile(initial, (batch, head, part, 0), shape).astype(ct.float32)

    for step in range(chunks):
        index = chunks - 1 - step if backwards else step
        slot = (batch * chunks + index) * heads + head
        chunk, at = Chunk(slot, batch, head, index), (batch, head, index, part)
        keys = load_keys(k, heads, chunk, tile)
        updates = load_tile(v, at, (tile.tokens, tile.values), tile.latency).transpose()
        write = load_row(scales, slot, READ if backwards else WRITE, tile.tokens)
        keep = ct.gather(scales, (slot, KEEP, 0))
        rounded = state.astype(v.dtype)
        if out_states is not None:
            store_tile(out_states, (slot, part, 0), rounded)
        if solvers is not None:
            recalled = times(rounded, keys.transpose(), tf32) * load_row(scales, slot, RECALL, tile.tokens)[None, :]
            solver = load_tile(solvers, (slot, 0, 0), square, tile.latency)
            updates = times((updates - recalled).astype(v.dtype), solver.transpose(), tf32).astype(v.dtype)
        if out_updates is not None:
            store_tile(out_updates, (slot, part, 0), updates)
        if out is not None:
            read = load_row(scales, slot, WRITE if backwards else READ, tile.tokens)
            result = times(rounded, load_keys(q, heads, chunk, tile).transpose(), tf32) * read[None, :]
            mix = load_tile(mixes, (slot, 0, 0), square, tile.latency)
            store_tile(out, at, dot(updates, mix if backwards else mix.transpose(), result, tf32).transpose())
        if solvers is not None and v.dtype == ct.float16:  # an update over a tiny key's norm could overflow
            state = dot(updates, (keys * write[:, None]).astype(v.dtype), state * keep, tf32)
        else:
            state = dot((updates * write[None, :]).astype(v.dtype), keys, state * keep, tf32)

    if out_final is not None:
        store_tile(out_final, (batch, head, part, 0), state)


def launch_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mixes: Tensor,
    scales: Tensor,
    initial: Tensor | None,
    *,
    solvers: Tensor | None = None,
    out: Tensor | None = None,
    final: Tensor | None = None,
    states: Tensor | None = None,
    updates: Tensor | None = None,
    backwards: bool = False,
) -> None:
    """`out` is `[B,T,H,V]`, as it is returned."""
    batch, heads, _, width = v.shape
    tile = configs.chunk_scan(gpu_of(v), batch * heads, k.shape[3], width, v.element_size(), solvers is not None)
    results = (None if out is None else out.transpose(1, 2), final, states, updates)
    arrays = (q, k, v, mixes, scales, solvers, initial, *results)
    scan_chunks.launch(batch * heads * cdiv(width, tile.values), tile, *arrays, backwards, uses_tf32(v))


def too_wide(keys: Tensor) -> str | None:
    """A block holds a state's whole column."""
    return (
        f"it takes at most {MAX_FEATURES} features of a key, got {keys.shape[3]}"
        if keys.shape[3] > MAX_FEATURES
        else None
    )
