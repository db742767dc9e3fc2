import pytest
import torch

from tests.helpers import DEVICE, check_gradients, each_dtype, randn, trainable
from tilegym import ops

pytestmark = pytest.mark.usefixtures("training")


def layer(tokens, experts, top_k=2, hidden=64, inner=40, dtype=torch.bfloat16):
    w1 = randn(experts, 2 * inner, hidden, dtype=dtype, scale=hidden**-0.5)
    w2 = randn(experts, hidden, inner, dtype=dtype, scale=inner**-0.5)
    logits, ids = torch.randn(tokens, experts, device=DEVICE).topk(top_k)
    return [*trainable(randn(tokens, hidden, dtype=dtype), w1, w2, logits.softmax(-1)), ids]


@each_dtype
def test_dtypes(dtype):
    check_gradients(ops.fused_moe, *layer(50, 4, dtype=dtype), activation="gelu_tanh")


@pytest.mark.parametrize("sizes", [{"hidden": 264, "inner": 296}, {"hidden": 50, "inner": 21}], ids=["aligned", "odd"])
@pytest.mark.thorough("triton")
def test_experts_with_several_tiles(sizes):
    check_gradients(ops.fused_moe, *layer(200, 3, **sizes))


@pytest.mark.parametrize("tokens", [1, 33])
@pytest.mark.parametrize("experts", [12, 60])
def test_unused_experts_get_exactly_no_gradient(tokens, experts):
    *leaves, ids = layer(tokens, experts)
    ids[:, 0], ids[:, 1] = 3, experts - 1
    _, grad_w1, grad_w2, _ = check_gradients(ops.fused_moe, *leaves, ids)
    for gradient in (grad_w1, grad_w2):
        assert gradient.flatten(1).any(1).nonzero()[:, 0].tolist() == [3, experts - 1]


def test_an_id_that_names_no_expert_gets_no_gradient():
    *leaves, ids = layer(40, 5)
    ids[::2, 0], ids[:4] = -1, 2**40
    grad_x, _, _, grad_weights = check_gradients(ops.fused_moe, *leaves, ids)
    assert not grad_x[:4].any()
    assert not grad_weights[::2, 0].any()
