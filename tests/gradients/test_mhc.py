import pytest
import torch

from tests.helpers import assert_identical, check_gradients, cutile_only, each_dtype, randn, trainable, under_test
from tilegym import ops
from tilegym.testing import relative_error

pytestmark = [pytest.mark.usefixtures("training"), cutile_only]


def coefficients(tokens, n, depth, dtype, w_dtype=None):
    width, w_dtype = 2 * n + n * n, w_dtype or dtype
    x, w = trainable(randn(tokens, depth, dtype=dtype, scale=3), randn(depth, width, dtype=w_dtype, scale=depth**-0.5))
    return x, w, n, *trainable(*(randn(size, dtype=w_dtype) for size in (1, 1, 1, width)))


def layer(x, w, alphas, bias, f_out, backend=None):
    y, rms = ops.mhc_gemm_rms_scale(x, w, 2, *alphas, bias, backend=backend)
    ops.mhc_sinkhorn(y, 2, backend=backend)
    return ops.mhc_apply_residual(x, f_out, y, 2, backend=backend), rms


def layer_inputs(dtype):
    return trainable(*(randn(*shape, dtype=dtype, scale=0.6) for shape in ((9, 8), (8, 8), (3,), (8,), (9, 4))))


def test_the_references_have_the_true_gradients():
    assert torch.autograd.gradcheck(layer, layer_inputs(torch.float64), fast_mode=True)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_a_layer_that_balances_in_place(is_compiled):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer
    inputs, incoming = layer_inputs(torch.float32), (randn(9, 8).float(), randn(9, 1).float())
    ours = torch.autograd.grad(compiled(*inputs, under_test()), inputs, incoming)
    for actual, expected in zip(ours, torch.autograd.grad(layer(*inputs, "pytorch"), inputs, incoming), strict=True):
        assert relative_error(actual, expected) < 1e-5


@each_dtype
@pytest.mark.parametrize(("tokens", "n", "depth"), [(200, 4, 264), (3, 1, 5), (70, 11, 77)], ids=str)
def test_coefficients(tokens, n, depth, dtype):
    check_gradients(ops.mhc_gemm_rms_scale, *coefficients(tokens, n, depth, dtype))


def test_coefficients_where_a_block_walks_over_several_tiles(two_resident_blocks):
    check_gradients(ops.mhc_gemm_rms_scale, *coefficients(330, 4, 128, torch.bfloat16))


def test_coefficients_whose_depth_is_split():
    check_gradients(ops.mhc_gemm_rms_scale, *coefficients(5, 2, 1100, torch.bfloat16))


def test_fp32_parameters_beside_bf16_streams():
    check_gradients(ops.mhc_gemm_rms_scale, *coefficients(40, 4, 96, torch.bfloat16, torch.float32))


def test_alphas_that_are_floats():
    x, w, n, *_, bias = coefficients(40, 3, 96, torch.float32)
    check_gradients(ops.mhc_gemm_rms_scale, x, w, n, 0.3, -1.2, 0.7, bias)


def test_small_gradients_of_large_fp16_streams_reach_w():
    x, w, *rest = coefficients(40, 2, 64, torch.float16)
    x, incoming = x.detach() * 1000, randn(40, 8, dtype=torch.float16, scale=1e-3)
    ours, theirs = (
        torch.autograd.grad(ops.mhc_gemm_rms_scale(x, w, *rest, backend=backend)[0], w, incoming)[0]
        for backend in (under_test(), "pytorch")
    )
    assert relative_error(ours, theirs) < 2e-3


@pytest.mark.parametrize("backend", ["kernels", "pytorch"], indirect=True)
def test_a_padding_token_of_zeros_adds_nothing_to_the_gradients(backend):
    x, w, bias = (randn(*shape, dtype=torch.float32) for shape in ((3, 8), (8, 8), (8,)))
    x[2] = 0
    x, w = trainable(x, w)

    def gradients(rows):
        results = ops.mhc_gemm_rms_scale(rows, w, 2, 0.5, 0.5, 0.5, bias, backend=backend)
        return torch.autograd.grad(sum(map(torch.sum, results)), (x, w))

    torch.testing.assert_close(gradients(x), gradients(x[:2]))


@each_dtype
@pytest.mark.parametrize(("tokens", "n"), [(70, 4), (9, 1), (9, 5), (2, 33)], ids=str)
def test_sinkhorn(tokens, n, dtype):
    check_gradients(ops.mhc_sinkhorn, *trainable(randn(tokens, 2 * n + n * n, dtype=dtype)), n, inplace=False)


@pytest.mark.parametrize("scale", [6, 60])
def test_sinkhorn_far_from_balance(scale):
    """Twenty rounds are then far from the limit, and at 60 most exponentials leave fp32."""
    y, incoming = trainable(randn(64, 24, dtype=torch.float32, scale=scale))[0], randn(64, 24, dtype=torch.float32)
    ours, exact = (
        torch.autograd.grad(ops.mhc_sinkhorn(y.to(dtype), 4, inplace=False, backend=backend), y, incoming.to(dtype))[0]
        for backend, dtype in ((under_test(), torch.float32), ("pytorch", torch.float64))
    )
    assert_identical(ours[:, :8], incoming[:, :8])
    assert relative_error(ours[:, 8:], exact[:, 8:]) < 2e-5


@each_dtype
@pytest.mark.parametrize(("n", "width"), [(4, 1100), (1, 3), (5, 300), (33, 20)], ids=str)
def test_residual(n, width, dtype):
    shapes = ((3, n * width), (3, width), (3, 2 * n + n * n))
    check_gradients(ops.mhc_apply_residual, *trainable(*(randn(*shape, dtype=dtype) for shape in shapes)), n)


def test_residual_in_three_dtypes():
    x, f_out, y = trainable(randn(5, 96), randn(5, 32, dtype=torch.float16), randn(5, 15, dtype=torch.float32))
    check_gradients(ops.mhc_apply_residual, x, f_out, y, 3)


def test_streams_of_no_features_give_the_coefficients_zeros():
    x, f_out, y = trainable(randn(5, 0), randn(5, 0), randn(5, 15))
    assert not torch.autograd.grad(ops.mhc_apply_residual(x, f_out, y, 3, backend=under_test()).sum(), y)[0].any()
