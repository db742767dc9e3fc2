import itertools
import math
from types import SimpleNamespace

import pytest
import torch

from tests.cuda_backend.helpers import on_hopper, randn
from tests.cuda_backend.test_attention import each_mask, qkv
from tests.helpers import assert_identical, capturing, off_by_one, trainable
from tilegym import ops, testing
from tilegym.backend import failures, plans
from tilegym.kernels.cuda import attention, attention_backward
from tilegym.testing.accuracy import gradients_of

pytestmark = on_hopper

each_kernel = pytest.mark.parametrize("features", [64, 96, 128, 256])
narrow_and_wide = pytest.mark.parametrize("features", [128, 256])


def check(*operands, **options):
    return testing.assert_gradients_match_reference(ops.attention, *trainable(*operands), **options, backend="cuda")


def gradients(grad, *operands, op=ops.attention, backend="cuda"):
    return gradients_of(op, (grad,), *trainable(*operands), causal=True, backend=backend)


def grad_and_qkv(*sizes):
    operands = qkv(*sizes)
    return torch.randn_like(operands[0]), *operands


def deal_out(monkeypatch, shares, band=2):
    monkeypatch.setattr(attention_backward, "schedule_for", lambda *_: (shares, band))


@each_kernel
@each_mask
@pytest.mark.parametrize(
    ("queries", "keys"), [(1, 700), (128, 128), (129, 129), (100, 517), (640, 640), (400, 70)], ids=str
)
def test_lengths(queries, keys, causal, features):
    check(*qkv(2, 6, 2, queries, keys, features), causal=causal, return_lse=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("features", attention.HEAD_DIMS)
def test_dtypes_and_head_dims(features, dtype):
    check(*qkv(2, 7, 1, 450, 450, features, dtype), causal=True, scale=0.15)


@each_kernel
@pytest.mark.parametrize(("shares", "band"), [(1, 1), (1, 8), (3, 2), (4, 2), (40, 1)])
def test_many_tasks_for_each_block_in_any_shares(shares, band, features, monkeypatch):
    deal_out(monkeypatch, shares, band)
    monkeypatch.setattr(attention_backward, "gpu_of", lambda _: SimpleNamespace(multiprocessors=5))
    check(*qkv(2, 6, 2, 600, 650, features), causal=True)


@narrow_and_wide
@pytest.mark.parametrize("q_offset", [0, 77, -150, 2**29])
def test_offsets(q_offset, features):
    check(*qkv(1, 2, 1, 300, 400, features), causal=True, q_offset=q_offset, return_lse=True)


@narrow_and_wide
def test_queries_that_all_precede_the_keys(features):
    grad, *operands = grad_and_qkv(1, 2, 1, 300, 400, features)
    found = gradients_of(ops.attention, (grad,), *trainable(*operands), causal=True, q_offset=-(2**29), backend="cuda")
    assert_identical(list(found), list(map(torch.zeros_like, operands)))


@each_kernel
@pytest.mark.parametrize("shares", [1, 2])
def test_views_of_a_joined_projection(shares, features, monkeypatch):
    deal_out(monkeypatch, shares)
    q, k, v = randn(2, 300, 8, features).transpose(1, 2).split([4, 2, 2], 1)
    assert all(gradient.transpose(1, 2).is_contiguous() for gradient in check(q, k, v, causal=True))


@narrow_and_wide
def test_any_layout_of_the_gradient_and_any_address_gives_the_same_bits(features):
    grad, *operands = grad_and_qkv(2, 4, 2, 200, 200, features)
    expected = gradients(grad, *operands)
    for other in (off_by_one(grad), grad.mT.contiguous().mT, grad.transpose(1, 2).contiguous().transpose(1, 2)):
        assert_identical(gradients(other, *map(off_by_one, operands)), expected)
    repeated = grad[:1, :1, :1].expand_as(grad)
    assert_identical(gradients(repeated, *operands), gradients(repeated.contiguous(), *operands))


@pytest.mark.parametrize("features", [72, 96, 104, 256])
def test_what_lies_past_a_head_or_the_last_token_is_not_read(features):
    dense = grad_and_qkv(2, 2, 2, 131, 131, features)
    among_junk = [torch.nn.functional.pad(x, (0, 64, 0, 128), value=math.nan)[:, :, :131, :features] for x in dense]
    assert_identical(gradients(*among_junk), gradients(*dense))


@pytest.mark.parametrize("features", [64, 72, 128, 256])
@pytest.mark.parametrize("shares", [1, 3])
def test_nothing_is_written_past_a_gradient(shares, features, canaries, monkeypatch):
    deal_out(monkeypatch, shares)
    gradients(*grad_and_qkv(2, 4, 2, 131, 150, features))
    assert canaries
    assert all((canary == 77).all() for canary in canaries)


@narrow_and_wide
def test_very_low_scores_beside_keys_past_the_end(features):
    """Those keys are loaded as zeros, and a score of 0 would have an infinite weight."""
    q, k, v = qkv(1, 2, 2, 100, 100, features)
    q[..., 0], k[..., 0] = 64, -64
    assert all(gradient.isfinite().all() for gradient in gradients(torch.randn_like(q), q, k, v))


@narrow_and_wide
@pytest.mark.parametrize("shares", [1, 2])
def test_frozen_inputs(shares, features, monkeypatch):
    deal_out(monkeypatch, shares)
    grad, *operands = grad_and_qkv(1, 4, 2, 200, 200, features)
    expected = gradients(grad, *operands)
    for live in filter(any, itertools.product([False, True], repeat=3)):
        leaves = [x.detach().requires_grad_(flag) for x, flag in zip(operands, live, strict=True)]
        found = gradients_of(ops.attention, (grad,), *leaves, causal=True, backend="cuda")
        assert_identical(found, tuple(itertools.compress(expected, live)))


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_empty(queries, keys):
    grad, *operands = grad_and_qkv(2, 4, 2, queries, keys)
    assert_identical(list(gradients(grad, *operands)), list(map(torch.zeros_like, operands)))


@each_kernel
@pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(1, 12, 2), (2, 16, 16)])
def test_every_run_gives_the_same_bits(batch, heads, kv_heads, features):
    inputs = grad_and_qkv(batch, heads, kv_heads, 2048, 2048, features)
    first = gradients(*inputs)
    assert all(all(map(torch.equal, gradients(*inputs), first)) for _ in range(20))


