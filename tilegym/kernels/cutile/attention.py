"""FlashAttention. A block owns a tile of one head's queries and streams keys and values past it.

The heads that share a KV head are neighbours in the grid, so they find its tiles in the L2 cache. Within a KV head the
last queries go first: under a causal mask they take longest, and the short tiles then fill the gaps at the end.
A few queries on a cache would leave most multiprocessors idle, and go to `decode.py` instead.
"""

from typing import Any

import cuda.tile as ct
import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym._layout import empty_heads_like
from tilegym.configs import cutile as configs
from tilegym.configs.cutile import AttentionTile
from tilegym.kernels.cutile.decode import MAX_QUERIES, launch_decode
from tilegym.kernels.cutile.launch import Kernel, gpu_of
from tilegym.kernels.cutile.online_softmax import Options, Rows, Scoring, add_sink, attend
from tilegym.kernels.cutile.registration import UNTUNED, implements, is_tuned_for
from tilegym.kernels.cutile.tile_math import ZERO, cdiv, suits_tma, uses_tf32
from tilegym.kernels.pytorch.attention import is_plain

MAX_HEAD_DIM = 512


@Kernel
def attention_prefill(
    first_block: int,
    tile: ct.Constant[AttentionTile],
    q: ct.Array,
    k: ct.Array,
    v: ct.Array,
    sinks: ct.Array | None,
    out: ct.Array,
    out_lse: ct.Array | None,
    options: tuple[Any, ...],
    scoring: ct.Constant[Scoring],
    kv_heads: ct.Constant[int],
    group: ct.Constant[int],
) -> None:
    length = ct.int32(q.shape[2])
    query_tiles = ct.cdiv(length, tile.rows)
    rest, member = divmod(first_block + ct.bid(0), group)
    rest, from_end = divmod(rest, query_tiles)
    batch, kv_head = divmod(rest, kv_heads)
    head, index = kv_head * group + member, query_tiles - 1 - from_end

    first = index * tile.rows
    queries = first + ct.arange(tile.rows, dtype=ct.int32)[:, None]
    rows = Rows(batch, kv_head, head, queries, first, ct.minimum(first + tile.rows, length) - 1)
    own = ct.load(q, (batch, head, index, 0), (1, 1, tile.rows, tile.features), padding_mode=ZERO)
    result, peak, total = attend(
        own.reshape((tile.rows, tile.features)), k, v, rows, None, None, Options(*options), scoring, tile
    )
    if sinks is not None:
        result, peak, total = add_sink(result, peak, total, ct.gather(sinks, head).astype(ct.float32))
    ct.store(out, (batch, head, index, 0), result.astype(out.dtype)[None, None, :, :])
    if out_lse is not None:
        ct.scatter(out_lse, (batch, head, queries), peak + ct.log(total))


def _declines(q: Tensor, k: Tensor, v: Tensor, **_: Any) -> str | None:
    return f"it takes head dims up to {MAX_HEAD_DIM}" if max(q.shape[3], v.shape[3]) > MAX_HEAD_DIM else None


def _yields(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> str | None:
    return UNTUNED if q.is_cuda and not is_tuned_for(q) and is_plain(q, k, **options) else None


@implements("attention", declines=_declines, yields=_yields)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    key_mask: Tensor | None,
    kv_lens: Tensor | None,
    q_offset: int | Tensor | None,
    segment_ids: Tensor | None,
    bias: Tensor | None,
    alibi_slopes: Tensor | None,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    batch, heads, queries, features = q.shape
    out = empty_heads_like(q, v.shape[3])
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32) if return_lse else None
    if q.numel():
        if k.shape[2] == 0:  # an array with no elements cannot be described to TMA, so pass one key and hide it
            k, v = (x.new_zeros((*x.shape[:2], 1, x.shape[3])) for x in (k, v))
            key_mask, segment_ids, bias = q.new_zeros((batch, 1), dtype=torch.bool), None, None
        scale = features**-0.5 if scale is None else scale
        q_offsets, shift = (q_offset, 0) if isinstance(q_offset, Tensor) else (None, q_offset)
        bias = None if bias is None else _with_aligned_rows(bias).expand(batch, heads, queries, k.shape[2])
        arrays = (key_mask, kv_lens, q_offsets, segment_ids, bias, alibi_slopes)
        options = (*arrays, -queries if shift is None else shift, window or 0, scale, softcap or 1.0)
        exact_tanh = softcap is not None and (return_lse or q.dtype == torch.float32)
        scoring = Scoring(
            causal, window is not None, softcap is not None, shift is None, scale > 0, uses_tf32(q), exact_tanh
        )
        if queries <= MAX_QUERIES and queries < k.shape[2]:
            launch_decode(q, k, v, sinks, out, lse, options, scoring)
        else:
            tile = configs.attention(gpu_of(q), features, v.shape[3], q.element_size())
            blocks = batch * heads * cdiv(queries, tile.rows)
            attention_prefill.launch(
                blocks, tile, q, k, v, sinks, out, lse, options, scoring, k.shape[1], heads // k.shape[1]
            )
    return out if lse is None else (out, lse)


def _with_aligned_rows(bias: Tensor) -> Tensor:
    """Rows that start on 16-byte boundaries load faster, and spare a compile for each kind of ragged length."""
    bias = bias[tuple(slice(None if stride else 1) for stride in bias.stride())]  # a broadcast is not copied
    keys = bias.shape[3]
    return bias if keys == 1 or suits_tma(bias) else F.pad(bias, (0, -keys % 8))[..., :keys]
