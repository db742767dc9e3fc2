"""The backward pass of `sparse_mla`. `attention_backward.py` has the formulas, and `mla_heads.py` the layout.

A query's gradient is a sum over its own list. A key's is a sum over the entries, of any query's list, that name it:

1. A block of one query's heads makes their gradient, and leaves P and dS: a number for each entry and head.
2. `dS @ q` and `P @ grad` sum over the heads, and give each entry its part of a gradient.
3. A stable sort groups the entries by key, and a block adds up one key's parts, always in the same order.

The parts are as large as the keys that the forward pass gathers, so the queries are taken in runs.
"""

from dataclasses import dataclass

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym._layout import empty_heads_like
from tilegym.configs.cutile import GemmTile, RowTile
from tilegym.configs.cutile import mla as configs
from tilegym.configs.cutile.mla import LatentTile
from tilegym.kernels.cutile.launch import AnyLengthKernel
from tilegym.kernels.cutile.mla_heads import fetch_listed, load_heads
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.tile_math import ZERO, Tile, across, dot, down, exp2
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.constants import LOG2_E
from tilegym.kernels.shared.operands import cdiv, suits_tma, uses_tf32

_PARTS_PER_RUN = 2**27  # elements


@AnyLengthKernel
def mla_listed_query_gradients(
    first_block: int,
    tile: ct.Constant[LatentTile],
    q: ct.Array,
    k: ct.Array,
    v: ct.Array | None,
    indices: ct.Array,
    qpe: ct.Array,
    kpe: ct.Array,
    grad: ct.Array,
    lse: ct.Array,
    grad_q: ct.Array | None,
    grad_qpe: ct.Array | None,
    out_weights: ct.Array | None,
    out_grad_scores: ct.Array | None,
    start: int,
    count: int,
    scale: float,
    causal: ct.Constant[bool],
    tf32: ct.Constant[bool],
) -> None:
    """For `count` queries from `start` on. P and dS are `[B,Hkv,count,topk,group]`, in whole tiles."""
    rest, own = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(q.shape[2]), tile.rows))
    rest, place = divmod(rest, count)
    batch, kv_head = divmod(rest, ct.int32(q.shape[1]))
    query = start + place
    at = (batch, kv_head, own, query, 0)
    queries = load_heads(q, at, tile.rows, tile.features)
    rotary_queries = load_heads(qpe, at, tile.rows, tile.rotary_features)
    grads = load_heads(grad, at, tile.rows, tile.value_features)
    base = ct.gather(lse, (batch, kv_head, across(own, tile.rows), query))
    steps, nothing = ct.cdiv(ct.int32(indices.shape[3]), tile.keys), ct.zeros((tile.keys, tile.rows), ct.float32)

    def recompute(index: Tile) -> tuple[Tile, ...]:
        """A tile's keys, rotary keys, P and dP."""
        keys, rotary_keys, values, seen = fetch_listed(k, v, indices, kpe, (batch, query, kv_head, index), causal, tile)
        products = dot(rotary_keys, rotary_queries.transpose(), dot(keys, queries.transpose(), nothing, tf32), tf32)
        weights = ct.where(seen, exp2(products * (scale * LOG2_E) - base), 0.0)
        return keys, rotary_keys, weights, dot(values, grads.transpose(), nothing, tf32)

    # Delta gets a pass of its own. Where few keys have all the weight, one from the rounded result errs too much.
    terms, index = nothing, ct.int32(0)
    while index < steps:  # a `for` is unrolled, and with latents of 512 each `wgmma` is then waited for
        _, _, weights, grad_weights = recompute(index)
        terms, index = terms + weights * grad_weights, index + 1
    delta = ct.sum(terms, 0, keepdims=True)

    gradient = ct.zeros((tile.features, tile.rows), ct.float32)
    rotary_gradient = ct.zeros((tile.rotary_features, tile.rows), ct.float32)
    for index in range(steps):
        keys, rotary_keys, weights, grad_weights = recompute(index)
        grad_scores = (weights * (grad_weights - delta)).astype(q.dtype)
        if grad_q is not None:
            gradient = dot(keys.transpose(), grad_scores, gradient, tf32)
        if grad_qpe is not None:
            rotary_gradient = dot(rotary_keys.transpose(), grad_scores, rotary_gradient, tf32)
        if out_weights is not None:
            _store_entries(out_weights, (batch, kv_head, place, index, own), weights)
        if out_grad_scores is not None:
            _store_entries(out_grad_scores, (batch, kv_head, place, index, own), grad_scores)
    if grad_q is not None:
        ct.store(grad_q, at, (gradient * scale).transpose().astype(q.dtype)[None, None, :, None, :])
    if grad_qpe is not None:
        ct.store(grad_qpe, at, (rotary_gradient * scale).transpose().astype(q.dtype)[None, None, :, None, :])


