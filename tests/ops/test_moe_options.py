"""Experts with biases, clamps and other layouts, and in float8."""

import math

import pytest
import torch
import torch.nn.functional as F
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts

from tests.helpers import DEVICE, assert_identical, check, cutile_only, each_backend, randn, tensor, under_test
from tests.ops.test_moe import layer
from tilegym import ops
from tilegym.kernels.cutile.moe import moe_gemm
from tilegym.kernels.pytorch import moe as reference
from tilegym.testing import assert_close, assert_matches_reference, relative_error
from tilegym.testing.accuracy import exact_result

pytestmark = pytest.mark.usefixtures("kernels")

GPT_OSS = {"interleaved": True, "limit": 1.5, "alpha": 1.702, "up_offset": 1.0}  # a limit that many values reach
EACH_OPTION = {
    "w1_bias": lambda: randn(5, 48),
    "w2_bias": lambda: randn(5, 40),
    **{name: lambda value=value: value for name, value in GPT_OSS.items()},
}


def gpt_oss(tokens, experts=3, hidden=136, inner=136, top_k=2, dtype=torch.bfloat16):
    x, w1, w2, *routing = layer(tokens, experts, top_k, hidden, inner, dtype)
    biases = {"w1_bias": randn(experts, 2 * inner, dtype=dtype), "w2_bias": randn(experts, hidden, dtype=dtype)}
    return (x, w1.mT.contiguous().mT, w2.mT.contiguous().mT, *routing), biases | GPT_OSS


def in_float8(*shape):
    """Weights `[E,N,K]`, and scales so unlike that one in the wrong place shows."""
    blocks = (shape[0], -(-shape[1] // 128), -(-shape[2] // 128))
    scales = 2 ** (3 * torch.rand(blocks)) * shape[2] ** -0.5 / 200
    return randn(*shape, scale=50).to(torch.float8_e4m3fn), scales.to(DEVICE)


def float8_layer(tokens, experts=3, hidden=272, inner=256, dtype=torch.bfloat16):
    x, _, _, *routing = layer(tokens, experts, 2, hidden, 1, dtype)
    (w1, w1_scale), (w2, w2_scale) = in_float8(experts, 2 * inner, hidden), in_float8(experts, hidden, inner)
    x[:, 128:256] *= 4
    return (x, w1, w2, *routing), {"w1_scale": w1_scale, "w2_scale": w2_scale}


@each_backend
@cutile_only
@pytest.mark.parametrize("tokens", [1, 9])
def test_equals_transformers_gpt_oss(tokens, backend):
    (x, w1, w2, weights, ids), options = gpt_oss(tokens, 4, 40, 24, dtype=torch.float32)
    config = GptOssConfig(hidden_size=40, intermediate_size=24, num_local_experts=4)
    config._experts_implementation = "eager"
    stock = GptOssExperts(config).to(DEVICE, torch.float64)
    stock.limit = options["limit"]  # transformers 5.17 does not read the config's
    state = {"gate_up_proj": w1.mT, "gate_up_proj_bias": options["w1_bias"], "down_proj_bias": options["w2_bias"]}
    stock.load_state_dict(state | {"down_proj": w2.mT})
    actual = ops.fused_moe(x, w1, w2, weights, ids, **options, backend=backend)
    assert_close(actual, stock(x.double(), ids, weights.double()))


@cutile_only
@pytest.mark.parametrize("tokens", [1, 5, 90])
def test_gpt_oss_on_each_tile(tokens):
    args, options = gpt_oss(tokens)
    assert_identical(check(ops.fused_moe, *args, **options), ops.fused_moe(*args, **options, backend=under_test()))


@cutile_only
@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.parametrize("option", EACH_OPTION)
def test_each_option_alone(option, tokens):
    args = layer(tokens, 5)
    result = check(ops.fused_moe, *args, **{option: EACH_OPTION[option]()})
    assert relative_error(result, ops.fused_moe(*args, backend="pytorch")) > 0.02


@cutile_only
@pytest.mark.parametrize("tokens", [1, 30])
def test_transposed_weights_are_read_in_place(tokens, canaries, monkeypatch):
    (args, options), read, launch = gpt_oss(tokens, 2, 40, 24), [], moe_gemm.launch
    monkeypatch.setitem(vars(moe_gemm), "launch", lambda *given: read.append(given[4][0].data_ptr()) or launch(*given))
    ops.fused_moe(*args, **options, backend=under_test())
    assert read == [args[1].data_ptr(), args[2].data_ptr()]
    assert canaries
    assert all((canary == 77).all() for canary in canaries)


@each_backend
@cutile_only
@pytest.mark.parametrize("tokens", [1, 3])
def test_an_id_out_of_range_adds_no_bias(tokens, backend):
    (*args, weights, ids), options = gpt_oss(tokens, 5, 40, 24, top_k=5)
    expected = assert_matches_reference(ops.fused_moe, *args, weights[:, 2:3], ids[:, 2:3], **options, backend=backend)
    ids[:, [0, 1, 3, 4]], weights[:, [0, 1, 3, 4]] = tensor([-1, 5, 2**32 + 1, -(2**32)]), math.nan
    assert_close(ops.fused_moe(*args, weights, ids, **options, backend=backend), expected)
    assert not ops.fused_moe(*args, weights, torch.full_like(ids, 5), **options, backend=backend).any()


@cutile_only
def test_one_token_may_choose_an_expert_many_times():
    (*args, _, _), options = gpt_oss(1, 2, 40, 24)
    check(ops.fused_moe, *args, randn(1, 19), tensor([[1] * 19]), **options)


@each_backend
@cutile_only
@pytest.mark.parametrize("column", [0, 1], ids=["gate", "up"])
def test_the_clamp_hides_no_nan(column, backend):
    args, options = gpt_oss(2, 2, 40, 24)
    options["w1_bias"][:, column] = math.nan
    assert ops.fused_moe(*args, **options, backend=backend).isnan().all()


@cutile_only
def test_float8_equals_a_loop_over_tokens():
    (x, w1, w2, weights, ids), scales = float8_layer(3, hidden=200, inner=72, dtype=torch.float64)

    def project(row, weight, scale):
        total = 0
        for block, group in enumerate(row.split(128)):
            step = group.abs().max() / 448
            product = weight.double()[:, 128 * block :][:, :128] @ (group / step).to(torch.float8_e4m3fn).double()
            total += product * step * scale[:, block].repeat_interleave(128)[: len(weight)]
        return total

    expected = torch.zeros_like(x)
    for token in range(3):
        for weight, expert in zip(weights[token], ids[token], strict=True):
            gate, up = project(x[token], w1[expert], scales["w1_scale"][expert]).chunk(2)
            expected[token] += weight * project(F.silu(gate) * up, w2[expert], scales["w2_scale"][expert])
    assert relative_error(ops.fused_moe(x, w1, w2, weights, ids, **scales), expected) < 1e-12


@cutile_only
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.bfloat16), (6, torch.float16), (40, torch.bfloat16)])
def test_float8_on_each_tile(tokens, dtype):
    args, scales = float8_layer(tokens, dtype=dtype)
    check(ops.fused_moe, *args, **scales)


