import math

import pytest
import torch

from tests.cuda_backend.helpers import check, on_hopper, randn
from tests.helpers import assert_identical, off_by_one
from tilegym import ops

pytestmark = on_hopper


def operands(m, n, k, dtype=torch.float8_e4m3fn):
    scales = (randn(rows, math.ceil(k / 128), dtype=torch.float32) for rows in (m, math.ceil(n / 128)))
    return randn(m, k).to(dtype), randn(n, k).to(dtype), *scales


@pytest.mark.parametrize(
    "shape",
    [(1, 8, 16), (65, 136, 144), (257, 128, 128), (2309, 2056, 656), (300, 264, 8192), (3, 8, 0), (0, 8, 16)],
    ids=str,
)
def test_shapes(shape):
    check(ops.w8a8_block_fp8_matmul, *operands(*shape))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("output_dtype", [torch.bfloat16, torch.float16], ids=str)
def test_dtypes(dtype, output_dtype):
    check(ops.w8a8_block_fp8_matmul, *operands(300, 200, 400, dtype), None, output_dtype)


def test_strided_input():
    A, B, As, Bs = operands(72, 136, 256)
    check(ops.w8a8_block_fp8_matmul, off_by_one(A), B.T.contiguous().T, As.T.contiguous().T, Bs.bfloat16().T)
    check(ops.w8a8_block_fp8_matmul, A.view(8, 9, 256).transpose(0, 1), B, As.view(8, 9, 2).transpose(0, 1), Bs)
    check(ops.w8a8_block_fp8_matmul, A[:1].expand(72, -1), B, As[:1].expand(72, -1), Bs)


def test_nan_stays_within_its_row():
    A, B, As, Bs = operands(2560, 2048, 256)
    As[7, 1] = math.nan
    out = ops.w8a8_block_fp8_matmul(A, B, As, Bs, backend="cuda")
    assert out.isnan().any(1).nonzero().tolist() == [[7]]


@pytest.mark.large
def test_results_past_2_to_the_31_elements():
    A, B, As, Bs = operands(2**17 + 5, 2**14, 128)
    out = ops.w8a8_block_fp8_matmul(A, B, As, Bs, backend="cuda")
    assert_identical(out[-9:], check(ops.w8a8_block_fp8_matmul, A[-9:], B, As[-9:], Bs))
