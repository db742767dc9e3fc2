import math

import pytest
import torch

from tests.helpers import (
    DEVICE,
    assert_identical,
    check_gradients,
    cutile_only,
    each_dtype,
    randn,
    trainable,
    under_test,
)
from tests.ops.test_moe_options import EACH_OPTION, GPT_OSS, float8_layer, gpt_oss
from tilegym import ops
from tilegym.backend import plans
from tilegym.kernels.cutile import moe_backward
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.moe import moe_gemm
from tilegym.testing.accuracy import gradients_of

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


def test_transposed_weights_get_gradients_in_their_own_layout():
    x, w1, w2, *routing = layer(20, 3)
    w1, w2 = trainable(w1.mT.contiguous().mT, w2.mT.contiguous().mT)
    _, grad_w1, grad_w2, _ = check_gradients(ops.fused_moe, x, w1, w2, *routing)
    assert (grad_w1.stride(), grad_w2.stride()) == (w1.stride(), w2.stride())


def test_frozen_experts_do_not_keep_their_input():
    (x, w1, w2, *routing), kept = layer(20, 3), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        ops.fused_moe(x, w1.detach(), w2.detach(), *routing, backend=under_test())
    assert kept
    assert not any(each.shape == x.shape for each in kept)


def trained_gpt_oss(*sizes, **keywords):
    """Its arguments, its options, and the six leaves among them."""
    args, options = gpt_oss(*sizes, **keywords)
    return args, options, [x.requires_grad_() for x in (*args[:4], options["w1_bias"], options["w2_bias"])]


@cutile_only
@pytest.mark.parametrize("option", EACH_OPTION)
def test_each_option_alone(option):
    value = EACH_OPTION[option]()
    value = value.float().requires_grad_() if torch.is_tensor(value) else value
    check_gradients(ops.fused_moe, *layer(9, 5, 2, 40, 24, torch.float32), **{option: value})


@cutile_only
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((1, 3, 40, 24), torch.float16),
        ((9, 3, 50, 21), torch.float32),
        ((110, 3, 264, 264), torch.bfloat16),
    ],
    ids=str,
)
def test_gpt_oss_on_each_tile(sizes, dtype):
    args, options, _ = trained_gpt_oss(*sizes, dtype=dtype)
    check_gradients(ops.fused_moe, *args, **options)


@cutile_only
def test_a_clamp_with_another_activation():
    check_gradients(ops.fused_moe, *layer(9, 3, dtype=torch.float32), activation="gelu", limit=0.5, interleaved=True)


@cutile_only
@pytest.mark.parametrize(("live", "products"), list(enumerate([2, 1, 0, 1, 1, 0])))
def test_gpt_oss_computes_nothing_for_frozen_inputs(live, products, monkeypatch):
    (args, options, leaves), launched, launch = trained_gpt_oss(9, 3, 40, 24), [], Kernel.launch
    for place, leaf in enumerate(leaves):
        leaf.requires_grad_(place == live)
    monkeypatch.setattr(Kernel, "launch", lambda self, *given: launched.append(self) or launch(self, *given))
    check_gradients(ops.fused_moe, *args, **options)
    assert launched.count(moe_gemm) == 2 + products
    assert launched.count(moe_backward.moe_weight_gradients) == (live in (1, 2))
    assert launched.count(moe_backward.moe_bias_gradients) == (live in (4, 5))


@cutile_only
def test_gpt_oss_has_exact_zeros_for_unused_experts_and_absent_ids():
    args, options, _ = trained_gpt_oss(12, 6, 40, 24, top_k=3)
    weights, ids = args[3:]
    ids[:, 0], ids[:, 1], ids[:, 2], ids[0], weights.data[:, 2] = 1, 4, 2**32 + 2, -1, math.nan
    incoming = randn(12, 40)
    incoming[0] = math.nan
    grad_x, grad_w1, grad_w2, grad_weights, *grad_biases = gradients_of(
        ops.fused_moe, (incoming,), *args, **options, backend=under_test()
    )
    for gradient in (grad_w1, grad_w2, *grad_biases):
        assert gradient.isfinite().all()
        assert gradient.flatten(1).any(1).nonzero()[:, 0].tolist() == [1, 4]
    assert not torch.cat((grad_x[0], grad_weights[0], grad_weights[:, 2])).any()


