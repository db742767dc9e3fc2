"""Choosing each token's experts, in one of two ways.

For a few tokens, a block holds one token's logits, and counts for each expert how many beat it. That is a square of
comparisons, but it has no round that waits for the one before.

For many tokens or experts, and for every option, a block holds several tokens and takes the maximum k times. The same
rounds find the best experts of each group, and the best groups. Only the chosen experts' logits are read again,
for their weights.
"""

from dataclasses import dataclass
from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs import next_power_of_2
from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import router as configs
from tilegym.kernels.cutile.launch import ChainKernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.scores import NEG_INF
from tilegym.kernels.cutile.tile_math import Tile, await_inputs, divide, exp2
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared import moe_step
from tilegym.kernels.shared.constants import LOG2_E, LOWEST
from tilegym.kernels.shared.operands import cdiv
from tilegym.kernels.shared.router import pairwise_problem

_MAX_EXPERTS = 4096


@ChainKernel
def router_top_k(
    first_block: int,
    tile: ct.Constant[RowTile],
    logits: ct.Array,
    weights: ct.Array,
    ids: ct.Array,
    normalize: ct.Constant[bool],
) -> None:
    token, experts = first_block + ct.bid(0), ct.arange(tile.columns, dtype=ct.int32)
    own, rivals = experts[:, None], experts[None, :]

    def read(which: Tile) -> Tile:
        return _nan_first(ct.gather(logits, (token, which), padding_value=NEG_INF).astype(ct.float32))

    await_inputs(tile)
    values, others = read(own), read(rivals)
    is_beaten = (others > values) | ((others == values) & (rivals < own))
    ranks = ct.sum(is_beaten.astype(ct.int32), 1, keepdims=True)
    shares = exp2((values - ct.max(others)) * LOG2_E)
    total = ct.sum(ct.where(ranks < ids.shape[1], shares, 0.0) if normalize else shares)
    ct.scatter(weights, (token, ranks), (shares / total).astype(weights.dtype))  # later ranks are out of bounds
    ct.scatter(ids, (token, ranks), own)


@dataclass(frozen=True)
class Choosing:
    """`topk_router`'s options, and its sizes. In a tile each group is padded to `columns // padded_groups`."""

    top_k: int
    padded_top_k: int
    group_size: int
    padded_groups: int
    normalize: bool
    scoring: str
    scale: float
    eps: float
    groups: int
    top_groups: int
    group_top_k: int


@ChainKernel
def router_rounds(
    first_block: int,
    tile: ct.Constant[RowTile],
    logits: ct.Array,
    bias: ct.Array | None,
    weights: ct.Array,
    ids: ct.Array,
    rule: ct.Constant[Choosing],
) -> None:
    tokens = (first_block + ct.bid(0)) * tile.rows + ct.arange(tile.rows, dtype=ct.int32)[:, None]
    choices, padded_size = ct.arange(rule.padded_top_k, dtype=ct.int32)[None, :], tile.columns // rule.padded_groups

    def expert_at(column: Tile) -> Tile:
        if rule.groups == 1 or rule.group_size == padded_size:
            return column
        group, member = divmod(column, padded_size)
        return ct.where(member < rule.group_size, group * rule.group_size + member, tile.columns)

    await_inputs(tile)
    experts = expert_at(ct.arange(tile.columns, dtype=ct.int32)[None, :])
    values = ct.gather(logits, (tokens, experts), padding_value=NEG_INF).astype(ct.float32)
    row_max = ct.max(values, 1, keepdims=True)
    share = 1 / ct.sum(exp2((values - row_max) * LOG2_E), 1, keepdims=True)

    def score(x: Tile) -> Tile:
        return exp2((x - row_max) * LOG2_E) * share if rule.scoring == "softmax" else divide(1.0, 1 + exp2(x * -LOG2_E))

    def as_keys(x: Tile) -> Tile:
        """-inf is kept for what cannot be chosen."""
        return ct.where(experts < rule.groups * rule.group_size, ct.maximum(_nan_first(x), LOWEST), NEG_INF)

    biased = score(values) if bias is None else score(values) + ct.gather(bias, experts).astype(ct.float32)
    keys = as_keys(values if bias is None else biased)
    if rule.groups > 1:
        keys = _keep_best_groups(keys, as_keys(biased), rule)
    columns = ct.zeros((tile.rows, rule.padded_top_k), ct.int32)
    for choice in range(rule.top_k):
        keys, _, column = _take_best(keys)
        columns = ct.where(choices == choice, column, columns)

    chosen = expert_at(columns)
    scores = ct.where(choices < rule.top_k, score(ct.gather(logits, (tokens, chosen)).astype(ct.float32)), 0.0)
    if rule.normalize:
        scores /= ct.sum(scores, 1, keepdims=True) + rule.eps
    ct.scatter(weights, (tokens, choices), (scores * rule.scale).astype(weights.dtype))
    ct.scatter(ids, (tokens, choices), chosen)