def test_passes_on_two_streams_do_not_wait_for_each_other():
    """Neither has all the multiprocessors that it launched blocks for."""
    inputs = grad_and_qkv(2, 16, 4, 2048, 2048)
    expected, found, streams = gradients(*inputs), [], [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for stream in 3 * streams:
        with torch.cuda.stream(stream):
            found.append(gradients(*inputs))
    torch.cuda.synchronize()
    assert_identical(found, [expected] * 6)


@narrow_and_wide
def test_a_plan_gives_the_same_bits(features, only_plans, monkeypatch):
    monkeypatch.setattr(plans, "RECORDED_CALL", 1)
    first, second = (grad_and_qkv(1, 4, 2, 300, 300, features) for _ in range(2))
    expected = gradients(*first)
    gradients(*second)
    with only_plans():
        assert_identical(gradients(*first), expected)


@narrow_and_wide
def test_a_graph_replays_both_passes(features):
    inputs = grad_and_qkv(1, 4, 2, 300, 300, features)
    with capturing() as graph:
        found = gradients(*inputs)
    for _ in range(2):
        inputs[1].normal_()
        graph.replay()
        assert_identical(found, gradients(*inputs))


def test_it_compiles_without_a_break_and_auto_takes_it():
    torch.compiler.reset()
    compiled = torch.compile(lambda *a, **k: ops.attention(*a, **k), fullgraph=True)
    for tokens in (300, 301):
        inputs = grad_and_qkv(1, 4, 2, tokens, tokens)
        assert_identical(gradients(*inputs, op=compiled, backend="auto"), gradients(*inputs))


def test_a_tile_language_can_stand_in_for_the_backward_pass():
    grad, *operands = grad_and_qkv(1, 4, 2, 300, 200)
    leaves = trainable(*operands)
    out = ops.attention(*leaves, causal=True, backend="auto")
    failures.failed["attention_backward", "cuda"] = "it did not compile"
    try:
        found = torch.autograd.grad(out, leaves, grad)
    finally:
        failures.failed.clear()
    for actual, expected in zip(found, gradients(grad, *operands), strict=True):
        assert testing.relative_error(actual, expected) < 0.01
