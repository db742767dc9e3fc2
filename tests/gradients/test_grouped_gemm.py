import itertools
import math

import pytest
import torch

from tests.helpers import check_gradients, cutile_only, fp8, randn, tensor, trainable
from tilegym import ops
from tilegym.testing import assert_gradients_match_reference

pytestmark = [pytest.mark.usefixtures("training"), cutile_only]


@pytest.mark.parametrize(("transpose_a", "transpose_b"), list(itertools.product([False, True], repeat=2)))
def test_bmm(transpose_a, transpose_b):
    a, b = randn(2, *((72, 40) if transpose_a else (40, 72))), randn(2, *((130, 72) if transpose_b else (72, 130)))
    check_gradients(ops.bmm, *trainable(a, b), transpose_a, transpose_b)


def test_group_gemm_with_a_shared_factor():
    (shared,) = trainable(randn(32, 48))
    group_A = trainable(randn(5, 32), randn(70, 32))
    assert_gradients_match_reference(
        lambda a, b, backend: ops.group_gemm(a, [b, b], backend=backend), group_A, shared, backend="cutile"
    )


@pytest.mark.parametrize("transpose_b", [False, True])
def test_an_empty_group_and_rows_in_none_get_zero_gradients(transpose_b):
    a, b = randn(200, 72), randn(4, *((136, 72) if transpose_b else (72, 136)))
    a[:3] = a[190:] = math.nan
    offsets = tensor([3, 4, 4, 133, 190])
    grad_a, grad_b = check_gradients(ops.ragged_bmm, *trainable(a, b), offsets, transpose_b=transpose_b)
    assert not any(part.any() for part in (grad_a[:3], grad_a[190:], grad_b[1]))


def test_float8_matmul():
    gradients = check_gradients(ops.matmul, *trainable(fp8(32, 48), fp8(48, 64)))
    assert all(gradient.dtype == torch.float8_e4m3fn for gradient in gradients)
