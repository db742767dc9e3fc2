import itertools

import pytest
import torch

from tests.helpers import check, cutile_only, each_backend, each_dtype, fp8, off_by_one, randn, tensor
from tilegym import ops
from tilegym.testing import assert_close, relative_error

pytestmark = pytest.mark.usefixtures("kernels")

each_float8 = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=["e4m3", "e5m2"])


def operands(m, n, k, block):
    across = -(-k // block[1])
    return fp8(m, k), fp8(n, k), *(randn(rows, across, dtype=torch.float32) for rows in (m, -(-n // block[0])))


@cutile_only
@each_float8
@pytest.mark.parametrize(("trans_a", "trans_b"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize(("m", "n", "k"), [(1, 37, 300), (80, 144, 272)])
def test_matmul(m, n, k, trans_a, trans_b, dtype):
    a, b = randn(*((k, m) if trans_a else (m, k)), dtype=dtype), randn(*((n, k) if trans_b else (k, n)), dtype=dtype)
    out = check(ops.matmul, a, b, trans_a, trans_b)
    assert (out.float() != ops.matmul(a, b, trans_a, trans_b, backend="pytorch").float()).float().mean() < 0.02


@cutile_only
@pytest.mark.parametrize(("m", "n", "k"), [(3, 40, 2**17 + 48), (1030, 1040, 1168)])
def test_a_long_sum_of_one_sign_loses_nothing(m, n, k):
    """Summed in 14 bits throughout, the later terms would be cut short."""
    a, b = ((randn(rows, k).abs() / 16).to(torch.float8_e4m3fn) for rows in (m, n))
    check(ops.matmul, a, b, trans_b=True)


@cutile_only
@each_backend
@each_float8
def test_matmul_saturates(dtype, backend):
    a, limit = tensor([[256.0, 256.0], [-256.0, -256.0], [1.0, 0.5]]).to(dtype), torch.finfo(dtype).max
    assert ops.matmul(a, a[:1], trans_b=True, backend=backend).tolist() == [[limit], [-limit], [384]]


@pytest.mark.kernel_backends("triton")
def test_a_backend_without_a_float8_kernel_declines():
    with pytest.raises(NotImplementedError, match="no float8 kernel"):
        ops.matmul(fp8(4, 4), fp8(4, 4), backend="triton")


@cutile_only
@each_backend
def test_scaled_product_is_a_sum_over_blocks(backend):
    A, B, As, Bs = operands(5, 7, 70, (3, 32))
    expected = As.new_zeros((5, 7), dtype=torch.float64)
    for n, k in itertools.product(range(7), range(70)):
        expected[:, n] += A[:, k].double() * As[:, k // 32] * B[n, k].double() * Bs[n // 3, k // 32]
    assert_close(ops.w8a8_block_fp8_matmul(A, B, As, Bs, (3, 32), torch.float32, backend=backend), expected)
    assert ops.w8a8_block_fp8_matmul(A, B, As, Bs, (3, 32), backend=backend).dtype == torch.float16


@cutile_only
@each_dtype
@pytest.mark.parametrize("block", [(128, 128), (1, 64), (96, 256), (2**40, 1000)])
def test_block_sizes(block, dtype):
    check(ops.w8a8_block_fp8_matmul, *operands(70, 200, 272, block), block, dtype)


@cutile_only
@pytest.mark.parametrize("shape", [(1, 130, 256), (67, 50, 100), (1030, 1032, 144), (3, 5, 0), (70, 5, 0), (3, 0, 32)])
def test_scaled_product_on_each_tile(shape):
    check(ops.w8a8_block_fp8_matmul, *operands(*shape, (128, 128)))


@cutile_only
def test_scaled_product_of_strided_input():
    A, B, As, Bs = operands(72, 130, 256, (128, 128))
    check(ops.w8a8_block_fp8_matmul, off_by_one(A), B.T.contiguous().T, As.T.contiguous().T, Bs.bfloat16().T)
    check(ops.w8a8_block_fp8_matmul, A.view(8, 9, 256).transpose(0, 1), B, As.view(8, 9, 2).transpose(0, 1), Bs)


@cutile_only
@each_backend
def test_bias_and_residual_are_added_to_the_scaled_product(backend):
    given, bias, residual = operands(5, 7, 70, (3, 32)), *(randn(*x, dtype=torch.float32) for x in ([7], [5, 7]))
    out = ops.w8a8_block_fp8_matmul(*given, (3, 32), torch.float32, bias=bias, residual=residual, backend=backend)
    product = ops.w8a8_block_fp8_matmul(*(x.double() for x in given), (3, 32), backend="pytorch")
    assert_close(out, product + bias + residual)


@cutile_only
@pytest.mark.parametrize("shape", [(70, 200, 272), (3, 5, 0)])
def test_strided_bias_and_residual(shape):
    terms = {"bias": randn(2 * shape[1])[::2], "residual": randn(shape[1], shape[0]).T}
    check(ops.w8a8_block_fp8_matmul, *operands(*shape, (128, 128)), None, torch.bfloat16, **terms)


@cutile_only
@each_backend
@pytest.mark.parametrize(
    ("block", "activation"), [((128, 128), "silu"), ((1, 272), "gelu"), ((200, 272), "gelu_tanh"), ((8, 64), "relu")]
)
def test_gated_product(block, activation, backend):
    (A, gate, As, gate_scales), (_, up, _, up_scales) = (operands(70, 200, 272, block) for _ in range(2))
    given = (A, gate, up, As / 16, gate_scales, up_scales, block, torch.bfloat16)
    gates, ups = (
        ops.w8a8_block_fp8_matmul(A.double(), B.double(), As / 16, Bs, block, backend="pytorch")
        for B, Bs in ((gate, gate_scales), (up, up_scales))
    )
    exact = (
        gates.relu() * ups
        if activation == "relu"
        else ops.gated_activation(gates, ups, activation=activation, backend="pytorch")
    )
    assert_close(ops.w8a8_gated_matmul(*given, activation=activation, backend=backend), exact)


@cutile_only
def test_bad_terms_and_partners():
    A, B, As, Bs = operands(4, 8, 100, (128, 128))
    with pytest.raises(TypeError, match=r"^bias: expected dtype torch\.float16"):
        ops.w8a8_block_fp8_matmul(A, B, As, Bs, bias=randn(8))
    with pytest.raises(ValueError, match=r"^residual: expected shape \[4, 8\]"):
        ops.w8a8_block_fp8_matmul(A, B, As, Bs, None, torch.bfloat16, residual=randn(8))
    with pytest.raises(ValueError, match=r"^up: expected shape \[8, 100\]"):
        ops.w8a8_gated_matmul(A, B, B[:4], As, Bs, Bs)


@cutile_only
def test_the_quantizers_results_fit_the_product():
    x, (_, B, _, Bs) = randn(2, 9, 200), operands(1, 40, 200, (128, 128))
    values, scales = ops.per_token_group_quant_fp8(x, backend="cutile")
    weight = B.double() * Bs.repeat_interleave(128, 1)[:, :200]
    out = ops.w8a8_block_fp8_matmul(values, B, scales, Bs, backend="cutile")
    assert relative_error(out, x.double() @ weight.T) < 0.035


@cutile_only
def test_a_depth_that_splits_a_step_is_left_to_the_reference():
    with pytest.raises(NotImplementedError, match="multiple of 32"):
        ops.w8a8_block_fp8_matmul(*operands(4, 8, 100, (8, 48)), (8, 48), backend="cutile")


@cutile_only
@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [("block_size", 128, TypeError), ("block_size", [128, 0], ValueError), ("output_dtype", torch.int8, TypeError)],
)
def test_bad_options(argument, value, error):
    with pytest.raises(error, match=f"^{argument}: expected"):
        ops.w8a8_block_fp8_matmul(*operands(4, 8, 100, (128, 128)), **{argument: value})
