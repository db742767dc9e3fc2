"""Choosing a token's experts. A block holds one token's logits, and counts for each expert how many beat it.

That is a square of comparisons, but it has no round that waits for the one before, as taking k maxima would.
"""

from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs import cutile as configs
from tilegym.configs.cutile import RowTile
from tilegym.kernels.cutile.launch import ChainKernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.scores import NEG_INF
from tilegym.kernels.cutile.tile_math import Tile, await_inputs, exp2
from tilegym.kernels.shared.constants import LOG2_E
from tilegym.kernels.shared.router import pairwise_problem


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
        """NaN ranks first, as in torch. As it is, it would lose to nobody, and ranks would repeat."""
        values = ct.gather(logits, (token, which), padding_value=NEG_INF).astype(ct.float32)
        return ct.where(values != values, -NEG_INF, values)

    await_inputs(tile)
    values, others = read(own), read(rivals)
    is_beaten = (others > values) | ((others == values) & (rivals < own))
    ranks = ct.sum(is_beaten.astype(ct.int32), 1, keepdims=True)
    shares = exp2((values - ct.max(others)) * LOG2_E)
    total = ct.sum(ct.where(ranks < ids.shape[1], shares, 0.0) if normalize else shares)
    ct.scatter(weights, (token, ranks), (shares / total).astype(weights.dtype))  # later ranks are out of bounds
    ct.scatter(ids, (token, ranks), own)


@BACKEND.implements("topk_router", declines=pairwise_problem)
def topk_router(logits: Tensor, top_k: int, *, normalize: bool, **_: Any) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    weights, ids = logits.new_empty((tokens, top_k)), logits.new_empty((tokens, top_k), dtype=torch.int64)
    router_top_k.launch(tokens, configs.router(experts), logits, weights, ids, normalize)
    return weights, ids
