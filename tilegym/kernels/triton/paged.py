"""Writing to a paged cache. A row of the tile is one head of one token, so a tile is full at any number of heads."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tilegym.backend.tracing import is_traced
from tilegym.configs.triton import paged as configs
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.decoding import UNSEEN_WRITE
from tilegym.kernels.shared.operands import cdiv
from tilegym.kernels.triton.arrays import Array, MaybeArray, Record, Tile, fetch, load, span, store
from tilegym.kernels.triton.launch import Kernel
from tilegym.kernels.triton.registration import BACKEND


@Kernel
def pages_write(
    tile: tl.constexpr,
    k: Array,
    v: Array,
    k_pages: Array,
    v_pages: Array,
    slots: Array,
    k_scale: MaybeArray,
    v_scale: MaybeArray,
    tokens: int,
    pages: int,
    kv_heads: tl.constexpr,
    page_size: tl.constexpr,
    features: tl.constexpr,
    value_features: tl.constexpr,
) -> None:
    rows = span(tl.program_id(0), tile.rows)[:, None]
    token, head = rows // kv_heads, rows % kv_heads
    slot = fetch(slots, (token,), token < tokens).to(tl.int64)
    is_kept = (token < tokens) & (slot >= 0) & (slot // page_size < pages)
    source, target = (token, head), (slot // page_size, slot % page_size, head)
    _write(tile, k, k_pages, k_scale, source, target, is_kept, features)
    _write(tile, v, v_pages, v_scale, source, target, is_kept, value_features)


@triton.jit
def _write(
    tile: tl.constexpr,
    new: Array,
    cache: Array,
    scale: MaybeArray,
    source: Record,
    target: Record,
    is_kept: Tile,
    features: tl.constexpr,
) -> None:
    for start in range(0, features, tile.columns):
        feature = start + tl.arange(0, tile.columns)[None, :]
        mask = is_kept & (feature < features)
        x = fetch(new, source + (feature,), mask)
        if scale is not None:
            x = x * (1 / tl.where(is_kept, load(scale, (source[1],), is_kept), 1))
        store(cache, target + (feature,), x, mask)


def _declines_write(k: Tensor, v: Tensor, k_pages: Tensor, *_: Any, **__: Any) -> str | None:
    if k_pages.element_size() == 1:
        return "it takes no float8 pages"
    return UNSEEN_WRITE if is_traced() else None


@BACKEND.implements("write_kv_pages", declines=_declines_write)
def write_kv_pages(
    k: Tensor, v: Tensor, k_pages: Tensor, v_pages: Tensor, slots: Tensor, *, k_scale: Any, v_scale: Any
) -> tuple[Tensor, Tensor]:
    (tokens, kv_heads, features), (pages, page_size, _, value_features) = k.shape, v_pages.shape
    if tokens and pages:
        tile = configs.pages_write(gpu_of(k), max(features, value_features))
        arrays, sizes = (k, v, k_pages, v_pages, slots, k_scale, v_scale), (page_size, features, value_features)
        pages_write.launch(cdiv(tokens * kv_heads, tile.rows), tile, *arrays, tokens, pages, kv_heads, *sizes)
    return k_pages, v_pages
