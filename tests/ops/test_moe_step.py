import pytest
import torch
import torch.nn.functional as F

from tests.calls.moe_step import shared_expert, sure_router
from tests.helpers import check, each_backend, each_dtype, on_each_language, randn, under_test
from tilegym import ops, record_calls
from tilegym.backend.plans import RECORDED_CALL

pytestmark = pytest.mark.usefixtures("kernels")


def experts(dtype):
    return sure_router(5, 40, dtype), randn(5, 48, 40, dtype=dtype, scale=0.2), randn(5, 40, 24, dtype=dtype, scale=0.2)


@each_backend
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("shared_parts", [0, 3, 4], ids=["alone", "shared", "weighed shared"])
def test_against_a_plain_loop(shared_parts, normalize, backend):
    x, gains, (router, w1, w2) = randn(1, 40).float(), randn(40).float(), experts(torch.float32)
    shared = dict(list(shared_expert(40, 16, torch.float32).items())[:shared_parts])
    row = (x * (x.square().mean() + 0.1).rsqrt() * (gains + 1))[0]

    def mlp(gate, up, down, weigher=None):
        return down @ (F.gelu(gate @ row) * (up @ row)) * (1 if weigher is None else (weigher @ row).sigmoid())

    shares, ids = (router @ row).softmax(0).topk(2)
    shares = shares / shares.sum() if normalize else shares
    expected = x + sum(share * mlp(*w1[i].chunk(2), w2[i]) for share, i in zip(shares, ids, strict=True))
    options = {"offset": 1.0, "normalize": normalize, "activation": "gelu", "backend": backend}
    actual = ops.moe_step(x, gains, 0.1, router, w1, w2, 2, **shared, **options)
    torch.testing.assert_close(actual, expected + (mlp(*shared.values()) if shared else 0), rtol=1e-4, atol=1e-4)


@each_dtype
@pytest.mark.parametrize("tokens", [1, 3])
def test_dtypes(tokens, dtype):
    norm = (randn(tokens, 40, dtype=dtype), randn(40, dtype=dtype), 1e-6)
    check(ops.moe_step, *norm, *experts(dtype), 3, **shared_expert(40, 16, dtype))


@on_each_language
def test_the_experts_keep_their_kernels_where_the_router_has_none():
    """Qwen3-Next has 512, and Triton's router takes 256."""
    router = torch.cat((sure_router(5, 40, torch.bfloat16), randn(507, 40, scale=0)))
    args = (randn(1, 40), randn(40), 1e-6, router, randn(512, 16, 40, scale=0.2), randn(512, 40, 8, scale=0.2), 1)
    with record_calls() as calls:
        check(ops.moe_step, *args, normalize=True)
    assert calls["fused_moe", under_test()]
    for _ in range(RECORDED_CALL + 1):
        check(ops.moe_step, *args, normalize=True)


@pytest.mark.parametrize("missing", ["shared_gate_weight", "shared_up_weight", "shared_down_weight"])
def test_a_part_of_the_shared_expert_is_refused(missing):
    with pytest.raises(TypeError, match=f"^{missing}: expected"):
        ops.moe_step(
            randn(1, 40), randn(40), 1e-6, *experts(torch.bfloat16), 2, **shared_expert(40, 16) | {missing: None}
        )
