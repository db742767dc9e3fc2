import itertools
import math

import pytest
import torch

from tests.helpers import (
    DEVICE,
    assert_identical,
    capturing,
    check,
    each_backend,
    each_dtype,
    off_by_one,
    randn,
    tensor,
    under_test,
)
from tilegym import ops
from tilegym.testing import assert_close

pytestmark = pytest.mark.usefixtures("kernels")

each_kernel = pytest.mark.parametrize("queries", [3, 150], ids=["decode", "prefill"])


def qkv(queries, keys, *, batch=2, heads=4, kv_heads=2, features=32, value_features=None, dtype=torch.bfloat16):
    shapes = (heads, queries, features), (kv_heads, keys, features), (kv_heads, keys, value_features or features)
    return [randn(batch, *shape, dtype=dtype) for shape in shapes]


def option_values(queries, keys):
    positions = torch.arange(keys, device=DEVICE)
    return {
        "causal": True,
        "scale": 0.3,
        "window": keys // 2,
        "softcap": 1.5,
        "sinks": tensor([0.5, -math.inf, 4.0, -1.0]),
        "key_mask": torch.stack((positions >= keys // 2 + 1, positions % 3 != 0)),
        "kv_lens": tensor([keys - 1, keys // 2 + 2]),
        "q_offset": tensor([keys - queries - 1, keys // 3]),
        "segment_ids": torch.stack((positions // (keys // 2 - 1), positions % 2)),
        "bias": randn(4, queries, keys, dtype=torch.float32).masked_fill(positions == 2, -math.inf),
        "alibi_slopes": tensor([0.5, 0.1, 0.02, 0.0]),
    }


OPTIONS = list(option_values(1, 8))
COMBINATIONS = [(), *((name,) for name in OPTIONS), ("causal", "window", "softcap", "key_mask"), tuple(OPTIONS)]
each_combination = pytest.mark.parametrize("names", COMBINATIONS, ids=lambda names: "+".join(names[:5]) or "plain")


def by_the_definition(q, k, v, **options):
    """One score at a time, from the op's documentation."""
    get, (batch, heads, queries, features), keys = options.get, q.shape, k.shape[2]
    out, lse = q.new_zeros(q.shape), q.new_zeros(q.shape[:3])
    for b, h, i in itertools.product(range(batch), range(heads), range(queries)):
        length, kv_head = int(options["kv_lens"][b]) if "kv_lens" in options else keys, h * k.shape[1] // heads
        position = i + (int(options["q_offset"][b]) if "q_offset" in options else length - queries)
        total = math.exp(options["sinks"][h]) if "sinks" in options else 0
        for j in range(length):
            if (get("causal") and j > position) or abs(position - j) >= get("window", math.inf):
                continue
            if "key_mask" in options and not options["key_mask"][b, j]:
                continue
            if (ids := get("segment_ids")) is not None and not (0 <= position < keys and ids[b, j] == ids[b, position]):
                continue
            score = float(q[b, h, i] @ k[b, kv_head, j]) * get("scale", features**-0.5)
            score = options["softcap"] * math.tanh(score / options["softcap"]) if "softcap" in options else score
            score += float(options["bias"][h, i, j]) if "bias" in options else 0
            score -= float(options["alibi_slopes"][h]) * abs(position - j) if "alibi_slopes" in options else 0
            total += math.exp(score)
            out[b, h, i] += math.exp(score) * v[b, kv_head, j]
        out[b, h, i] /= total or 1
        lse[b, h, i] = math.log(total) if total else -math.inf
    return out, lse


@each_combination
def test_the_reference_follows_the_definition(names):
    operands, values = qkv(5, 8, dtype=torch.float64), option_values(5, 8)
    options = {name: values[name] for name in names}
    expected = by_the_definition(*operands, **options)
    torch.testing.assert_close(ops.attention(*operands, **options, return_lse=True, backend="pytorch"), expected)
    torch.testing.assert_close(ops.attention(*operands, **options, backend="pytorch"), expected[0])


@each_kernel
@each_combination
def test_options(names, queries):
    values = option_values(queries, 530)
    check(ops.attention, *qkv(queries, 530), **{name: values[name] for name in names}, return_lse=True)


@each_kernel
@each_dtype
def test_dtypes(queries, dtype):
    check(ops.attention, *qkv(queries, 200, batch=1, dtype=dtype), causal=True, softcap=20.0)


@each_kernel
@pytest.mark.parametrize(
    ("features", "value_features"),
    [(1, 3), (72, 72), (80, 80), (96, 96), (112, 65), (160, 160), (192, 128), (256, 256), (512, 512)],
)
@pytest.mark.served_by_cuda(features=(72, 80, 96, 256))
def test_head_dims(queries, features, value_features):
    check(ops.attention, *qkv(queries, 160, batch=1, features=features, value_features=value_features), causal=True)


def test_every_option_on_a_head_in_two_tiles():
    (q, k, v), options = qkv(150, 330, features=96, value_features=80), option_values(150, 330)
    clean = check(ops.attention, q, k, v, **options, return_lse=True)
    k[1, :, options["kv_lens"][1] :] = v[1, :, options["kv_lens"][1] :] = math.nan
    assert_identical(ops.attention(q, k, v, **options, return_lse=True, backend=under_test()), clean)


@pytest.mark.parametrize(("batch", "heads", "queries"), [(1, 14, 1), (34, 14, 1), (70, 2, 1), (1, 40, 16)])
def test_decode_tilings(batch, heads, queries):
    operands = qkv(queries, 300, batch=batch, heads=heads)
    check(ops.attention, *operands, causal=True, sinks=randn(heads), return_lse=True)


@pytest.mark.thorough("triton")
def test_a_large_batch_decodes_with_full_and_partial_tiles():
    lengths = torch.arange(70, device=DEVICE) * 7 + 40
    check(ops.attention, *qkv(1, 530, batch=70, kv_heads=1), causal=True, window=400, kv_lens=lengths)


def test_decode_with_more_key_tiles_than_splits():
    check(ops.attention, *qkv(1, 9000, batch=1, kv_heads=1))


@each_kernel
def test_masks_longer_than_one_scan(queries):
    positions = torch.arange(4500, device=DEVICE)[None]
    operands = qkv(queries, 4500, batch=1, heads=1, kv_heads=1)
    check(ops.attention, *operands, key_mask=((positions > 1900) & (positions < 4200)).long())
    check(ops.attention, *operands, causal=True, segment_ids=(positions > 1900).int())


@each_kernel
@pytest.mark.parametrize("q_offset", [0, -2, 40, 1000])
def test_int_offsets(queries, q_offset):
    operands = qkv(queries, 200, batch=1)
    out = check(ops.attention, *operands, causal=True, window=70, q_offset=q_offset)
    assert torch.equal(
        ops.attention(*operands, causal=True, window=70, q_offset=tensor(q_offset), backend=under_test()), out
    )


@each_kernel
@pytest.mark.parametrize("scale", [0.0, -0.4, 30.0])
def test_unusual_scales(queries, scale):
    check(ops.attention, *qkv(queries, 200, batch=1), causal=True, scale=scale, return_lse=True)


@each_kernel
def test_strided_input(queries):
    fused = randn(2, 200, 8, 32).transpose(1, 2)
    q, k, v = fused[:, :4, :queries], fused[:, 4:6], fused[:, 6:]
    assert check(ops.attention, q, k, v, causal=True).transpose(1, 2).is_contiguous()
    check(ops.attention, off_by_one(q), k.mT.contiguous().mT, v[:1, :1].expand(2, 2, 200, 32), bias=randn(200))


@pytest.mark.parametrize("options", [{}, {"window": 90}], ids=["plain", "masked"])
def test_the_reference_takes_operands_that_start_off_a_boundary(options):
    operands = qkv(150, 200)
    exact = ops.attention(*(x.double() for x in operands), **options)
    assert_close(ops.attention(*map(off_by_one, operands), **options, backend="pytorch"), exact)


@each_backend
@pytest.mark.parametrize("queries", [5, 40])
def test_rows_that_see_no_key(queries, backend):
    out, lse = ops.attention(*qkv(queries, 2), causal=True, return_lse=True, backend=backend)
    assert not out[:, :, :-2].any()
    assert (lse[:, :, :-2] == -math.inf).all()
    assert lse[:, :, -2:].isfinite().all()
    out, lse = ops.attention(*qkv(queries, 8), kv_lens=tensor([0, 3]), return_lse=True, backend=backend)
    assert not out[0].any()
    assert (lse[0] == -math.inf).all()
    assert out[1].isfinite().all()
    out, lse = ops.attention(*qkv(queries, 0), sinks=tensor([1.0] * 4), return_lse=True, backend=backend)
    assert not out.any()
    assert_close(lse, torch.ones_like(lse))


@each_backend
@each_kernel
@pytest.mark.parametrize(("capacity", "lengths"), [(64, [1, 37]), (400, [129, 256])])
def test_junk_beyond_kv_lens(capacity, lengths, queries, backend):
    q, k, v = qkv(queries, capacity)
    beyond = (torch.arange(capacity, device=DEVICE) >= tensor(lengths)[:, None])[:, None, :, None]
    results = [
        ops.attention(
            q, k.masked_fill(beyond, junk), v.masked_fill(beyond, junk), kv_lens=tensor(lengths), backend=backend
        )
        for junk in (0, math.nan)
    ]
    assert torch.equal(*results)
    assert_close(results[1], ops.attention(q.double(), k.double(), v.double(), kv_lens=tensor(lengths)))


@each_kernel
def test_kv_lens_out_of_range_are_clamped(queries):
    check(ops.attention, *qkv(queries, 64), causal=True, kv_lens=tensor([-5, 2**40]))


@each_backend
@each_kernel
def test_odd_gqa_ratio(queries, backend):
    q, k, v = qkv(queries, 129, batch=1, heads=14)
    v[:, 0], v[:, 1] = 1, 2
    assert_close(ops.attention(q, k, v, backend=backend), tensor([1.0] * 7 + [2.0] * 7)[:, None, None].expand(q.shape))


@each_backend
@pytest.mark.parametrize("rows", [8, 40])
def test_window_counts_the_query_itself(rows, backend):
    q, k, v = qkv(rows, rows, batch=1)
    v[:] = torch.arange(rows, device=DEVICE)[:, None]
    last = ops.attention(q * 0, k, v, causal=True, window=3, backend=backend)[:, :, -1]
    assert_close(last, torch.full_like(last, rows - 2))


@each_backend
@each_kernel
def test_a_bias_in_the_operands_dtype_may_hide_whole_rows(queries, backend):
    operands, bias = qkv(queries, 200), randn(queries, 200)
    bias[0], bias[:, ::3] = -math.inf, -math.inf
    exact, _ = ops.attention(*(x.double() for x in operands), causal=True, bias=bias.double(), return_lse=True)
    assert_close(ops.attention(*operands, causal=True, bias=bias, backend=backend), exact)


@each_kernel
def test_a_bias_that_swamps_every_score_gives_the_mean_value(queries):
    q, k, v = qkv(queries, 300, heads=2)
    out = ops.attention(q, k, v, bias=tensor(-1e12), backend=under_test())
    assert_close(out, v.double().mean(2, keepdim=True).expand(out.shape))


@each_backend
def test_autocast_takes_fp32_q_and_k_with_bf16_v(backend):
    q, k, v = qkv(20, 20)
    with torch.autocast(DEVICE, torch.bfloat16):
        out = ops.attention(q.float(), k.float(), v, softcap=5.0, backend=backend)
    assert torch.equal(out, ops.attention(q, k, v, softcap=5.0, backend=backend))
    assert_close(out, ops.attention(q.double(), k.double(), v.double(), softcap=5.0))


@pytest.mark.gpu
def test_a_decode_that_starts_early_sees_the_last_write():
    q, k, v = qkv(1, 2048, batch=70, features=128)
    sources = [v.clone(), -v]
    expected = [ops.attention(q, k, source, backend=under_test()) for source in sources]
    with capturing() as graph:
        results = [ops.attention(q, k, torch.mul(source, 1, out=v), backend=under_test()) for source in sources * 10]
    graph.replay()
    assert all(map(torch.equal, results, expected * 10))


@pytest.mark.gpu
def test_memory_grows_linearly_when_padded():
    peaks = []
    for length in (8192, 32768):
        operands, mask = qkv(length, length), torch.arange(length, device=DEVICE) >= tensor([[0], [100]])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ops.attention(*operands, causal=True, key_mask=mask, backend=under_test())
        peaks.append(torch.cuda.max_memory_allocated() - before)
        assert peaks[-1] <= 1.1 * operands[0].nbytes
    assert peaks[1] <= 4 * peaks[0]


@pytest.mark.parametrize(
    "options", [{"softcap": 1e6}, {"q_offset": 2**29, "window": 2**40}], ids=["softcap", "position and window"]
)
def test_huge_numbers_that_change_nothing(options):
    q, k, v = randn(3, 1, 2, 20, 32, dtype=torch.float16)
    out = ops.attention(q, k, v, **options, backend=under_test())
    assert_close(out, ops.attention(q.double(), k.double(), v.double()))