def _keep_best_groups(keys: Tile, scores: Tile, rule: Choosing) -> Tile:
    (rows, columns), groups = keys.shape, rule.padded_groups
    scores, merits = scores.reshape((rows, groups, columns // groups)), ct.zeros((rows, groups, 1), ct.float32)
    for _round in range(rule.group_top_k):
        scores, best, _place = _take_best(scores)
        merits += best
    is_group = ct.arange(groups, dtype=ct.int32)[None, :] < rule.groups
    left = ct.where(is_group, ct.maximum(merits.reshape((rows, groups)), LOWEST), NEG_INF)
    for _round in range(rule.top_groups):
        left = _take_best(left)[0]
    return ct.where(left[:, :, None] == NEG_INF, keys.reshape(scores.shape), NEG_INF).reshape(keys.shape)


def _take_best(keys: Tile) -> tuple[Tile, Tile, Tile]:
    """Along the last axis: the keys with -inf for the largest, that key, and its place. Of equals, the first."""
    axis, places = len(keys.shape) - 1, ct.arange(keys.shape[-1], dtype=ct.int32)
    best = ct.max(keys, axis, keepdims=True)
    place = ct.min(ct.where(keys == best, places, keys.shape[-1]), axis, keepdims=True)
    return ct.where(places == place, NEG_INF, keys), best, place


def _nan_first(keys: Tile) -> Tile:
    """As in torch. As it is, NaN would lose to nobody and beat nobody, and ranks would repeat."""
    return ct.where(keys != keys, -NEG_INF, keys)


def _declines(logits: Tensor, *_: Any, **__: Any) -> str | None:
    return f"it holds up to {_MAX_EXPERTS} experts, got {logits.shape[1]}" if logits.shape[1] > _MAX_EXPERTS else None


@BACKEND.implements("topk_router", declines=_declines)
def topk_router(logits: Tensor, top_k: int, **options: Any) -> tuple[Tensor, Tensor]:
    (tokens, experts), gpu = logits.shape, gpu_of(logits)
    weights, ids = logits.new_empty((tokens, top_k)), logits.new_empty((tokens, top_k), dtype=torch.int64)
    if tokens <= gpu.multiprocessors and pairwise_problem(logits, **options) is None:
        router_top_k.launch(tokens, configs.router(experts), logits, weights, ids, options["normalize"])
        return weights, ids
    if options["top_groups"] == options["groups"]:
        options |= {"groups": 1, "top_groups": 1, "group_top_k": 1}
    bias, size, padded_groups = options.pop("bias"), experts // options["groups"], next_power_of_2(options["groups"])
    tile = configs.router_tile(gpu, padded_groups * next_power_of_2(size))
    rule = Choosing(top_k, next_power_of_2(top_k), size, padded_groups, **options)
    router_rounds.launch(cdiv(tokens, tile.rows), tile, logits, bias, weights, ids, rule)
    return weights, ids


moe_step.register(BACKEND, _MAX_EXPERTS)