@AnyLengthKernel
def mla_entry_parts(
    first_block: int,
    tile: ct.Constant[GemmTile],
    scores: ct.Array,
    x: ct.Array,
    parts: ct.Array,
    start: int,
    count: int,
    tf32: ct.Constant[bool],
) -> None:
    """`parts = scores @ x` for each query. A block owns a tile of entries and of features."""
    rest, column = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(parts.shape[4]), tile.n))
    rest, row = divmod(rest, ct.cdiv(ct.int32(parts.shape[3]), tile.m))
    rest, place = divmod(rest, count)
    batch, kv_head = divmod(rest, ct.int32(x.shape[1]))
    total = ct.zeros((tile.m, tile.n), ct.float32)
    for step in range(ct.cdiv(ct.int32(x.shape[2]), tile.k)):
        left = ct.load(scores, (batch, kv_head, place, row, step), (1, 1, 1, tile.m, tile.k), padding_mode=ZERO)
        right = load_heads(x, (batch, kv_head, step, start + place, column), tile.k, tile.n)
        total = dot(left.reshape((tile.m, tile.k)), right, total, tf32)
    _store_entries(parts, (batch, kv_head, place, row, column), total)


@AnyLengthKernel
def mla_add_parts(
    first_block: int, tile: ct.Constant[RowTile], parts: ct.Array, order: ct.Array, bounds: ct.Array, totals: ct.Array
) -> None:
    """Key j has the rows of `parts` that `order` lists from `bounds[j]` up to `bounds[j + 1]`."""
    rest, column = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(totals.shape[3]), tile.columns))
    rest, key = divmod(rest, ct.int32(totals.shape[2]))
    batch, kv_head = divmod(rest, ct.int32(totals.shape[1]))
    first, stop = ct.load(bounds, (batch, kv_head, key), ()), ct.load(bounds, (batch, kv_head, key + 1), ())
    if first == stop:
        return
    columns, total = across(column, tile.columns), ct.zeros((tile.rows, tile.columns), ct.float32)
    for step in range(ct.cdiv(stop - first, tile.rows)):
        places = first + down(step, tile.rows)
        rows = ct.gather(order, (batch, kv_head, places)).astype(ct.int32)
        total += ct.gather(parts, (batch, kv_head, rows, columns), mask=places < stop).astype(ct.float32)
    at = (batch, kv_head, key, columns)
    ct.scatter(totals, at, ct.gather(totals, at) + ct.sum(total, 0, keepdims=True))


def _store_entries(out: ct.Array, at: tuple[Tile, ...], values: Tile) -> None:
    ct.store(out, at, values.astype(out.dtype)[None, None, None, :, :])