@cutile_only
@pytest.mark.parametrize(("tokens", "hidden"), [(3, 140), (30, 144)])
def test_float8_with_ragged_blocks_bf16_scales_and_every_option(tokens, hidden):
    args, scales = float8_layer(tokens, 2, hidden, 144)
    options = {name: scale.bfloat16() for name, scale in scales.items()} | GPT_OSS
    check(ops.fused_moe, *args, **options, w1_bias=randn(2, 288), w2_bias=randn(2, hidden))


@cutile_only
def test_float8_is_declined_where_up_starts_inside_a_block():
    args, scales = float8_layer(2, inner=72)
    with pytest.raises(NotImplementedError, match="72 is no multiple of 128"):
        ops.fused_moe(*args, **scales, backend=under_test())


@cutile_only
def test_gradients_pass_through_float8_as_through_its_values():
    (x, w1, w2, *routing), scales = float8_layer(4, dtype=torch.float32)
    plain = (reference.scaled(w, scale, 128, x.dtype) for w, scale in zip((w1, w2), scales.values(), strict=True))
    with torch.enable_grad():
        results = (ops.fused_moe(x.requires_grad_(), w1, w2, *routing, **scales), ops.fused_moe(x, *plain, *routing))
        actual, expected = (torch.autograd.grad(result.sum() * 1e-6, x)[0] for result in results)
    assert relative_error(actual, expected) < 0.1


@pytest.mark.kernel_backends("triton")
@pytest.mark.parametrize("option", EACH_OPTION)
def test_what_a_kernel_lacks_is_declined(option):
    (x, *rest), options = layer(4, 5), {option: EACH_OPTION[option]()}
    with pytest.raises(NotImplementedError, match=f"do not take `{option}`"):
        ops.fused_moe(x, *rest, **options, backend="triton")
    with torch.enable_grad():
        assert torch.autograd.grad(ops.fused_moe(x.requires_grad_(), *rest, **options).sum(), x)[0].any()


@each_backend
@cutile_only
@pytest.mark.parametrize("make", [gpt_oss, float8_layer])
def test_options_compile_without_a_break(make, backend):
    args, options = make(3, 2, 48, 128)
    expected = ops.fused_moe(*args, **options, backend=backend)  # first, as Dynamo would wrap a refusal of float8
    torch.compiler.reset()
    compiled = torch.compile(ops.fused_moe, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*args, **options, backend=backend), expected)


@cutile_only
def test_the_references_grouped_products_take_the_options(monkeypatch):
    args, options = gpt_oss(9, 4, 40, 24)
    args[4][0] = -1
    exact, looped = exact_result(ops.fused_moe, *args, **options), ops.fused_moe(*args, **options, backend="pytorch")
    monkeypatch.setattr(reference, "_suits_grouped_mm", lambda *_: True)
    assert_close(ops.fused_moe(*args, **options, backend="pytorch"), exact, pytorch=looped)


@cutile_only
@pytest.mark.parametrize(
    ("changes", "blamed", "error"),
    [
        (lambda: {"w1_bias": randn(3, 256)}, "w1_bias", ValueError),
        (lambda: {"w2_bias": randn(3, 272).float()}, "w2_bias", TypeError),
        (lambda: {"interleaved": 1}, "interleaved", TypeError),
        (lambda: {"limit": -1.0}, "limit", ValueError),
        (lambda: {"up_offset": math.nan}, "up_offset", ValueError),
        (lambda: {"alpha": 1.702, "activation": "gelu"}, "alpha", ValueError),
        (lambda: {"w2_scale": None}, "w2_scale", TypeError),
        (lambda: {"w1_scale": None, "w2_scale": None}, "w1_scale", TypeError),
        (lambda: {"w1_scale": randn(3, 4, 2)}, "w1_scale", ValueError),
        (lambda: {"w2": randn(3, 272, 256)}, "w2", TypeError),
    ],
)
def test_bad_options_are_named(changes, blamed, error):
    args, scales = float8_layer(2)
    arguments = dict(zip(("hidden_states", "w1", "w2", "topk_weights", "topk_ids"), args, strict=True))
    with pytest.raises(error, match=f"^{blamed}: expected"):
        ops.fused_moe(**arguments | scales | changes())
