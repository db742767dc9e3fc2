import contextlib
import math

import pytest
import torch

from tests.helpers import (
    DEVICE,
    assert_identical,
    cutile_only,
    each_backend,
    each_dtype,
    off_by_one,
    randn,
    tensor,
    under_test,
)
from tilegym import ops
from tilegym.backend.launching import chained
from tilegym.kernels.cutile import launch
from tilegym.kernels.shared import decoding
from tilegym.testing import assert_close
from tilegym.testing.accuracy import exact_result

pytestmark = pytest.mark.usefixtures("kernels")


def inputs(positions, slots, heads=(4, 2), width=32, dtype=torch.bfloat16):
    batch, (own, shared) = len(positions), heads
    angles = randn(batch, width // 2, dtype=torch.float32).repeat(1, 2)
    new = (randn(batch, count, width, dtype=dtype) for count in (own, shared, shared))
    caches = (randn(batch, shared, slots, width, dtype=dtype) for _ in range(2))
    return [*new, *caches, tensor(positions), angles.cos().to(dtype), angles.sin().to(dtype)]


def step(*args, **options):
    """The result and the caches after it, on copies."""
    caches = [cache.clone() for cache in args[3:5]]
    return ops.attention_step(*args[:3], *caches, *args[5:], **options), *caches


def check(args, **options):
    results = step(*args, **options, backend=under_test())
    others = step(*args, **options, backend="pytorch"), exact_result(step, *args, **options)
    for actual, pytorch, exact in zip(results, *others, strict=True):
        assert_close(actual, exact, pytorch=pytorch)
    return results


def drafts(lengths, count, heads=(4, 2), width=32, dtype=torch.bfloat16):
    """The arguments for `count` next tokens of each sequence, and the options. Nothing is stored past a length."""
    args, entries = (
        inputs([n + i for n in lengths for i in range(count)], 1, heads, width, dtype),
        max(lengths) // 16 + 2,
    )
    pool = randn(2, len(lengths), entries * 16, heads[1], width, dtype=dtype)
    for row, length in enumerate(lengths):
        pool[:, row, length:] = math.nan
    args[3:6] = *(pages.view(-1, 16, heads[1], width).transpose(1, 2) for pages in pool), args[5].int()
    table = torch.arange(len(lengths) * entries, device=DEVICE, dtype=torch.int32).view(-1, entries)
    return args, {"block_table": table.repeat_interleave(count, 0), "query_length": count}


def check_drafts(args, options, backend):
    """Against one token after another."""
    count, table = options["query_length"], options["block_table"]

    def in_turn(*args, backend):
        (*new, k_cache, v_cache), out = args[:5], torch.empty_like(args[0])
        caches = [k_cache.clone(), v_cache.clone()]
        for rows in (slice(first, None, count) for first in range(count)):
            own = options | {"block_table": table[rows], "query_length": 1, "backend": backend}
            out[rows] = ops.attention_step(*(x[rows] for x in new), *caches, *(x[rows] for x in args[5:]), **own)
        return out, *(cache.nan_to_num() for cache in caches)

    out, *caches = step(*args, **options, backend=backend)
    results = (out, *(cache.nan_to_num() for cache in caches))
    for actual, pytorch, exact in zip(
        results, in_turn(*args, backend="pytorch"), exact_result(in_turn, *args), strict=True
    ):
        assert_close(actual, exact, pytorch=pytorch)


@each_backend
@pytest.mark.parametrize("window", [None, 2])
def test_a_drafts_tokens_see_each_other(window, backend):
    args, options = drafts([0, 14, 40], 4)
    check_drafts(args, options | {"window": window}, backend)


@cutile_only
def test_a_query_length_needs_a_table_and_whole_sequences():
    args, options = drafts([5], 4)
    with pytest.raises(ValueError, match=r"query_length: .* divisor of 4 rows, got 3"):
        step(*args, **options | {"query_length": 3})
    with pytest.raises(ValueError, match=r"query_length: .*`block_table`"):
        step(*inputs([1, 2], 8), query_length=2)


@each_backend
@pytest.mark.parametrize(("slots", "window"), [(12, None), (12, 3), (5, 5), (5, None)])
def test_steps_equal_attention_over_the_whole_sequence(slots, window, backend):
    q, k, v = (randn(2, heads, 12, 16, dtype=torch.float32) for heads in (4, 2, 2))
    angles, gains = randn(2, 12, 8, dtype=torch.float32).repeat(1, 1, 2), randn(2, 16, dtype=torch.float32)
    starts, options = tensor([0, 4]), {"scale": 0.3, "softcap": 2.0, "sinks": randn(4) if window else None}
    normed = (ops.rms_norm(x.double(), None, gain, 1e-2, offset=1.0) for x, gain in ((q, gains[0]), (k, gains[1])))
    turned = ops.rope(*normed, angles.cos().double(), angles.sin().double())
    real = torch.arange(12, device=DEVICE) >= starts[:, None]
    expected = ops.attention(*turned, v.double(), causal=True, window=window or slots, key_mask=real, **options)

    options |= {"q_norm_weight": gains[0], "k_norm_weight": gains[1], "eps": 1e-2, "offset": 1.0, "window": window}
    caches = torch.full((2, 2, 2, slots, 16), math.nan, device=DEVICE)
    for t in range(12):
        new, tables = (q[:, :, t], k[:, :, t], v[:, :, t]), (angles[:, t].cos(), angles[:, t].sin())
        out = ops.attention_step(*new, *caches, tensor([t, t]), *tables, starts=starts, **options, backend=backend)
        assert_close(out[real[:, t]], expected[:, :, t][real[:, t]], pytorch=expected[:, :, t][real[:, t]] * (1 + 2e-6))


@each_dtype
@pytest.mark.parametrize("window", [None, 150])
def test_lengths_around_tiles_and_past_the_end_of_the_cache(window, dtype):
    positions = [0, 1, 64, 127, 128, 299, 300, 301, 364, 1000]
    check(
        inputs(positions, 300, (2, 1), dtype=dtype), starts=tensor([0, 0, 3, 70, 128, 290, 0, 5, 0, 850]), window=window
    )


@pytest.mark.parametrize(
    ("heads", "width"),
    [((14, 2), 64), ((3, 3), 72), ((40, 1), 96), ((2, 1), 256), ((2, 2), 2), ((8, 1), 512), ((2, 1), 320)],
)
def test_odd_heads(heads, width):
    check(inputs([90], 100, heads, width), k_norm_weight=randn(width), softcap=5.0)


@pytest.mark.thorough("triton")
def test_a_batch_that_needs_no_split():
    check(inputs([140] * 34, 144, (8, 8), 16))


@pytest.mark.parametrize("splits", [1, decoding.MAX_SPLITS])
def test_sinks_count_once_however_the_keys_are_split(splits, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_SPLITS", splits)
    check(inputs([0, 90], 100, (6, 2)), sinks=tensor([4.0, -math.inf, 0.0, 200.0, 2.0, -3.0]))


@each_backend
@pytest.mark.parametrize("page", [16, 5])
@pytest.mark.parametrize("window", [None, 40])
def test_pages_give_what_a_contiguous_cache_gives(page, window, backend):
    args = inputs([0, 15, 16, 79, 130], 80, dtype=torch.float32)
    expected, *caches = step(*args, window=window, backend=backend)
    table = torch.randperm(5 * 80 // page + 3, device=DEVICE)[3:].view(5, -1)

    def paged(cache):
        pages = cache.new_full((table.numel() + 3, page, 2, 32), math.nan)
        pages[table] = cache.transpose(1, 2).unflatten(1, (-1, page))
        return pages.transpose(1, 2)

    options = {"window": window, "block_table": table, "backend": backend}
    actual, *pages = step(*args[:3], *map(paged, args[3:5]), *args[5:], **options)
    torch.testing.assert_close([actual, *pages], [expected, *map(paged, caches)], equal_nan=True)


@pytest.mark.parametrize("positions", [[20, 20, 20], [0, 16, 40]], ids=["even", "uneven"])
def test_the_reference_reads_no_page_past_a_rows_length(positions):
    args = inputs(positions, 48, dtype=torch.float32)
    for row, position in enumerate(positions):
        args[3][row, :, position:] = args[4][row, :, position:] = math.nan
    expected, *caches = step(*args, backend="pytorch")

    def paged(cache):
        return cache.unflatten(2, (3, 16)).transpose(1, 2).flatten(0, 1)

    options = {"block_table": torch.arange(9, device=DEVICE).view(3, 3), "backend": "pytorch"}
    actual, *pages = step(*args[:3], *map(paged, args[3:5]), *args[5:], **options)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(pages, [*map(paged, caches)], equal_nan=True)


@pytest.mark.parametrize("mode", [chained, contextlib.nullcontext])
@pytest.mark.parametrize(
    ("heads", "width", "page", "entries"),
    [((7, 1), 128, 16, 64), ((14, 2), 64, 16, 32), ((20, 1), 256, 16, 21), ((4, 2), 128, 48, 7), ((4, 2), 64, 256, 2)],
)
def test_a_pool_of_pages_with_junk_past_each_length(heads, width, page, entries, mode):
    positions = [0, 16, 63, 64, 200, 330]
    args = inputs(positions, 1, heads, width)
    pool = randn(1 + len(positions) * entries, 2, page, heads[1], width)
    table = torch.randperm(len(pool) - 1, device=DEVICE).view(-1, entries).int() + 1
    table *= torch.arange(entries, device=DEVICE) * page <= args[5][:, None]
    args[3:5] = (pages.transpose(1, 2) for pages in pool.unbind(1))
    with mode():
        expected = check(args, block_table=table)[0]
        pool[0] = math.nan
        for row, position in enumerate(positions):
            pool[table[row, position // page], :, position % page :] = math.nan
        actual = ops.attention_step(*args, block_table=table, backend=under_test())
    assert_close(actual, expected.double(), pytorch=expected)


@each_dtype
def test_a_table_entry_out_of_range_counts_as_the_nearest_page(dtype):
    args = inputs([40, 33, 40], 16, dtype=dtype)
    args[3:5] = randn(2, 5, 2, 16, 32, dtype=dtype)
    wild = tensor([[-1, 2**40, 1], [-(2**63), 0, 2], [5, 4, 3]])
    assert_identical(check(args, block_table=wild), check(args, block_table=wild.clamp(0, 4).int()))


@each_backend
@pytest.mark.parametrize("rotary_dim", [2, 8, 24])
def test_partial_rope(rotary_dim, backend):
    q, k, v, *caches, positions, _, _ = inputs([20, 7], 40, dtype=torch.float32)
    angles, gains = randn(2, rotary_dim // 2, dtype=torch.float32).repeat(1, 2), randn(32, dtype=torch.float32)
    actual = step(q, k, v, *caches, positions, angles.cos(), angles.sin(), q_norm_weight=gains, backend=backend)
    heads = (x[:, :, None] for x in (ops.rms_norm(q, None, gains, 1e-6), k))
    q, k = (x[:, :, 0] for x in ops.rope(*heads, angles.cos()[:, None], angles.sin()[:, None], backend="pytorch"))
    expected = step(q, k, v, *caches, positions, torch.ones_like(q[:, 0]), torch.zeros_like(q[:, 0]), backend="pytorch")
    torch.testing.assert_close(actual, expected)


@each_backend
@pytest.mark.parametrize("rotary_dim", [2, 24, 32])
def test_rope_by_pairs_and_a_gate(rotary_dim, backend):
    q, k, v, *caches, positions, _, _ = inputs([20, 7], 40, dtype=torch.float32)
    angles, gains = randn(2, rotary_dim // 2, dtype=torch.float32).repeat(1, 2), randn(32, dtype=torch.float32)
    tables, gate = (angles.cos(), angles.sin()), randn(*q.shape, dtype=torch.float32)
    options = {"q_norm_weight": gains, "interleaved": True, "gate": gate}
    actual = step(q, k, v, *caches, positions, *tables, **options, backend=backend)
    heads = (x[:, :, None] for x in (ops.rms_norm(q, None, gains, 1e-6), k))
    q, k = (x[:, :, 0] for x in ops.rope(*heads, *(x[:, None] for x in tables), interleaved=True, backend="pytorch"))
    out, *rest = step(
        q, k, v, *caches, positions, torch.ones_like(q[:, 0]), torch.zeros_like(q[:, 0]), backend="pytorch"
    )
    torch.testing.assert_close(actual, (out * gate.sigmoid(), *rest))


def test_what_is_out_of_sight_may_be_nan():
    args, options = inputs([1, 37, 70], 64), {"starts": tensor([0, 9, 0]), "window": 30}
    expected = check(args, **options)[0]
    for cache in args[3:5]:
        cache[0, :, 1:] = cache[1, :, :9] = cache[1, :, 37:] = cache[2, :, 6:41] = math.nan
    assert_identical(step(*args, **options, backend=under_test())[0], expected)


@each_backend
@pytest.mark.parametrize("where", [0, 1, 2, 3, 4], ids=["q", "k", "v", "k_cache", "v_cache"])
def test_nan_in_sight_is_not_hidden(where, backend):
    args = inputs([100], 200, (1, 1))
    args[where][..., 0] = math.nan
    assert step(*args, backend=backend)[0][..., 0].isnan().all()


def test_any_position_and_start_stay_in_bounds():
    positions, starts = [-1, -(2**40), 2**40 + 3, 5, 5, 2**63 - 1], [0, 0, 0, 2**40, -(2**63), -5]
    check(inputs(positions, 70), starts=tensor(starts), window=2**40)


def test_strided_input_and_int32_counts():
    q, k, v, k_cache, v_cache, positions, cos, sin = inputs([20, 7], 40)
    caches = (cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in (k_cache, v_cache))
    check([off_by_one(q), k.mT.contiguous().mT, v, *caches, positions.int(), cos[:1].expand(2, -1), sin.float()])


@cutile_only
def test_a_cache_with_no_room_is_refused():
    q, k, v, cache, _, *rest = inputs([20, 7], 40)
    for bad, cause in ((cache[:, :, :0], "empty"), (cache[:1].expand_as(cache), "expanded")):
        with pytest.raises(ValueError, match=f"^k_cache: .* {cause}"):
            ops.attention_step(q, k, v, bad, bad, *rest)


@cutile_only
def test_more_blocks_than_a_grid_allows(monkeypatch):
    args = inputs([150, 3], 200)
    expected = check(args)
    monkeypatch.setattr(launch, "MAX_BLOCKS", 3)
    assert_identical(step(*args, backend=under_test()), expected)


def test_torch_compile_sees_the_cache_write():
    args = inputs([5, 9], 16, dtype=torch.float32)
    for actual, expected in zip(
        torch.compile(step, fullgraph=True, backend="aot_eager")(*args), check(args), strict=True
    ):
        assert_close(actual, expected)
