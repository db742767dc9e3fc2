"""Attention over a cache that is kept in pages, and the write that fills it."""

from typing import Any

from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._attention import checked_offset, checked_scoring, results_of
from tilegym.ops._checks import (
    FLOAT8S,
    INDICES,
    autocast,
    check_like,
    check_shape,
    check_tensor,
    check_writable,
    format_shape,
)
from tilegym.ops._out import mark_written

_PAGED_ATTENTION = get_op("paged_attention")
_WRITE_KV_PAGES = get_op("write_kv_pages")


@built_in(
    _PAGED_ATTENTION,
    "Tensor q, Tensor k_pages, Tensor v_pages, Tensor block_table, Tensor kv_lens, bool causal, float? scale, "
    "SymInt? window, float? softcap, Tensor? sinks, Tensor? q_offset, Tensor? alibi_slopes, Tensor? k_scale, "
    "Tensor? v_scale, bool return_lse",
    results_of,
)
def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    q_offset: int | Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`attention` over keys and values that lie in pages, for prefill or decode.

    It has no backward kernel.

    Args:
        q: `[B,Hq,Sq,D]`, in any float dtype. For rows with fewer than Sq queries, pad it at the end and give each row's
            first position as `q_offset`. Autocast casts q if its dtype is not the pages', and never the pages.
        k_pages, v_pages: `[P,page,Hkv,D]` and `[P,page,Hkv,Dv]`, both in q's dtype or in one float8, at any page size
            and strides. For a cache with the heads first, pass `cache.transpose(1, 2)`.
        block_table: `[B,N]`, int32 or int64. Token t of row b lies at `t % page` in page `block_table[b, t // page]`.
            Entries for pages past a row's length, or wholly before its first query's window, may hold anything, and
            those pages may be NaN. Any other entry outside 0..P-1 raises on the CPU. On a GPU that row's result is
            undefined, but no read is out of bounds.
        kv_lens: `[B]`, int32 or int64: each row's tokens, the queries' own included. The rest of its last page may be
            NaN.
        causal: as in `attention`, and so are `scale`, `window`, `softcap`, `sinks`, `q_offset`, `alibi_slopes` and
            `return_lse`.
        k_scale: `[Hkv]`, or one element: a key is what its page holds, times this. Likewise `v_scale`.

    Returns:
        `[B,Hq,Sq,Dv]` in q's dtype. With `return_lse`, the pair of that and an fp32 `[B,Hq,Sq]`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> pages = torch.zeros(2, 100, 16, 2, 64).unbind()
        >>> table, positions = torch.tensor([[7, 3], [42, 9]]), torch.tensor([20, 5])  # a new token for each row
        >>> slots = table[torch.arange(2), positions // 16] * 16 + positions % 16
        >>> pages = ops.write_kv_pages(*torch.randn(2, 2, 2, 64), *pages, slots)
        >>> ops.paged_attention(torch.randn(2, 8, 1, 64), *pages, table, positions + 1, causal=True).shape
        torch.Size([2, 8, 1, 64])
    """
    check_tensor("q", q)
    if isinstance(k_pages, Tensor) and k_pages.dtype != q.dtype:  # a cast of the pages would copy the whole cache
        (q,) = autocast(q)
    check_shape("q", q, "B", "Hq", "Sq", "D")
    _check_pages(k_pages, v_pages, q)
    check_shape("k_pages", k_pages, "P", "page", "Hkv", q.shape[3])
    batch, heads, kv_heads = q.shape[0], q.shape[1], k_pages.shape[2]
    if k_pages.shape[0] == 0:
        raise ValueError("k_pages: expected at least one page, got none")
    if heads == 0 or heads % kv_heads:
        raise ValueError(f"q: expected a multiple of the pages' {kv_heads} heads, got {heads}")
    check_tensor("block_table", block_table, INDICES, beside=q)
    check_shape("block_table", block_table, batch, "N")
    check_tensor("kv_lens", kv_lens, INDICES, beside=q)
    check_shape("kv_lens", kv_lens, batch)
    options = {
        **checked_scoring(q, causal, scale, window, softcap, sinks, alibi_slopes, return_lse),
        **_checked_scales(k_scale, v_scale, k_pages),
        "q_offset": None if q_offset is None else checked_offset(q_offset, q),
    }
    return _PAGED_ATTENTION(backend, (q, k_pages, v_pages, block_table, kv_lens), options)


@built_in(
    _WRITE_KV_PAGES,
    "Tensor k, Tensor v, Tensor(a!) k_pages, Tensor(b!) v_pages, Tensor slots, Tensor? k_scale, Tensor? v_scale",
    lambda k, v, k_pages, v_pages, *_, **__: (k_pages, v_pages),
)
def write_kv_pages(
    k: Tensor,
    v: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """**Write** new tokens' keys and values to the pages that `paged_attention` reads.

    It has no backward kernel. Under `torch.compile` the `pytorch` backend serves it, so that the compiler sees the
    write.

    Args:
        k, v: `[T,Hkv,D]` and `[T,Hkv,Dv]`, in one float dtype.
        k_pages, v_pages: `[P,page,Hkv,D]` and `[P,page,Hkv,Dv]`, both in that dtype or in one float8.
        slots: `[T]`. Token t goes to place `slots[t] % page` of page `slots[t] // page`. A slot that is out of range,
            such as -1, writes nothing. One that is named twice gets an undefined mix of both tokens.
        k_scale: `[Hkv]`, or one element: the pages get k over this. Likewise `v_scale`. Float8 saturates.

    Returns:
        `(k_pages, v_pages)`.

    Raises:
        TypeError, ValueError: an argument has the wrong type, dtype, device or shape.

    Example:
        >>> k, v = torch.randn(2, 1, 2, 64)
        >>> k_pages, v_pages = ops.write_kv_pages(k, v, *torch.zeros(2, 4, 16, 2, 64), torch.tensor([35]))
        >>> torch.equal(k_pages[2, 3], k[0])
        True
    """
    check_tensor("k", k)
    check_shape("k", k, "T", "Hkv", "D")
    check_like("v", v, k)
    check_shape("v", v, *k.shape[:2], "Dv")
    _check_pages(k_pages, v_pages, k)
    for name, pages, new in (("k_pages", k_pages, k), ("v_pages", v_pages, v)):
        check_shape(name, pages, "P", "page", *new.shape[1:])
        check_writable(name, pages)
    check_tensor("slots", slots, INDICES, beside=k)
    check_shape("slots", slots, k.shape[0])
    scales = _checked_scales(k_scale, v_scale, k_pages)
    mark_written(k_pages, v_pages)
    return _WRITE_KV_PAGES(backend, (k, v, k_pages, v_pages, slots), scales)


def _check_pages(k_pages: Tensor, v_pages: Tensor, first: Tensor) -> None:
    check_tensor("k_pages", k_pages, FLOAT8S | {first.dtype}, beside=first)
    check_shape("k_pages", k_pages, "P", "page", "Hkv", "D")
    check_tensor("v_pages", v_pages, frozenset((k_pages.dtype,)), beside=first)
    check_shape("v_pages", v_pages, *k_pages.shape[:3], "Dv")
    for name, pages in (("k_pages", k_pages), ("v_pages", v_pages)):
        if min(pages.shape[1:]) == 0:
            raise ValueError(f"{name}: expected room in each page, got shape {format_shape(pages.shape)}")


def _checked_scales(k_scale: Tensor | None, v_scale: Tensor | None, pages: Tensor) -> dict[str, Tensor | None]:
    scales, heads = {"k_scale": k_scale, "v_scale": v_scale}, pages.shape[2]
    for name, scale in scales.items():
        if scale is not None:
            check_tensor(name, scale, beside=pages)
            if scale.numel() == 1:
                scales[name] = scale.reshape(1).expand(heads)
            else:
                check_shape(name, scale, heads)
    return scales
