import math

import pytest
import torch

from tests.cuda_backend.helpers import check, on_hopper, randn
from tests.helpers import assert_identical, off_by_one
from tilegym import ops
from tilegym._layout import empty_heads_like
from tilegym.kernels.cuda import attention

pytestmark = on_hopper

each_mask = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def qkv(batch, heads, kv_heads, queries, keys, features=128, dtype=torch.bfloat16):
    return randn(batch, heads, queries, features, dtype=dtype), *randn(2, batch, kv_heads, keys, features, dtype=dtype)


@each_mask
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 1), (1, 700), (128, 128), (129, 129), (100, 517), (640, 640), (400, 70)], ids=str
)
def test_lengths(queries, keys, causal):
    check(ops.attention, *qkv(2, 6, 2, queries, keys), causal=causal, return_lse=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("features", attention.HEAD_DIMS)
def test_dtypes_and_head_dims(features, dtype):
    check(ops.attention, *qkv(3, 14, 2, 900, 900, features, dtype), causal=True, scale=0.3, return_lse=True)


@each_mask
@pytest.mark.parametrize(("heads", "kv_heads"), [(5, 5), (14, 2), (8, 1)])
def test_many_tasks_for_each_block_in_several_sections(heads, kv_heads, causal, monkeypatch):
    monkeypatch.setattr(attention, "SECTION_BYTES", 2**20)
    check(ops.attention, *qkv(13, heads, kv_heads, 600, 650), causal=causal, return_lse=True)


@pytest.mark.parametrize("q_offset", [0, 77, -150, 2**29, -(2**29)])
def test_offsets(q_offset):
    check(ops.attention, *qkv(1, 2, 1, 300, 400), causal=True, q_offset=q_offset, return_lse=True)


def test_views():
    q, k, v = randn(2, 300, 8, 128).transpose(1, 2).split([4, 2, 2], 1)
    assert check(ops.attention, q, k, v, causal=True).stride() == empty_heads_like(q, 128).stride()
    assert check(ops.attention, off_by_one(q), off_by_one(k), v).is_contiguous()
    check(ops.attention, q[..., 64:], k[..., :64], v[..., 8:72], causal=True)


@pytest.mark.parametrize("features", [72, 96, 104])
def test_what_lies_past_a_head_is_neither_read_nor_written(features):
    q, k, v = (x.transpose(1, 2) for x in randn(3, 2, 300, 4, 128))  # so in the result the next head follows at once
    q[..., features:] = k[..., features:] = v[..., features:] = math.nan
    check(ops.attention, q[..., :features], k[..., :features], v[..., :features], causal=True)


def test_what_lies_past_the_last_key_is_not_read():
    q, k, v = qkv(2, 2, 2, 129, 256)
    k[:, :, 129:] = v[:, :, 129:] = math.nan
    check(ops.attention, q, k[:, :, :129], v[:, :, :129])


def test_nan_stays_within_its_head():
    q, k, v = qkv(1, 400, 400, 128, 256)
    v[:, :200, 3] = k[:, :100, 5] = math.nan
    assert ops.attention(q, k, v, backend="cuda").isnan().any(3).any(2)[0].tolist() == [True] * 200 + [False] * 200


def test_scores_that_keep_growing():
    q, k, v = qkv(1, 2, 2, 128, 1024)
    check(ops.attention, q, k * torch.linspace(0.1, 8, 1024).to(k)[:, None], v, return_lse=True)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_empty(queries, keys):
    out, lse = ops.attention(*qkv(2, 4, 2, queries, keys), return_lse=True, backend="cuda")
    assert_identical(out, out.new_zeros(2, 4, queries, 128))
    assert_identical(lse, lse.new_full((2, 4, queries), -math.inf))


def test_every_run_gives_the_same_bits():
    inputs = qkv(2, 28, 4, 2048, 2048)
    first = ops.attention(*inputs, causal=True, backend="cuda")
    assert all(torch.equal(ops.attention(*inputs, causal=True, backend="cuda"), first) for _ in range(20))


@pytest.mark.large
def test_queries_past_2_to_the_31_elements():
    q, k, v = qkv(513, 32, 1, 1024, 128)
    out, lse = ops.attention(q, k, v, return_lse=True, backend="cuda")
    assert_identical((out[-1:], lse[-1:]), check(ops.attention, q[-1:], k[-1:], v[-1:], return_lse=True))
