"""Attention as a server runs it: on pages, in float8, and with gpt-oss-20b's sinks or MPT-7B's ALiBi."""

from dataclasses import replace

import torch
from torch import Tensor

from tilegym.cases.attention import attention
from tilegym.cases.case import DTYPE, Case, normal

_FP8 = torch.float8_e4m3fn


def with_sinks(case: Case, heads: int) -> Case:
    return replace(case, make=lambda: (*case.make(), normal(heads)), keywords=("sinks",), on_triton=False)


def with_alibi(case: Case, heads: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        return *case.make(), 2 ** (torch.arange(1, heads + 1) * (-8 / heads))

    return replace(case, make=make, keywords=("alibi_slopes",), on_triton=False)


def in_float8(case: Case) -> Case:
    return replace(
        case, make=lambda: tuple(x.to(_FP8) for x in case.make()), elements=case.elements // 2, on_triton=False
    )


def in_pages(case: Case, size: int, dtype: torch.dtype = DTYPE) -> Case:
    """The same work, with the keys and values in shuffled pages."""

    def make() -> tuple[Tensor, ...]:
        q, k, v = case.make()
        batch, heads, keys, features = k.shape
        pages = (x.view(-1, size, heads, features).to(dtype) for x in (k, v))
        table = torch.randperm(batch * keys // size, dtype=torch.int32).view(batch, -1)
        scales = torch.rand(2, heads) + 0.5 if dtype == _FP8 else ()
        return q, *pages, table, torch.full((batch,), keys, dtype=torch.int32), *scales

    with torch.device("meta"):
        q, *cache = make()
    return replace(
        case,
        op="paged_attention",
        label=f"{case.label}-page{size}",
        make=make,
        elements=2 * q.numel() + sum(x.nbytes for x in cache) // DTYPE.itemsize,
        keywords=("k_scale", "v_scale") if dtype == _FP8 else (),
        on_triton=False,
    )


def cache_write(tokens: int, heads: int, features: int, size: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        slots = torch.randperm(tokens // size)[:, None] * size + torch.arange(size)
        return *normal(2, tokens, heads, features), *normal(2, tokens // size, size, heads, features), slots.flatten()

    return Case("write_kv_pages", f"t{tokens}-page{size}", make, 4 * tokens * (heads * features + 1), on_triton=False)


SCORED = (
    with_sinks(attention("sinks", 1, (64, 8), 8192, 8192, 64), 64),
    with_sinks(attention("sinks-window128", 1, (64, 8), 8192, 8192, 64, window=128), 64),
    with_alibi(attention("alibi", 4, (32, 32), 4096, 4096, 128), 32),
)
FLOAT8 = in_float8(attention("fp8", 4, (28, 4), 4096, 4096, 128))
# Qwen2-7B, as in the contiguous rows, and gpt-oss-20b.
CONTIGUOUS_DECODES = (attention("decode", 32, (28, 4), 1, 8192, 128), attention("decode-d64", 32, (64, 8), 1, 8192, 64))
DECODES = tuple(in_pages(case, 16) for case in CONTIGUOUS_DECODES)
CASES = (
    *SCORED,
    FLOAT8,
    *DECODES,
    in_pages(attention("decode-fp8", 32, (28, 4), 1, 8192, 128), 16, _FP8),
    in_pages(attention("prefill", 4, (28, 4), 2048, 8192, 128), 16),
    cache_write(32768, 8, 64, 16),
)
