import math

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import (
    DEVICE,
    ON_GPU,
    capturing,
    check,
    cutile_only,
    each_backend,
    each_dtype,
    off_by_one,
    randn,
    tensor,
    under_test,
)
from tilegym import ops
from tilegym.configs import Gpu
from tilegym.kernels.pytorch import moe as reference
from tilegym.testing import assert_close, assert_matches_reference, relative_error

pytestmark = pytest.mark.usefixtures("kernels")


def layer(tokens, experts, top_k=2, hidden=40, inner=24, dtype=torch.bfloat16):
    weights, ids = randn(tokens, experts, dtype=torch.float32).softmax(-1).topk(top_k)
    w1, w2 = (
        randn(experts, 2 * inner, hidden, dtype=dtype, scale=0.2),
        randn(experts, hidden, inner, dtype=dtype, scale=0.2),
    )
    return randn(tokens, hidden, dtype=dtype), w1, w2, weights, ids


@each_backend
@pytest.mark.parametrize(("tokens", "experts"), [(1, 12), (33, 12), (33, 60)])
@pytest.mark.parametrize("skewed", [False, True], ids=["spread", "all to two"])
def test_equals_a_loop_over_tokens(tokens, experts, skewed, backend):
    x, w1, w2, weights, ids = layer(tokens, experts, dtype=torch.float32)
    if skewed:
        ids[:, 0], ids[:, 1] = experts - 1, 3
    expected = torch.zeros_like(x, dtype=torch.float64)
    for token in range(tokens):
        for weight, expert in zip(weights[token], ids[token], strict=True):
            gate, up = (w1[expert].double() @ x[token].double()).chunk(2)
            expected[token] += weight * (w2[expert].double() @ (F.silu(gate) * up))
    assert_close(ops.fused_moe(x, w1, w2, weights, ids, backend=backend), expected)


@each_dtype
@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(1, 8, 3), (5, 8, 3), (300, 3, 1)])
def test_small_and_large_tiles(tokens, experts, top_k, dtype):
    check(ops.fused_moe, *layer(tokens, experts, top_k, 264, 136, dtype), activation="gelu_tanh")


@pytest.mark.thorough("triton")
def test_more_assignments_than_one_scan_holds():
    check(ops.fused_moe, *layer(520, 8, top_k=8))


@each_backend
def test_an_id_out_of_range_adds_nothing(backend):
    x, w1, w2, weights, ids = layer(6, 4)
    expected = assert_matches_reference(ops.fused_moe, x, w1, w2, weights[:, :1], ids[:, :1], backend=backend)
    ids[:, 1], weights[:, 1] = torch.tensor([-1, 4, 2**31, 2**32 + 1, -(2**32), 1000], device=DEVICE), math.nan
    assert_close(ops.fused_moe(x, w1, w2, weights, ids, backend=backend), expected)
    assert not ops.fused_moe(x, w1, w2, weights, torch.full_like(ids, 4), backend=backend).any()


@pytest.mark.thorough("triton")
def test_an_id_out_of_range_adds_nothing_to_one_token():
    x, w1, w2, weights, ids = layer(1, 6, top_k=5, hidden=1100, inner=8)
    expected = check(ops.fused_moe, x, w1, w2, weights[:, :1], ids[:, :1])
    ids[0, 1:], weights[0, 1:] = torch.tensor([-1, 6, 2**32 + 1, -(2**32)], device=DEVICE), math.nan
    assert_close(ops.fused_moe(x, w1, w2, weights, ids, backend=under_test()), expected)


def test_weights_that_start_off_a_boundary():
    x, w1, w2, weights, ids = layer(9, 5)
    check(ops.fused_moe, x, off_by_one(w1), off_by_one(w2), weights, ids)


def test_the_same_expert_twice_and_strided_input():
    x, w1, w2, weights, ids = layer(9, 5, hidden=33, inner=7)
    check(ops.fused_moe, x, w1, w2, weights.bfloat16(), ids[:, :1].int().expand(9, 2))
    check(ops.fused_moe, off_by_one(x), w1.mT.contiguous().mT, off_by_one(w2), weights.T.contiguous().T, ids)


@each_backend
def test_the_router_takes_the_largest_shares_and_breaks_ties_by_id(backend):
    logits = tensor([[1.0, 4.0, 1.0, 2.0], [0.0, 0.0, 3.0, 0.0]]).log()
    weights, ids = ops.topk_router(logits, 3, backend=backend)
    assert ids.tolist() == [[1, 3, 0], [2, 0, 1]]
    assert_close(weights, tensor([[4 / 8, 2 / 8, 1 / 8], [1, 0, 0]]))
    assert_close(ops.topk_router(logits, 2, normalize=True, backend=backend)[0], tensor([[2 / 3, 1 / 3], [1, 0]]))


@each_dtype
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (128, 8)])
def test_the_router_on_strided_logits(experts, top_k, dtype):
    check(ops.topk_router, randn(experts, 5, dtype=dtype).T, top_k)


@each_backend
def test_nan_logits_give_nan_weights_and_real_experts(backend):
    weights, ids = ops.topk_router(tensor([[0.0, math.nan, 1.0, math.nan]]), 3, backend=backend)
    assert weights.isnan().all()
    assert ids.tolist() == [[1, 3, 2]]


@cutile_only
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("arch", [90, pytest.param(80, marks=pytest.mark.gpu)])
def test_the_reference_runs_in_a_cuda_graph(arch, tokens, monkeypatch):
    """On sm_80, PyTorch's grouped product waits for the device."""
    x, w1, w2, weights, ids = layer(tokens, 12)
    ids[0, 0] = 12
    options = {"w1_bias": randn(12, 48), "w2_bias": randn(12, 40), "backend": "pytorch"}
    expected = ops.fused_moe(x, w1, w2, weights, ids, **options)
    if arch == 80:
        monkeypatch.setattr(reference, "describe_gpu", lambda _: Gpu.typical(80))
        monkeypatch.setattr(F, "grouped_mm", lambda *_, offs: offs.cpu())
    if ON_GPU:
        with capturing() as graph:
            actual = ops.fused_moe(x, w1, w2, weights, ids, **options)
        graph.replay()
    else:
        monkeypatch.setattr(reference, "shapes_must_be_static", lambda _: True)
        actual = ops.fused_moe(x, w1, w2, weights, ids, **options)
    assert relative_error(actual, expected) < 0.01
