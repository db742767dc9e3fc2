"""Products and quantisers on arrays past 2^31 elements: the last rows equal those rows computed alone."""

import pytest
import torch

from tests.helpers import assert_identical, cutile_only, fp8, randn, tensor
from tilegym import ops
from tilegym.testing import assert_close

pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.large, cutile_only]

ROWS, WIDTH, LAST = 2**19 + 128, 4096, slice(-128, None)


@pytest.fixture
def x():
    return torch.randn(ROWS, WIDTH, dtype=torch.bfloat16, device="cuda")


def test_transpose(x):
    assert_identical(ops.transpose(x, backend="cutile")[:, LAST], x[LAST].T)


@pytest.mark.parametrize("op", [ops.per_token_group_quant_fp8, ops.nvfp4_quantize])
def test_quantizers(op, x):
    for whole, alone in zip(op(x, backend="cutile"), op(x[LAST], backend="pytorch"), strict=True):
        assert_identical(whole[-len(alone) :], alone)


def test_grouped_products(x):
    b = randn(2, WIDTH, 64)
    expected = x[LAST].double() @ b[1].double()
    assert_close(ops.bmm(x.view(2, -1, WIDTH), b, backend="cutile")[1, LAST], expected)
    assert_close(ops.group_gemm([x[:5], x], list(b), backend="cutile")[1][LAST], expected)
    assert_close(ops.ragged_bmm(x, b, tensor([0, ROWS - 200, ROWS]), backend="cutile")[LAST], expected)


def test_scaled_product(x):
    (A, As), B, Bs = ops.per_token_group_quant_fp8(x, backend="cutile"), fp8(64, WIDTH), randn(1, WIDTH // 128)
    expected = ops.w8a8_block_fp8_matmul(A[LAST].double(), B.double(), As[LAST], Bs, backend="pytorch")
    assert_close(ops.w8a8_block_fp8_matmul(A, B, As, Bs, backend="cutile")[LAST], expected)
