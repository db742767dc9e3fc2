"""The router with many tokens or experts, and with the options of real models."""

import math
from types import SimpleNamespace

import pytest
import torch
from transformers.models.deepseek_v2 import modeling_deepseek_v2 as v2
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3
from transformers.models.lfm2_moe import modeling_lfm2_moe as lfm2

from tests.helpers import DEVICE, check, cutile_only, each_backend, each_dtype, randn, tensor, under_test
from tilegym import ops
from tilegym.backend import has_backend_impl
from tilegym.backend.op import get_op
from tilegym.testing import assert_close

pytestmark = pytest.mark.usefixtures("kernels")


def deepseek_v2(bias):
    sizes = {"n_routed_experts": 60, "num_experts_per_tok": 6, "n_group": 6, "topk_group": 2}
    config = v2.DeepseekV2Config(**sizes, topk_method="group_limited_greedy", routed_scaling_factor=16.0)
    return v2.DeepseekV2TopkRouter(config), (), {"groups": 6, "top_groups": 2, "scale": 16.0}


def deepseek_v3(bias):
    router = v3.DeepseekV3TopkRouter(
        v3.DeepseekV3Config(n_routed_experts=60, num_experts_per_tok=6, n_group=5, topk_group=3)
    )
    router.e_score_correction_bias = bias
    options = {"scoring": "sigmoid", "bias": bias, "normalize": True, "eps": 1e-20, "scale": 2.5}
    return router, (), options | {"groups": 5, "top_groups": 3, "group_top_k": 2}


def lfm2_moe(bias):
    router = lfm2.Lfm2MoeTopKRouter(lfm2.Lfm2MoeConfig(num_experts=60, num_experts_per_tok=6))
    return router, (bias,), {"scoring": "sigmoid", "bias": bias, "normalize": True, "eps": 1e-6}


@each_backend
@cutile_only
@pytest.mark.parametrize("family", [deepseek_v2, deepseek_v3, lfm2_moe])
def test_equals_the_router_of_transformers(family, backend):
    router, extras, options = family(randn(60, dtype=torch.float32, scale=0.2))
    router.weight.data = randn(*router.weight.shape, dtype=torch.float32, scale=router.hidden_dim**-0.5)
    logits, weights, ids = router(randn(21, router.hidden_dim, dtype=torch.float32), *extras)
    own_weights, own_ids = ops.topk_router(logits, 6, **options, backend=backend)
    assert torch.equal(own_ids.sort().values, ids.sort().values)
    assert_close(own_weights.gather(1, own_ids.argsort()), weights.gather(1, ids.argsort()))


@cutile_only
@each_dtype
@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(135, 12, 12), (3, 384, 8), (1, 2000, 3)])
def test_many_tokens_or_experts_on_strided_logits_with_ties(tokens, experts, top_k, dtype):
    check(ops.topk_router, randn(experts, tokens, dtype=dtype, scale=2).round().T, top_k, normalize=tokens > 1)


@cutile_only
@pytest.mark.parametrize(("groups", "top_groups", "group_top_k"), [(4, 2, 2), (4, 4, 2), (32, 5, 1), (2, 1, 16)])
def test_groups_that_need_no_padding(groups, top_groups, group_top_k):
    options = {"groups": groups, "top_groups": top_groups, "group_top_k": group_top_k}
    check(ops.topk_router, randn(5, 32), 5, **options, bias=randn(32, scale=0.05))


@each_backend
@cutile_only
def test_the_bias_chooses_but_does_not_weigh(backend):
    options = {"scoring": "sigmoid", "bias": tensor([0.0, 0.0, 5.0]), "normalize": True, "eps": 1.0, "scale": 4.0}
    weights, ids = ops.topk_router(tensor([[3.0, 1.0, 1 / 3]]).log(), 2, **options, backend=backend)
    assert ids.tolist() == [[2, 0]]
    assert_close(weights, tensor([[0.5, 1.5]]))


@each_backend
@cutile_only
def test_infinite_and_nan_logits_give_distinct_real_experts(backend):
    logits = tensor([[-math.inf] * 4 + [0.0, -math.inf], [0.0, 1.0, 2.0, 3.0, math.nan, 0.0]])
    weights, ids = ops.topk_router(logits, 3, scoring="sigmoid", backend=backend)
    assert ids.tolist() == [[4, 0, 1], [4, 3, 2]]
    assert weights.isnan().tolist() == [[False] * 3, [True, False, False]]
    _, ids = ops.topk_router(logits, 3, scoring="sigmoid", groups=2, backend=backend)
    assert ids.tolist() == [[4, 3, 5], [4, 3, 5]]


@each_backend
@cutile_only
@pytest.mark.parametrize("experts", [8, 256])  # torch's sort on a GPU changes its method with the length
def test_a_nan_of_either_sign_is_the_largest(experts, backend):
    logits = randn(2, experts, dtype=torch.float32)
    logits[0, 5], logits[1, 6] = math.nan, -math.nan
    assert ops.topk_router(logits, 2, scoring="sigmoid", backend=backend)[1][:, 0].tolist() == [5, 6]


def test_what_a_kernel_lacks_is_declined():
    with pytest.raises(NotImplementedError, match="experts, got 5000"):
        ops.topk_router(randn(1, 5000), 2, backend=under_test())
    if under_test() == "triton":
        with pytest.raises(NotImplementedError, match="does not take `scale`"):
            ops.topk_router(randn(1, 8), 2, scale=2.0, backend="triton")


@cutile_only
@pytest.mark.parametrize(
    ("options", "blamed"),
    [
        ({"scoring": "tanh"}, "scoring"),
        ({"bias": torch.zeros(11, device=DEVICE)}, "bias"),
        ({"scale": math.inf}, "scale"),
        ({"eps": -1.0}, "eps"),
        ({"groups": 5}, "groups"),
        ({"top_groups": 2}, "top_groups"),
        ({"groups": 4}, "top_k"),
        ({"groups": 2, "group_top_k": 7}, "group_top_k"),
    ],
)
def test_bad_options_are_named(options, blamed):
    with pytest.raises(ValueError, match=f"^{blamed}: expected"):
        ops.topk_router(randn(2, 12), 4, **options)


@pytest.mark.kernel_backends("triton")
def test_triton_leaves_many_tokens_to_pytorch():
    assert has_backend_impl("topk_router", "triton")
    defers = get_op("topk_router").implementations["triton"].defers
    assert defers(SimpleNamespace(is_cuda=True, shape=(64, 256)), 8, normalize=True) is None
    assert "faster on many" in defers(SimpleNamespace(is_cuda=True, shape=(8192, 256)), 8, normalize=True)