@BACKEND.implements_training_op
def sparse_mla_backward(
    wanted: list[bool],
    grad: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    qpe: Tensor,
    kpe: Tensor,
    is_causal: bool,
    scaling: float,
) -> tuple[Tensor | None, ...]:
    operands = zip(wanted, (q, k, v, qpe, kpe), strict=True)
    results = tuple(empty_heads_like(x, x.shape[3]) if flag else None for flag, x in operands)
    if indices.numel() == 0 or k.numel() == 0:
        return tuple(None if result is None else result.zero_() for result in results)
    (batch, queries, kv_heads, topk), (grad_q, grad_k, grad_v, grad_qpe, grad_kpe) = indices.shape, results
    group, widths = q.shape[1] // kv_heads, (q.shape[3], v.shape[3], qpe.shape[3])
    tile, part_tile = configs.sparse_mla_backward(gpu_of(q), group, *widths, q.element_size(), v.is_set_to(k))
    grad = grad if suits_tma(grad) and grad.stride(3) == 1 else grad.contiguous()
    q, qpe, grad, lse = (x.unflatten(1, (kv_heads, group)) for x in (q, qpe, grad, lse))
    of_queries = tuple(None if x is None else x.unflatten(1, (kv_heads, group)) for x in (grad_q, grad_qpe))

    run = min(queries, max(1, _PARTS_PER_RUN // (batch * kv_heads * topk * max(*widths, group))))
    shape = (batch, kv_heads, run, cdiv(topk, tile.keys) * tile.keys, cdiv(group, tile.rows) * tile.rows)
    weights = None if grad_v is None else k.new_empty(shape)
    grad_scores = None if grad_k is None and grad_kpe is None else k.new_empty(shape)
    factors = (grad_k, grad_scores, q, scaling), (grad_v, weights, grad, 1.0), (grad_kpe, grad_scores, qpe, scaling)
    sums = [
        _KeySum(result, scores, x, scale, lse.new_zeros((*k.shape[:3], x.shape[4])))
        for result, scores, x, scale in factors
        if result is not None and scores is not None
    ]
    inputs = (q, k, None if v.is_set_to(k) else v, indices, qpe, kpe, grad, lse)

    for start in range(0, queries, run):
        count = min(run, queries - start)
        blocks, settings = batch * kv_heads * count * cdiv(group, tile.rows), (scaling, is_causal, uses_tf32(q))
        mla_listed_query_gradients.launch(
            blocks, tile, *inputs, *of_queries, weights, grad_scores, start, count, *settings
        )
        if sums:
            order, bounds = _sorted_by_key(indices[:, start : start + count], k.shape[2])
            for each in sums:
                each.add_run(part_tile, start, count, topk, order, bounds)
    for each in sums:
        each.finish()
    return results


@dataclass(frozen=True)
class _KeySum:
    """The gradient of k, v or kpe: `scale * scores @ x`, summed by key in the fp32 `totals`."""

    result: Tensor
    scores: Tensor
    x: Tensor
    scale: float
    totals: Tensor

    def add_run(self, tile: GemmTile, start: int, count: int, topk: int, order: Tensor, bounds: Tensor) -> None:
        batch, kv_heads, keys, features = self.totals.shape
        parts = self.x.new_empty((batch, kv_heads, count, topk, features))
        blocks = batch * kv_heads * count * cdiv(topk, tile.m) * cdiv(features, tile.n)
        mla_entry_parts.launch(blocks, tile, self.scores, self.x, parts, start, count, uses_tf32(self.x))
        blocks = batch * kv_heads * keys * cdiv(features, configs.PART_SUM.columns)
        mla_add_parts.launch(blocks, configs.PART_SUM, parts.flatten(2, 3), order, bounds, self.totals)

    def finish(self) -> None:
        is_shared = self.result.shape[1] < self.totals.shape[1]  # as the rotary keys are, by all KV heads
        self.result.copy_((self.totals.sum(1, keepdim=True) if is_shared else self.totals).mul_(self.scale))


def _sorted_by_key(indices: Tensor, keys: int) -> tuple[Tensor, Tensor]:
    """The entries in the order of their keys, and where each key's start. Those that name no key lie at either end."""
    named = indices.transpose(1, 2).flatten(2)
    order = named.argsort(dim=2, stable=True)
    numbers = torch.arange(cdiv(keys + 1, 16) * 16, dtype=named.dtype, device=named.device).expand(*named.shape[:2], -1)
    return order, torch.searchsorted(named.gather(2, order).contiguous(), numbers.contiguous(), out_int32=True)
