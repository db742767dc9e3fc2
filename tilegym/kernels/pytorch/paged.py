from typing import Any

import torch
from torch import Tensor

from tilegym.kernels.pytorch.attention import attention
from tilegym.kernels.pytorch.common import can_check_values, reference, widened, without_autocast


@reference
def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    *,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    **options: Any,
) -> Any:
    """`attention` on a contiguous copy of each row's pages."""
    count, size = k_pages.shape[:2]
    firsts = torch.arange(block_table.shape[1], device=q.device) * size
    lengths = kv_lens.clamp(0, block_table.shape[1] * size)
    is_used = firsts < lengths[:, None]
    window, offset = options["window"], options["q_offset"]
    if window is not None:
        first = lengths - q.shape[2] if offset is None else torch.zeros_like(lengths) + offset
        is_used = is_used & (firsts + size > first[:, None] - window + 1)
    pages = block_table.clamp(0, count - 1)
    if can_check_values(block_table) and (strays := block_table[is_used & (pages != block_table)]).numel():
        raise ValueError(f"block_table: expected pages from 0 to {count - 1} for the visible tokens, got {strays}")

    def contiguous(cache: Tensor, scale: Tensor | None) -> Tensor:
        x = cache[pages] if scale is None else widened(cache[pages]) * scale[:, None]
        return torch.where(is_used[:, :, None, None, None], x.to(q.dtype), 0).flatten(1, 2).transpose(1, 2)

    k, v = contiguous(k_pages, k_scale), contiguous(v_pages, v_scale)
    with without_autocast(q):
        return attention(q, k, v, kv_lens=lengths, key_mask=None, segment_ids=None, bias=None, **options)


@reference
def write_kv_pages(
    k: Tensor, v: Tensor, k_pages: Tensor, v_pages: Tensor, slots: Tensor, *, k_scale: Any, v_scale: Any
) -> tuple[Tensor, Tensor]:
    """Dropping a token would mean a wait for the device. So it repeats a kept one, or rewrites what a slot holds."""
    count, size = k_pages.shape[:2]
    if slots.numel() == 0 or count == 0:
        return k_pages, v_pages
    slots = slots.long()
    keeps_all = can_check_values(slots) and all(0 <= slot < count * size for slot in slots.tolist())
    if not keeps_all:
        is_kept = (slots >= 0) & (slots < count * size)
        tokens = torch.where(is_kept, torch.arange(slots.shape[0], device=k.device), is_kept.int().argmax())
        k, v, slots = k[tokens], v[tokens], slots[tokens].clamp(0, count * size - 1)
    at = (slots // size, slots % size)
    for new, pages, scale in ((k, k_pages, k_scale), (v, v_pages, v_scale)):
        x = new if scale is None else widened(new) * (1 / widened(scale))[:, None]
        if pages.element_size() == 1:
            x = x.clamp(torch.finfo(pages.dtype).min, torch.finfo(pages.dtype).max)
        pages[at] = x.to(pages.dtype) if keeps_all else torch.where(is_kept.any(), x.to(pages.dtype), pages[at])
    return k_pages, v_pages
