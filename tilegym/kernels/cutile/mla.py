"""Latent attention in prefill: FlashAttention with two products per score.

Tile sides are powers of two, so joining 128 features with 64 rotary ones would pad them to 256, and would first copy
the shared rotary keys to every head. Here each part has its own tile, and both products go to one accumulator.

Under a causal mask the last queries take longest. The heads are taken in bands whose keys fit the L2 cache, and within
a band the last queries go first, so that short tiles fill the gaps at the end.
"""

import math
from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym._layout import MAX_HEAD_DIM, empty_heads_like
from tilegym.configs import next_power_of_2
from tilegym.configs.cutile import mla as configs
from tilegym.configs.cutile.mla import LatentTile
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.online_softmax import weigh
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.scores import NEG_INF, load_head, store_head
from tilegym.kernels.cutile.sequences import find_query_tile
from tilegym.kernels.cutile.tile_math import dot, down
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.constants import LOG2_E
from tilegym.kernels.shared.operands import cdiv, uses_tf32

MAX_ROTARY_FEATURES = 128
_KEYS_PER_BAND = 32768  # 16 MiB of keys and values with 128 features each


@Kernel
def mla_prefill(
    first_block: int,
    tile: ct.Constant[LatentTile],
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    qpe: ct.Array,
    kpe: ct.Array,
    out: ct.Array,
    out_sums: ct.Array | None,
    unit2: float,
    band: int,
    causal: ct.Constant[bool],
    tf32: ct.Constant[bool],
) -> None:
    heads, length = ct.int32(q.shape[1]), ct.int32(k.shape[2])
    batch, _, head, own, _ = find_query_tile(first_block + ct.bid(0), q, k, None, heads // band, band, tile.rows)
    kv_head = head // (heads // ct.int32(k.shape[1]))
    queries = load_head(q, (batch, head, own), (tile.rows, tile.features))
    rotary_queries = load_head(qpe, (batch, head, own), (tile.rows, tile.rotary_features))

    # How many keys each row sees, and the first and the last row.
    reach, least, most = length, length, length
    if causal:
        reach = ct.minimum(own * tile.rows + 1 + ct.arange(tile.rows, dtype=ct.int32)[:, None], length)
        least, most = ct.minimum(own * tile.rows + 1, length), ct.minimum((own + 1) * tile.rows, length)

    row_max, total = ct.full((tile.rows, 1), NEG_INF, ct.float32), ct.zeros((tile.rows, 1), ct.float32)
    weighted = ct.zeros((tile.rows, tile.value_features), ct.float32)
    for index in range(ct.cdiv(most, tile.keys)):
        keys = load_head(k, (batch, kv_head, index), (tile.keys, tile.features), tile.latency)
        rotary_keys = load_head(kpe, (batch, 0, index), (tile.keys, tile.rotary_features), tile.latency)
        scores = dot(queries, keys.transpose(), ct.zeros((tile.rows, tile.keys), ct.float32), tf32)
        scores = dot(rotary_queries, rotary_keys.transpose(), scores, tf32)
        if index >= least // tile.keys:
            columns = index * tile.keys + ct.arange(tile.keys, dtype=ct.int32)[None, :]
            scores = ct.where(columns < reach, scores, NEG_INF)
        row_max, weights, decay = weigh(scores, row_max, unit2, True)
        values = load_head(v, (batch, kv_head, index), (tile.keys, tile.value_features), tile.latency)
        total = total * decay + ct.sum(weights, 1, keepdims=True)
        weighted = dot(weights.astype(v.dtype), values, weighted * decay, tf32)
    store_head(out, (batch, head, own), weighted * (1 / total))
    if out_sums is not None:
        ct.scatter(out_sums, (0, batch, head, down(own, tile.rows)), row_max * (unit2 / LOG2_E))
        ct.scatter(out_sums, (1, batch, head, down(own, tile.rows)), total)


def too_wide(q: Tensor, v: Tensor, qpe: Tensor) -> str | None:
    if max(q.shape[-1], v.shape[-1]) > MAX_HEAD_DIM or qpe.shape[-1] > MAX_ROTARY_FEATURES:
        return f"it takes head dims up to {MAX_HEAD_DIM}, and up to {MAX_ROTARY_FEATURES} rotary features"
    return None


def _declines(q: Tensor, k: Tensor, v: Tensor, qpe: Tensor, *_: Any) -> str | None:
    return too_wide(q, v, qpe)


@BACKEND.implements("mla", declines=_declines)
def mla(q: Tensor, k: Tensor, v: Tensor, qpe: Tensor, kpe: Tensor, is_causal: bool, scaling: float) -> Tensor:
    return _launch(None, q, k, v, qpe, kpe, is_causal, scaling)


@BACKEND.implements_training_op
def mla_forward(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    sums = q.new_zeros((2, *q.shape[:3]), dtype=torch.float32)  # and so they stay if there is no key
    return _launch(sums, q, *rest), sums


def _launch(
    sums: Tensor | None, q: Tensor, k: Tensor, v: Tensor, qpe: Tensor, kpe: Tensor, is_causal: bool, scaling: float
) -> Tensor:
    (batch, heads, queries, features), keys = q.shape, k.shape[2]
    out = empty_heads_like(q, v.shape[3])
    if out.numel() == 0 or keys == 0:
        return out.zero_()
    if scaling <= 0:  # the kernel finds a row's maximum before it scales, so the queries take the sign
        q, qpe, scaling = (-q, -qpe, -scaling) if scaling else (q * 0, qpe * 0, 1.0)
    tile = configs.mla(gpu_of(q), features, v.shape[3], qpe.shape[3], q.element_size())
    band = math.gcd(heads, next_power_of_2(_KEYS_PER_BAND // keys))
    blocks = batch * heads * cdiv(queries, tile.rows)
    mla_prefill.launch(blocks, tile, q, k, v, qpe, kpe, out, sums, scaling * LOG2_E, band, is_causal, uses_tf32(q))
    return out
