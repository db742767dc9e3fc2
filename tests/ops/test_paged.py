import math

import pytest
import torch

from tests.helpers import (
    DEVICE,
    assert_identical,
    check,
    cutile_only,
    each_backend,
    off_by_one,
    on_each_language,
    randn,
    tensor,
    under_test,
)
from tilegym import ops
from tilegym.testing import assert_close

pytestmark = [pytest.mark.usefixtures("kernels"), cutile_only]

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
each_kernel = pytest.mark.parametrize("queries", [3, 70], ids=["decode", "prefill"])

OPTIONS = {
    "causal": lambda: True,
    "scale": lambda: 0.3,
    "window": lambda: 40,
    "softcap": lambda: 1.5,
    "sinks": lambda: tensor([0.5, -math.inf, 4.0, -1.0]),
    "q_offset": lambda: tensor([60, 2]),
    "alibi_slopes": lambda: tensor([0.5, 0.1, 0.02, 0.0]),
}


def cache_of(lengths, size, features=(32, 32), kv_heads=2, dtype=torch.bfloat16):
    """Keys and values as `attention` takes them, and the same in shuffled pages. Whatever is unused is NaN or junk."""
    width = max(lengths) // size + 2
    k, v = (randn(len(lengths), kv_heads, width * size, count, dtype=dtype) for count in features)
    table = torch.randperm(len(lengths) * width, device=DEVICE).view(-1, width)
    pages = [
        torch.full((table.numel(), size, kv_heads, count), math.nan, device=DEVICE).to(dtype) for count in features
    ]
    for row, length in enumerate(lengths):
        for place, first in enumerate(range(0, length, size)):
            for x, cache in zip((k, v), pages, strict=True):
                cache[table[row, place], : length - first] = x[row, :, :length][:, first : first + size].transpose(0, 1)
        table[row, -(-length // size) :] = (-1, 2**40, 0)[row % 3]
    return (k, v), (*pages, table, tensor(lengths))


@pytest.mark.parametrize("names", [(), *((name,) for name in OPTIONS), tuple(OPTIONS)], ids="+".join)
def test_the_reference_is_attention_on_the_tokens_that_the_table_names(names):
    (k, v), cache = cache_of([130, 7], 6, dtype=torch.float64)
    q, options = randn(2, 4, 5, 32, dtype=torch.float64), {name: OPTIONS[name]() for name in names}
    k_scale, v_scale = tensor([0.5, -3.0]), tensor(1.5)
    torch.testing.assert_close(
        ops.paged_attention(q, *cache, k_scale=k_scale, v_scale=v_scale, **options, return_lse=True, backend="pytorch"),
        ops.attention(q, k * k_scale[:, None, None], v * v_scale, kv_lens=cache[3], **options, return_lse=True),
    )


@each_kernel
@pytest.mark.parametrize("size", [1, 6, 16, 48, 256])
def test_page_sizes(size, queries):
    _, cache = cache_of([300, 128, 0, 1], size, kv_heads=1)
    check(ops.paged_attention, randn(4, 2, queries, 32), *cache, causal=True, return_lse=True)


@each_kernel
@pytest.mark.parametrize("names", [(), ("window",), tuple(OPTIONS)], ids="+".join)
def test_options(names, queries):
    options = {name: OPTIONS[name]() for name in names}
    check(ops.paged_attention, randn(2, 4, queries, 32), *cache_of([150, 75], 16)[1], **options, return_lse=True)


@each_kernel
@pytest.mark.parametrize(
    ("dtype", "page_dtype"),
    [(torch.float16,) * 2, (torch.float32,) * 2, (torch.bfloat16, E4M3), (torch.float16, E5M2), (torch.float32, E4M3)],
    ids=str,
)
def test_dtypes_and_scales(dtype, page_dtype, queries):
    _, cache = cache_of([150], 16, dtype=page_dtype)
    scales = {"k_scale": tensor([0.25, -2.0]), "v_scale": tensor(0.5)}  # which the reference applies exactly
    check(ops.paged_attention, randn(1, 4, queries, 32, dtype=dtype), *cache, **scales, causal=True, return_lse=True)


@each_kernel
@pytest.mark.parametrize(
    ("heads", "features"), [((14, 2), (72, 72)), ((1, 1), (36, 32)), ((1, 1), (192, 128)), ((2, 1), (512, 512))]
)
def test_odd_heads(heads, features, queries):
    _, cache = cache_of([77], 16, features, heads[1])
    check(ops.paged_attention, randn(1, heads[0], queries, features[0]), *cache, causal=True)


def test_a_batch_that_needs_no_split():
    _, cache = cache_of([260, 129, 128] + [5] * 14, 16, (16, 16), 4)
    check(ops.paged_attention, randn(17, 4, 1, 16), *cache, causal=True, window=200)


@each_kernel
@pytest.mark.parametrize("layout", ["heads first", "keys beside values", "keys and values differ"])
def test_layouts(layout, queries):
    _, (k, v, table, lengths) = cache_of([200, 50], 48)
    q = randn(2, 4, queries, 32)
    expected = check(ops.paged_attention, q, k, v, table, lengths)
    if layout == "keys beside values":
        k, v = torch.stack((k, v), 1).unbind(1)
    else:
        v = v.transpose(1, 2).contiguous().transpose(1, 2)
        k = k.transpose(1, 2).contiguous().transpose(1, 2) if layout == "heads first" else k
    table = table.clamp(max=99).int().T.contiguous().T
    assert_identical(ops.paged_attention(q, k, v, table, lengths.int(), backend=under_test()), expected)


@each_kernel
@pytest.mark.parametrize(
    "view",
    [off_by_one, lambda x: x.mT.contiguous().mT, lambda x: x[:1].expand_as(x)],
    ids=["offset", "features first", "expanded"],
)
def test_pages_that_tma_cannot_read(view, queries):
    k, v = randn(2, 4, 48, 2, 32)
    check(ops.paged_attention, randn(1, 4, queries, 32), k, view(v), tensor([[3, 0, 1]]), tensor([100]))


@each_kernel
@each_backend
def test_pages_before_the_window_may_be_freed(queries, backend):
    _, (k, v, table, lengths) = cache_of([200 + queries, 42], 16)
    q, options = randn(2, 4, queries, 32), {"causal": True, "window": 25, "backend": backend}
    expected = ops.paged_attention(q, k, v, table, lengths, **options)
    freed = table[0, :11]  # the first query sees tokens 176 to 200
    k[freed], v[freed] = math.nan, math.nan
    freed[1::2] = -1
    assert_identical(ops.paged_attention(q, k, v, table, lengths, **options), expected)


@each_kernel
def test_a_bad_table_leads_nowhere_outside_the_pages(queries):
    space = torch.full((2, 6, 16, 2, 32), math.nan, device=DEVICE).bfloat16()
    k, v = space[:, 1:-1].fill_(1)
    args = (randn(2, 4, queries, 32), k, v, tensor([[-1, 4, 2**40], [-(2**63), 2**31, 5]]), tensor([48, 2**40]))
    assert (ops.paged_attention(*args, backend=under_test()) == 1).all()
    with pytest.raises(ValueError, match=r"^block_table: expected pages from 0 to 3"):
        ops.paged_attention(*(x.cpu() for x in args), backend="pytorch")


@each_kernel
def test_a_table_with_no_pages(queries):
    _, (k, v, table, lengths) = cache_of([5], 16)
    out, lse = check(ops.paged_attention, randn(1, 4, queries, 32), k, v, table[:, :0], lengths, return_lse=True)
    assert not out.any()
    assert (lse == -math.inf).all()


@each_backend
def test_autocast_takes_an_fp32_q_with_bf16_pages(backend):
    q, (_, cache) = randn(1, 4, 3, 32), cache_of([20], 16)
    expected = ops.paged_attention(q, *cache, backend=backend)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_identical(ops.paged_attention(q.float(), *cache, backend=backend), expected)


@pytest.mark.parametrize(
    ("argument", "make", "error"),
    [
        ("q", lambda: randn(1, 3, 1, 32), ValueError),
        ("q", lambda: randn(1, 4, 1, 32, dtype=E4M3), TypeError),
        ("k_pages", lambda: randn(2, 16, 2, 32, dtype=torch.float16), TypeError),
        ("v_pages", lambda: randn(2, 16, 2, 32, dtype=E4M3), TypeError),
        ("v_pages", lambda: randn(2, 16, 2, 0), ValueError),
        ("v_scale", lambda: 2.0, TypeError),
        ("window", lambda: 0, ValueError),
    ],
)
def test_bad_input(argument, make, error):
    names = ("q", "k_pages", "v_pages", "block_table", "kv_lens")
    arguments = dict(zip(names, (randn(1, 4, 1, 32), *cache_of([5], 16)[1]), strict=True))
    with pytest.raises(error, match=f"^{argument}: expected"):
        ops.paged_attention(**{**arguments, argument: make()}, backend=under_test())


@on_each_language
@each_backend
@pytest.mark.parametrize("slots", [[9, -1, 0, 23, 24, 2**32 + 1, -(2**63), 10], [-1, 24]], ids=["some", "none"])
@pytest.mark.parametrize(
    ("dtype", "features"), [(torch.bfloat16, (72, 24)), (torch.float32, (8, 520)), (E4M3, (32, 32))]
)
def test_the_write_fills_the_slots_in_range_and_no_others(dtype, features, slots, backend):
    if (dtype, backend) == (E4M3, "triton"):
        pytest.skip("triton takes no float8 pages")
    news = [
        randn(len(slots), 3, 2 * count, dtype=torch.bfloat16 if dtype == E4M3 else dtype)[..., count:]
        for count in features
    ]
    spaces = [randn(6, 3, 6, count, dtype=dtype).transpose(1, 2) for count in features]
    scales, expected = (tensor([0.5, 4.0, -1.0]), tensor([0.25])), [space.clone() for space in spaces]
    for token, slot in enumerate(slots):
        for new, space, scale in zip(news, expected, scales, strict=True):
            if 0 <= slot < 24:
                space[1 + slot // 6, slot % 6] = (new[token] / scale[:, None]).to(dtype)
    pages = [space[1:-1] for space in spaces]
    results = ops.write_kv_pages(*news, *pages, tensor(slots), k_scale=scales[0], v_scale=scales[1], backend=backend)
    assert results[0] is pages[0]
    assert results[1] is pages[1]
    assert_identical([x.float() for x in spaces], [x.float() for x in expected])


@each_backend
@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_the_write_saturates_float8_and_keeps_nan(dtype, backend):
    k, limit = tensor([[[1e30, -math.inf, math.nan, 1.0]]]), torch.finfo(dtype).max
    pages = ops.write_kv_pages(k, k, *randn(2, 1, 1, 1, 4, dtype=dtype), tensor([0], torch.int32), backend=backend)
    for page in pages:
        torch.testing.assert_close(page.float().flatten(), tensor([limit, -limit, math.nan, 1.0]), equal_nan=True)


def test_the_write_refuses_expanded_pages():
    k, pages = randn(1, 2, 8), randn(1, 4, 2, 8)
    with pytest.raises(ValueError, match=r"^v_pages: expected a tensor that can be written"):
        ops.write_kv_pages(k, k, pages, pages[:, :1].expand_as(pages), tensor([0]))


def test_torch_compile_sees_the_write_before_attention_reads_it():
    def serve(q, k, v, k_pages, v_pages):
        ops.write_kv_pages(k, v, k_pages, v_pages, tensor([8, 9, 10, 11, 0, 1]))
        return ops.paged_attention(q, k_pages, v_pages, tensor([[2, 0]]), tensor([6]), causal=True)

    q, (k, v) = randn(1, 2, 6, 16, dtype=torch.float32), randn(2, 6, 1, 16, dtype=torch.float32)
    expected = ops.attention(q.double(), *(x.double().transpose(0, 1)[None] for x in (k, v)), causal=True)
    for function in (serve, torch.compile(serve, fullgraph=True, backend="aot_eager")):
        pages = [torch.full((3, 4, 1, 16), math.nan, device=DEVICE) for _ in range(2)]
        assert_close(function(q, k, v, *pages), expected)
        assert_identical(pages[1][2], v[:4])


@pytest.mark.large
@each_kernel
def test_the_last_pages_of_a_huge_cache(queries):
    count = 2**31 // (16 * 8 * 128) + 8
    pages = [torch.empty((count, 16, 8, 128), dtype=torch.bfloat16, device="cuda") for _ in range(2)]
    q, (k, v) = randn(1, 8, queries, 128), randn(2, 100, 8, 128)
    table, lengths = torch.arange(7, device="cuda")[None], tensor([100])
    ops.write_kv_pages(k, v, *pages, torch.arange(100, device="cuda") + (count - 7) * 16, backend=under_test())
    assert_identical(pages[1][-7:].flatten(0, 1)[:100], v)
    alone = check(ops.paged_attention, q, *(x[-7:].clone() for x in pages), table, lengths)
    assert_close(ops.paged_attention(q, *pages, table + count - 7, lengths, backend=under_test()), alone)
