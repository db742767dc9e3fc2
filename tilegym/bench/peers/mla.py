"""The peer of latent attention in prefill."""

import functools

import torch
from torch import Tensor
from torch.nn.attention import flex_attention

from tilegym.bench.contest import Function
from tilegym.bench.peers.registry import Peers, compiled, peers_for
from tilegym.cases import Case


@peers_for("mla")
def _of_prefill(case: Case, backend: str) -> Peers:
    return {"flex": lambda: _flex_on_joined_heads(case.options["is_causal"])}


def _flex_on_joined_heads(causal: bool) -> Function:
    """flex_attention takes one product per score, so the parts are joined first, within its graph."""

    @functools.cache
    def mask_for(length: int) -> flex_attention.BlockMask:
        return flex_attention.create_block_mask(lambda _b, _h, query, key: key <= query, None, None, length, length)

    @compiled
    def attend(q: Tensor, k: Tensor, v: Tensor, qpe: Tensor, kpe: Tensor, mask: flex_attention.BlockMask) -> object:
        keys = torch.cat((k, kpe.expand(-1, k.shape[1], -1, -1)), 3)
        return flex_attention.flex_attention(torch.cat((q, qpe), 3), keys, v, block_mask=mask)

    return lambda q, *rest: attend(q, *rest, mask_for(q.shape[2]) if causal else None)
