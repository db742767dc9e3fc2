import math

import pytest
import torch

from tests.cuda_backend.helpers import check, on_hopper, randn
from tests.helpers import assert_identical, off_by_one
from tilegym import ops, record_calls

pytestmark = on_hopper


WHOLE = 2**20
each_block = pytest.mark.parametrize(
    "block", [(128, 128), (1, WHOLE), (WHOLE, WHOLE)], ids=["block", "channel", "tensor"]
)
each_shape = pytest.mark.parametrize(
    "shape",
    [(1, 16, 16), (65, 144, 144), (257, 128, 128), (2309, 4112, 1168), (300, 272, 8192), (3, 16, 0), (0, 16, 16)],
    ids=str,
)


def operands(m, n, k, dtype=torch.float8_e4m3fn, block=(128, 128)):
    scales = (randn(rows, math.ceil(k / block[1]), dtype=torch.float32) for rows in (m, math.ceil(n / block[0])))
    return randn(m, k).to(dtype), randn(n, k).to(dtype), *scales


@each_shape
def test_matmul(shape):
    a, b, *_ = operands(*shape)
    out = check(ops.matmul, a, b, trans_b=True)
    assert (out.float() != ops.matmul(a, b.T, backend="pytorch").float()).sum() <= 0.03 * out.numel() + 1


def test_matmul_saturates_and_loses_nothing_of_a_long_sum():
    a, b = ((randn(rows, 2**17 + 48).abs() / 16).to(torch.float8_e4m3fn) for rows in (130, 48))
    check(ops.matmul, a, b, trans_b=True)
    assert ops.matmul(a, (-b.float() * 16).to(b.dtype).T, backend="cuda").float().unique().tolist() == [-448]


@each_block
@each_shape
def test_shapes(shape, block):
    (m, n, _), given = shape, (*operands(*shape, block=block), block)
    check(ops.w8a8_block_fp8_matmul, *given)
    terms = {"bias": randn(n, scale=9), "residual": randn(m, n, scale=9)}
    check(ops.w8a8_block_fp8_matmul, *given, torch.bfloat16, **terms)


def test_long_sums_of_one_sign():
    """The tensor cores cut each term short, so here their errors add up. Summed there throughout, they lose a fifth."""
    A, B = (randn(rows, 18944).abs().to(torch.float8_e4m3fn) for rows in (130, 48))
    given = (A, B, randn(130, 1), randn(48, 1), (1, WHOLE), torch.bfloat16)
    check(ops.w8a8_block_fp8_matmul, *given)


@each_block
@pytest.mark.parametrize(
    ("shape", "activation"),
    [((1, 8, 16), "relu"), ((65, 136, 144), "gelu"), ((257, 128, 128), "gelu_tanh"), ((2309, 2056, 1168), "silu")],
    ids=str,
)
def test_gated_product(shape, activation, block):
    (A, gate, As, gate_scales), (_, up, _, up_scales) = (operands(*shape, block=block) for _ in range(2))
    given = (A, gate, up, As / 16, gate_scales.bfloat16(), up_scales.bfloat16(), block, torch.bfloat16)
    check(ops.w8a8_gated_matmul, *given, activation=activation)


def test_auto_takes_it_for_many_tiles():
    for rows, backend in ((16, "cutile"), (256, "cutile"), (4096, "cuda")):
        A, B, As, Bs = operands(rows, 3584, 256)
        with record_calls() as calls:
            ops.matmul(A, B.T, backend="auto")
            ops.w8a8_block_fp8_matmul(A, B, As, Bs, backend="auto")
            ops.w8a8_gated_matmul(A, B, B, As, Bs, Bs, backend="auto")
        assert {served for _, served in calls} == {backend}


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("output_dtype", [torch.bfloat16, torch.float16], ids=str)
@each_block
def test_dtypes(dtype, output_dtype, block):
    check(ops.w8a8_block_fp8_matmul, *operands(300, 200, 400, dtype, block), block, output_dtype)


def test_strided_input():
    A, B, As, Bs = operands(72, 136, 256)
    check(ops.w8a8_block_fp8_matmul, off_by_one(A), B.T.contiguous().T, As.T.contiguous().T, Bs.bfloat16().T)
    check(ops.w8a8_block_fp8_matmul, A.view(8, 9, 256).transpose(0, 1), B, As.view(8, 9, 2).transpose(0, 1), Bs)
    check(ops.w8a8_block_fp8_matmul, A[:1].expand(72, -1), B, As[:1].expand(72, -1), Bs)
    terms = {"bias": randn(272)[::2], "residual": off_by_one(randn(72, 136))}
    check(ops.w8a8_block_fp8_matmul, A, B, As, Bs, None, torch.bfloat16, **terms)


@each_block
def test_nan_stays_within_its_row(block):
    A, B, As, Bs = operands(2560, 2048, 2048, block=block)
    As[7, -1] = A[300, 5] = math.nan
    out = ops.w8a8_block_fp8_matmul(A, B, As, Bs, block, torch.bfloat16, backend="cuda")
    assert out.isnan().any(1).tolist() == out.isnan().all(1).tolist() == [row in (7, 300) for row in range(2560)]


@pytest.mark.large
def test_results_past_2_to_the_31_elements():
    A, B, As, Bs = operands(2**17 + 5, 2**14, 128)
    out = ops.w8a8_block_fp8_matmul(A, B, As, Bs, backend="cuda")
    assert_identical(out[-9:], check(ops.w8a8_block_fp8_matmul, A[-9:], B, As[-9:], Bs))
