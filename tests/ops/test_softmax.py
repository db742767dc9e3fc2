import math

import pytest
import torch

from tests.helpers import check, each_dtype, off_by_one, randn, under_test
from tilegym import ops

pytestmark = pytest.mark.usefixtures("kernels")


@each_dtype
@pytest.mark.parametrize("width", [1, 7, 256, 1008, 4096, 5001, 32768, 70000])
@pytest.mark.served_by_cuda(width=(256, 1008, 4096, 32768, 70000))
def test_any_row_length(width, dtype):
    check(ops.softmax, randn(3, width, dtype=dtype, scale=3))


@pytest.mark.parametrize(
    ("shape", "dim"), [((), 0), ((9,), -1), ((4, 5, 6), 0), ((4, 5, 6), -2), ((3, 32, 1), 1)], ids=str
)
def test_any_rank_and_dim(shape, dim):
    assert check(ops.softmax, randn(*shape), dim=dim).is_contiguous()


def test_strided_input():
    x = randn(7, 4, 192)
    for view in (x[..., -64:], x[..., ::2], x.transpose(0, 2), off_by_one(x), x[:1].expand(5, 4, 192)):
        check(ops.softmax, view)


@pytest.mark.parametrize("width", [64, 5000])
@pytest.mark.served_by_cuda
def test_extreme_scores(width):
    x = randn(5, width, dtype=torch.float32)
    x[0] += 3e4
    x[1] -= 3e4
    x[2, :-3] = -math.inf
    x[3, 1::2] = torch.finfo(torch.float32).min
    x[4] = torch.finfo(torch.float32).min
    check(ops.softmax, x)


@pytest.mark.parametrize("width", [64, 5000])
@pytest.mark.served_by_cuda
def test_nan_comes_out_where_torch_has_it(width):
    x = randn(4, width)
    x[0, 5], x[1, 5], x[2] = math.nan, math.inf, -math.inf
    assert torch.equal(ops.softmax(x, backend=under_test()).isnan(), x.softmax(-1).isnan())
