import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym._torch_internals import is_traced
from tilegym.kernels.pytorch.common import reference, widened, without_autocast
from tilegym.kernels.pytorch.rms_norm import rms_norm


@reference
def attention_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    starts: Tensor | None,
    q_norm_weight: Tensor | None,
    k_norm_weight: Tensor | None,
    eps: float,
    offset: float,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    block_table: Tensor | None,
    interleaved: bool,
    gate: Tensor | None,
) -> Tensor:
    (batch, kv_heads, width), page, half = k.shape, k_cache.shape[2], cos.shape[1] // 2
    slots = page * (1 if block_table is None else block_table.shape[1])

    def normed(x: Tensor, gains: Tensor | None) -> Tensor:
        return x if gains is None else rms_norm(widened(x), (width,), gains, eps, None, offset=offset)

    def gated(out: Tensor) -> Tensor:
        return out if gate is None else out * gate.sigmoid()

    heads = widened(torch.cat((normed(q, q_norm_weight), normed(k, k_norm_weight)), 1))
    turning, rest = heads.split((2 * half, width - 2 * half), -1)
    if interleaved:
        cos, sin = (table[:, :half].repeat_interleave(2, 1) for table in (cos, sin))
        partners = torch.stack((-turning[..., 1::2], turning[..., ::2]), -1).flatten(-2)
    else:
        partners = torch.cat((-turning[..., half:], turning[..., :half]), -1)
    rotated = torch.addcmul(turning * cos[:, None], partners, sin[:, None])
    heads = (torch.cat((rotated, rest), -1) if rest.numel() else rotated).to(q.dtype)
    queries, new_keys = heads.split((q.shape[1], kv_heads), 1)

    is_plain = starts is None and softcap is None and sinks is None and block_table is not None
    if is_plain and (length := _common_length(positions, min(window or slots, slots))):
        assert block_table is not None
        table = block_table[:, : -(-length // page)].clamp(0, k_cache.shape[0] - 1)
        last = (table[:, -1], slice(None), (length - 1) % page)
        k_cache[last], v_cache[last] = new_keys, v
        keys, values = (_gathered(cache, table)[:, :, :length] for cache in (k_cache, v_cache))
        with without_autocast(q):  # a group's heads are the queries of its KV head
            grouped = queries.unflatten(1, (kv_heads, -1))
            return gated(F.scaled_dot_product_attention(grouped, keys, values, scale=scale).flatten(1, 2))

    slot = positions % slots
    if block_table is None:
        rows, keys, values = torch.arange(batch, device=q.device), k_cache, v_cache
        keys[rows, :, slot], values[rows, :, slot] = new_keys, v
    else:
        table = block_table.clamp(0, k_cache.shape[0] - 1)
        at = (table.gather(1, slot.long()[:, None] // page)[:, 0], slice(None), slot % page)
        k_cache[at], v_cache[at] = new_keys, v
        keys, values = _gathered(k_cache, table), _gathered(v_cache, table)
    past = (positions if starts is None else positions - starts.clamp(min=0)).clamp(0, min(window or slots, slots) - 1)
    is_hidden = ((slot[:, None] - torch.arange(slots, device=q.device)) % slots > past[:, None])[:, None]

    with without_autocast(q):
        scores = widened(queries.unflatten(1, (kv_heads, q.shape[1] // kv_heads))) @ widened(keys).mT
        scores = scores * (width**-0.5 if scale is None else scale)
        if softcap is not None:
            scores = softcap * torch.tanh(scores / softcap)
        scores = scores.masked_fill(is_hidden[:, :, None], -torch.inf)
        if sinks is not None:  # one more key, with no value
            scores = torch.cat((scores, sinks.reshape(kv_heads, -1, 1).expand(batch, -1, -1, -1).to(scores.dtype)), -1)
        weights = scores.softmax(-1)[..., :slots].to(v.dtype)
        return gated((weights @ values.masked_fill(is_hidden[..., None], 0)).flatten(1, 2))


def _common_length(positions: Tensor, most: int) -> int | None:
    """If all rows are equally long, no mask is needed. Only on the CPU does it cost nothing to find that out."""
    if positions.device.type != "cpu" or is_traced():
        return None
    lengths = {position + 1 for position in positions.tolist()}
    return lengths.pop() if len(lengths) == 1 and 0 < min(lengths) <= most else None


def _gathered(pages: Tensor, table: Tensor) -> Tensor:
    """`[B,Hkv,tokens,D]`."""
    rows = pages.transpose(1, 2).index_select(0, table.flatten())
    return rows.reshape(len(table), table.shape[1] * pages.shape[2], *rows.shape[2:]).transpose(1, 2)
