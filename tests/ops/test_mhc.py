import math

import pytest
import torch

from tests.helpers import (
    assert_identical,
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
from tilegym.testing import assert_close

pytestmark = [pytest.mark.usefixtures("kernels"), cutile_only]

ALPHAS = (0.5, -1.5, 2.0)


def coefficient_inputs(tokens, depth, n, dtype=torch.bfloat16):
    width = 2 * n + n * n
    x, w = randn(tokens, depth, dtype=dtype, scale=3), randn(depth, width, dtype=dtype, scale=depth**-0.5)
    return x, w, n, *ALPHAS, randn(width, dtype=dtype)


def sinkhorn_by_formula(y, n):
    rows = []
    for row in y.double():
        matrix = row[2 * n :].view(n, n).exp()
        for _ in range(20):
            matrix = matrix / matrix.sum(1)[:, None]
            matrix = matrix / matrix.sum(0)
        rows.append(torch.cat((row[: 2 * n], matrix.flatten())))
    return torch.stack(rows)


def test_the_coefficients_reference_follows_the_formula():
    x, w, *_, bias = inputs = coefficient_inputs(3, 10, 2, torch.float64)
    rms = x.norm(dim=1, keepdim=True) / math.sqrt(10)
    z = tensor([0.5] * 2 + [-1.5] * 2 + [2.0] * 4) * (x @ w) / rms + bias
    expected = torch.cat((1 / (1 + (-z[:, :2]).exp()), 2 / (1 + (-z[:, 2:4]).exp()), z[:, 4:]), 1)
    torch.testing.assert_close(ops.mhc_gemm_rms_scale(*inputs), (expected, rms))


@each_dtype
@pytest.mark.parametrize(("tokens", "depth", "n"), [(1, 7, 1), (70, 200, 4), (5, 1100, 4), (3, 50, 11), (2, 300, 11)])
def test_coefficients(dtype, tokens, depth, n):
    check(ops.mhc_gemm_rms_scale, *coefficient_inputs(tokens, depth, n, dtype))


def test_coefficients_take_the_biass_dtype_and_squares_do_not_overflow():
    x, w, *rest, bias = coefficient_inputs(3, 64, 4, torch.float16)
    y, rms = check(ops.mhc_gemm_rms_scale, off_by_one(x * 1000), w.T.contiguous().T, *rest, bias.float())
    assert y.dtype == rms.dtype == torch.float32


@pytest.mark.parametrize(
    ("of_x", "of_w"), [(torch.bfloat16, torch.float32), (torch.float16, torch.bfloat16), (torch.float32, torch.float16)]
)
@pytest.mark.parametrize(("tokens", "depth"), [(70, 100), (5, 1100)])
def test_coefficients_of_mixed_dtypes_round_neither(of_x, of_w, tokens, depth):
    x, w, *rest = coefficient_inputs(tokens, depth, 4, torch.float32)
    check(ops.mhc_gemm_rms_scale, x.to(of_x), w.to(of_w), *rest)  # the bias makes the result fp32


@each_backend
@pytest.mark.parametrize("depth", [16, 1100])
def test_a_row_of_zeros_gets_the_bias_alone(backend, depth):
    x, *rest, bias = coefficient_inputs(3, depth, 2, torch.float32)
    x[1] = 0
    y, rms = ops.mhc_gemm_rms_scale(x, *rest, bias, backend=backend)
    assert_close(y[1], torch.cat((bias[:2].sigmoid(), 2 * bias[2:4].sigmoid(), bias[4:])))
    assert rms[1] == 0


@each_backend
def test_alphas_may_be_tensors(backend):
    x, w, n, *_, bias = inputs = coefficient_inputs(3, 1100, 2)
    mixed = (tensor(ALPHAS[0]), ALPHAS[1], tensor([ALPHAS[2]], torch.bfloat16))
    expected = ops.mhc_gemm_rms_scale(*inputs, cfg=None, w_nt=None, backend=backend)
    assert_identical(ops.mhc_gemm_rms_scale(x, w, n, *mixed, bias, backend=backend), expected)


def test_the_sinkhorn_reference_follows_the_formula():
    y = randn(4, 15, dtype=torch.float64, scale=5)  # far from balanced, so that each round shows
    torch.testing.assert_close(ops.mhc_sinkhorn(y, 3, inplace=False), sinkhorn_by_formula(y, 3))


@each_dtype
@pytest.mark.parametrize(("tokens", "n"), [(3, 1), (5, 2), (33, 4), (9, 5), (2, 17)])
def test_sinkhorn(dtype, tokens, n):
    check(ops.mhc_sinkhorn, randn(tokens, 2 * n + n * n, dtype=dtype, scale=3), n, inplace=False)


@each_backend
def test_sinkhorn_of_logits_whose_exponentials_leave_fp32(backend):
    y = tensor([[0.0] * 4 + [200, 1, 201, 0], [0.0] * 4 + [-300, -301, -math.inf, -300]])
    assert_close(ops.mhc_sinkhorn(y, 2, inplace=False, backend=backend), sinkhorn_by_formula(y, 2))


@each_backend
def test_sinkhorn_overwrites_only_the_matrices(backend):
    space = randn(6, 20)
    expected, y = space.clone(), space[:5, 1:16]
    expected[:5, 7:16] = ops.mhc_sinkhorn(y, 3, inplace=False, backend=backend)[:, 6:]
    version = y._version
    assert ops.mhc_sinkhorn(y, 3, backend=backend) is y
    assert_identical(space, expected)
    assert y._version > version


def test_a_compiled_layer_with_float_alphas_and_sinkhorn_in_place():
    def layer(x, *rest):
        y, _ = ops.mhc_gemm_rms_scale(x, *rest, backend=under_test())
        ops.mhc_sinkhorn(y, 2, backend=under_test())
        return ops.mhc_apply_residual(x, x[:, :8], y, 2, backend=under_test())

    inputs = coefficient_inputs(3, 16, 2)
    assert_identical(torch.compile(layer, fullgraph=True, backend="aot_eager")(*inputs), layer(*inputs))


def test_the_residual_reference_follows_the_formula():
    x, f_out, y = (randn(2, size, dtype=torch.float64) for size in (15, 5, 15))
    streams = [y[b, 6:].view(3, 3) @ x[b].view(3, 5) + torch.outer(y[b, 3:6], f_out[b]) for b in range(2)]
    torch.testing.assert_close(ops.mhc_apply_residual(x, f_out, y, 3), torch.stack(streams).flatten(1))


@each_dtype
@pytest.mark.parametrize(("n", "width"), [(1, 1), (4, 2048), (3, 1100), (11, 7), (2, 0)])
def test_residual(dtype, n, width):
    x, f_out, y = (randn(2, size, dtype=dtype) for size in (n * width, width, 2 * n + n * n))
    check(ops.mhc_apply_residual, x, f_out, y, n)


def test_residual_of_views_with_fp32_coefficients():
    check(ops.mhc_apply_residual, randn(3, 80)[:, ::2], randn(10, 3).T, off_by_one(randn(3, 24).float()), 4)


def test_more_streams_than_a_block_holds_are_declined():
    y = randn(1, 65 * 67)
    with pytest.raises(NotImplementedError, match="at most 64 streams"):
        ops.mhc_sinkhorn(y, 65, backend=under_test())
    assert_close(ops.mhc_sinkhorn(y, 65, inplace=False), sinkhorn_by_formula(y, 65))


def test_bad_input():
    x, w, n, *_, bias = coefficient_inputs(3, 16, 2)
    with pytest.raises(ValueError, match=r"^alpha_post: expected"):
        ops.mhc_gemm_rms_scale(x, w, n, 1.0, math.inf, 1.0, bias)
    with pytest.raises(ValueError, match=r"^x: expected at least one feature"):
        ops.mhc_gemm_rms_scale(x[:, :0], w[:0], n, *ALPHAS, bias)
    with pytest.raises(ValueError, match=r"^n: expected"):
        ops.mhc_sinkhorn(w, 0)
    with pytest.raises(ValueError, match=r"^y: expected shape \[M, 15\]"):
        ops.mhc_sinkhorn(w, 3)
    with pytest.raises(ValueError, match=r"^y: expected a tensor that can be written"):
        ops.mhc_sinkhorn(bias.expand(3, -1), 2)
    with pytest.raises(ValueError, match=r"^x: expected shape \[M, 3 \* C\]"):
        ops.mhc_apply_residual(x, x[:, :5], randn(3, 15), 3)
