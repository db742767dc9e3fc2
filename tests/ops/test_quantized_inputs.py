"""`fp8_group`: the quantised products round x to float8 first."""

import pytest
import torch

from tests.helpers import DEVICE, assert_identical, check, cutile_only, each_backend, on_hopper, randn, under_test
from tilegym import ops
from tilegym.testing import relative_error
from tilegym.testing.quantized import random_weight

BACKENDS = ("cutile", "cuda") if on_hopper() else ("cutile",)
pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.kernel_backends(*BACKENDS), pytest.mark.served_by_cuda]

FLIPS = 0.006  # what a few terms cost that a norm's last bit rounds the other way; no rounding at all is 0.025 off


def rounded(x, group):
    values, scales = ops.per_token_group_quant_fp8(x, group, backend="pytorch")
    return values.float() * scales.repeat_interleave(group, -1)[..., : x.shape[-1]]


def uneven(m, k, dtype=torch.bfloat16):
    """Each run of 16 has a size of its own, so that a wrong group's scale shows."""
    return randn(m, k, dtype=dtype) * randn(m, k // 16, dtype=dtype).exp().repeat_interleave(16, 1)


def identity(k):
    codes = torch.eye(k, device=DEVICE).to(torch.float8_e4m3fn)
    return ops.QuantizedWeight("e4m3", codes, torch.ones(k, 1, device=DEVICE), (1, k))


@each_backend
@pytest.mark.parametrize("group", [16, 32, 128, 576, 1000])
@pytest.mark.parametrize(("m", "dtype"), [(1, torch.bfloat16), (1, torch.float16), (5, torch.bfloat16)], ids=str)
def test_the_product_sees_the_quantisers_values(m, dtype, group, backend):
    x = uneven(m, 576, dtype)
    x[0, :3], x[0, 64:96] = torch.tensor([3e-4, -1e-3, 60.0]), 0  # subnormal in float8, and a group of zeros
    seen = ops.quantized_linear(x, identity(576), fp8_group=group, backend=backend)
    assert torch.equal(seen, rounded(x, group).to(dtype))


@pytest.mark.parametrize("variant", ["e4m3", "uint4"])
@pytest.mark.parametrize(("m", "k"), [(1, 256), (1, 3584), (1, 18944), (3, 18944), (300, 256)])
@pytest.mark.parametrize("group", [128, 2**20], ids=["blocks", "row"])
@pytest.mark.parametrize("is_normed", [False, True])
def test_long_rows_and_a_norm(variant, m, k, group, is_normed):
    x, weight, gains = uneven(m, k), random_weight(variant, 64, k, device=DEVICE), randn(k)
    norm = {"norm_weight": gains, "eps": 0.01, "offset": 1.0} if is_normed else {}
    normed = ops.rms_norm(x.float(), None, gains, 0.01, offset=1.0, backend="pytorch") if is_normed else x
    expected = rounded(normed, min(group, k)).double() @ ops.dequantize(weight, torch.float64, backend="pytorch").T
    actual = ops.quantized_linear(x, weight, **norm, fp8_group=group, backend=under_test())
    assert relative_error(actual, expected) < FLIPS


@pytest.mark.parametrize("m", [1, 4])
@pytest.mark.parametrize("last", ["e4m3", "int8"], ids=["one launch", "apart"])
def test_gate_and_qkv(m, last):
    x, weights = uneven(m, 256), [random_weight(name, 64, 256, device=DEVICE) for name in ("e4m3", "e4m3", last)]
    for op, operands in ((ops.quantized_gated_linear, weights[1:]), (ops.quantized_qkv, weights)):
        expected = check(op, rounded(x, 128).to(x.dtype), *operands)
        assert_identical(op(x, *operands, fp8_group=128, backend=under_test()), expected)


@pytest.mark.parametrize("m", [1, 2])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_what_is_not_finite_shows_in_its_row_alone(m, value):
    x = uneven(m, 256)
    x[0, 200] = value
    out = ops.quantized_linear(x, random_weight("e4m3", 64, 256, device=DEVICE), fp8_group=256, backend=under_test())
    assert out.isfinite().sum(1).tolist() == [0, 64][:m]


@pytest.mark.parametrize("m", [1, 4])
def test_gradients_pass_the_rounding_unchanged(m):
    x, grad = uneven(m, 256).requires_grad_(), randn(m, 256)
    with torch.enable_grad():
        out = ops.quantized_linear(x, identity(256), fp8_group=64, backend=under_test())
    assert torch.equal(out, rounded(x.detach(), 64).to(x.dtype))
    assert_identical(*torch.autograd.grad(out, x, grad), grad)


@each_backend
@cutile_only
@pytest.mark.parametrize("shape", [(64,), (0, 64), (2, 3, 64)], ids=str)
def test_any_leading_dimensions_and_strides_in_fp32(shape, backend):
    x = randn(*shape, 2, dtype=torch.float32)[..., 1]
    torch.testing.assert_close(ops.quantized_linear(x, identity(64), fp8_group=32, backend=backend), rounded(x, 32))


@cutile_only
@pytest.mark.parametrize(("m", "trains"), [(1, False), (4, False), (4, True)])
def test_it_compiles_without_a_break(m, trains):
    torch.compiler.reset()
    x, compiled = uneven(m, 256), torch.compile(ops.quantized_linear, fullgraph=True, backend="aot_eager")
    with torch.enable_grad():
        out = compiled(x.requires_grad_(trains), identity(256), fp8_group=128, backend="cutile")
    assert torch.equal(out, rounded(x, 128).to(x.dtype))
    assert not trains or torch.equal(*torch.autograd.grad(out, x, out), out)


@cutile_only
def test_other_groups_are_left_to_the_reference():
    x = uneven(1, 240)
    with pytest.raises(NotImplementedError, match="a power of 2"):
        ops.quantized_linear(x, identity(240), fp8_group=40, backend="cutile")
    assert torch.equal(ops.quantized_linear(x, identity(240), fp8_group=40), rounded(x, 40).to(x.dtype))


@cutile_only
@pytest.mark.parametrize("group", [0, 1.5, True])
def test_a_bad_group_is_named(group):
    with pytest.raises((TypeError, ValueError), match="fp8_group"):
        ops.quantized_linear(randn(1, 64), identity(64), fp8_group=group)