@cutile_only
@each_dtype
@pytest.mark.parametrize("limit", [1.5, 1.7, 1.9])  # in bf16, exact, rounded up and rounded down
def test_the_clamp_passes_gradients_where_pytorchs_does(limit, dtype):
    args, options, _ = trained_gpt_oss(2, 2, 40, 6, dtype=dtype)
    edge, steps = torch.tensor(limit, dtype=dtype), torch.tensor([0, limit, 9], dtype=dtype)
    around = torch.nextafter(edge, steps)
    args[1].data.zero_()
    options["w1_bias"].data.copy_(torch.cat((around, -around)).repeat_interleave(2))
    options |= {"limit": limit}
    ours, theirs = (
        gradients_of(ops.fused_moe, (torch.ones_like(args[0]),), *args, **options, backend=backend)[4] != 0
        for backend in (under_test(), "pytorch")
    )
    assert_identical(ours, theirs)
    assert (~ours[0]).nonzero()[:, 0].tolist() == [4, 5, 11]


@cutile_only
@pytest.mark.parametrize("tokens", [1, 24])
def test_frozen_float8_experts(tokens):
    """In bf16 alone: the tensor cores keep 14 bits of a float8 sum, which an fp32 result would show."""
    (x, w1, w2, weights, ids), scales = float8_layer(tokens, 2, 144, 128)
    x, weights = trainable(x, weights)
    check_gradients(ops.fused_moe, x, w1, w2, weights, ids, **scales)


@cutile_only
def test_float8_with_ragged_blocks_and_every_option():
    (x, w1, w2, weights, ids), scales = float8_layer(5, 2, 140, 141)
    x, weights, w1_bias, w2_bias = trainable(x, weights, randn(2, 282), randn(2, 140))
    options = scales | GPT_OSS | {"w1_bias": w1_bias, "w2_bias": w2_bias, "limit": 7.0}
    check_gradients(ops.fused_moe, x, w1, w2, weights, ids, **options)


@cutile_only
def test_trained_scales_are_left_to_the_reference():
    args, scales = float8_layer(2, 2, 144, 128)
    leaf = scales["w2_scale"].requires_grad_()
    with pytest.raises(NotImplementedError, match="no gradient for float8 weights or their scales"):
        ops.fused_moe(*args, **scales, backend=under_test())
    assert torch.autograd.grad(ops.fused_moe(*args, **scales).sum(), leaf)[0].any()


@cutile_only
@pytest.mark.parametrize("is_float8", [False, True], ids=["gpt-oss", "float8"])
def test_options_repeat_bit_for_bit_in_a_plan_and_compiled(is_float8, only_plans, monkeypatch):
    args, options = float8_layer(5, 2, 144, 128) if is_float8 else trained_gpt_oss(5, 2, 40, 24)[:2]
    incoming = (torch.randn_like(args[0].requires_grad_()),)
    monkeypatch.setattr(plans, "RECORDED_CALL", 1)
    first = gradients_of(ops.fused_moe, incoming, *args, **options, backend=under_test())
    with only_plans():
        assert_identical(gradients_of(ops.fused_moe, incoming, *args, **options, backend=under_test()), first)
    torch.compiler.reset()
    compiled = torch.compile(ops.fused_moe, fullgraph=True, backend="aot_eager")
    assert_identical(gradients_of(compiled, incoming, *args, **options, backend=under_test()), first)


@cutile_only
@pytest.mark.parametrize("tokens", [0, 5])
def test_the_registered_backward_describes_gpt_oss_truly(tokens):
    args, options = gpt_oss(tokens, 2, 40, 24)
    inputs = (*args, options["w1_bias"], options["w2_bias"], None, None, "silu", *GPT_OSS.values())
    out, products = torch.ops.tilegym.fused_moe_forward("cutile", False, *inputs)
    flat = ("cutile", False, [True] * 6, out, products.nan_to_num(), *inputs)
    torch.library.opcheck(torch.ops.tilegym.fused_moe_backward, flat, test_utils=("test_schema", "test_faketensor"))
