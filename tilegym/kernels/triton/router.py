"""Choosing a token's experts. A block holds one token's logits, and counts for each expert how many beat it.

That is a square of comparisons, but it has no round that waits for the one before, as taking k maxima would.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilegym.configs.triton import router as configs
from tilegym.kernels.shared import defers, moe_step
from tilegym.kernels.shared.router import MAX_PAIRWISE_EXPERTS, pairwise_problem
from tilegym.kernels.triton.arrays import Array, Size, Tile, address, store
from tilegym.kernels.triton.launch import ChainKernel
from tilegym.kernels.triton.registration import BACKEND
from tilegym.kernels.triton.tile_math import INF, LOG2_E, NEG_INF, await_inputs


@ChainKernel
def router_top_k(
    tile: tl.constexpr, logits: Array, weights: Array, ids: Array, experts: Size, top_k: Size, normalize: tl.constexpr
) -> None:
    token, own, rivals = tl.program_id(0), tl.arange(0, tile.columns)[:, None], tl.arange(0, tile.columns)[None, :]
    await_inputs(tile)
    values, others = _read(logits, token, own, experts), _read(logits, token, rivals, experts)
    is_beaten = (others > values) | ((others == values) & (rivals < own))
    ranks = tl.sum(is_beaten.to(tl.int32), 1, keep_dims=True)
    shares = tl.exp2((values - tl.max(others, 1, keep_dims=True)) * LOG2_E)
    total = tl.sum(tl.where(ranks < top_k, shares, 0.0) if normalize else shares, 0, keep_dims=True)
    store(weights, (token, ranks), shares / total, ranks < top_k)
    store(ids, (token, ranks), own, ranks < top_k)


@triton.jit
def _read(logits: Array, token: Tile, which: Tile, experts: Size) -> Tile:
    """NaN ranks first, as in torch. As it is, it would lose to nobody, and ranks would repeat."""
    values = tl.load(address(logits, (token, which)), which < experts, NEG_INF).to(tl.float32)
    return tl.where(values == values, values, INF)


@BACKEND.implements("topk_router", declines=pairwise_problem, defers=defers.pairwise_router)
def topk_router(logits: Tensor, top_k: int, *, normalize: bool, **_: Any) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    weights, ids = logits.new_empty((tokens, top_k)), logits.new_empty((tokens, top_k), dtype=torch.int64)
    router_top_k.launch(tokens, configs.router(experts), logits, weights, ids, experts, top_k, normalize)
    return weights, ids


moe_step.register(BACKEND, MAX_PAIRWISE_EXPERTS)
