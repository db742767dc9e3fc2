import math

import pytest
import torch

from tests.helpers import assert_identical, cutile_only, each_backend, each_dtype, off_by_one, randn, tensor
from tilegym import ops
from tilegym.testing import relative_error

pytestmark = [pytest.mark.usefixtures("kernels"), cutile_only]


def assert_same_bits(op, *args):
    """Two roundings of one number differ by a whole step or not at all, so no tolerance would be tight enough."""
    assert_identical(op(*args, backend="cutile"), op(*args, backend="pytorch"))


@each_backend
def test_known_fp8_groups(backend):
    x = tensor([[896.0, -2.0, 34.0, 0.0, 0.0, 0.0, -7.0]])
    values, scales = ops.per_token_group_quant_fp8(x, 3, backend=backend)
    assert values.dtype == torch.float8_e4m3fn
    assert values.tolist() == [[448, -1, 16, 0, 0, 0, -448]]  # 17 is a tie, and goes to the even neighbour
    torch.testing.assert_close(scales, tensor([[2.0, 2.0**-126, 1 / 64]]), atol=0, rtol=2e-7)


@each_dtype
@pytest.mark.parametrize(("width", "group_size"), [(256, 128), (200, 128), (100, 48), (96, 2**40), (5, 1)])
def test_fp8_groups(width, group_size, dtype):
    assert_same_bits(ops.per_token_group_quant_fp8, randn(3, 7, width, dtype=dtype), group_size)


def test_fp8_groups_of_strided_input():
    x = randn(7, 4, 192)
    for view in (x[..., -64:], x[:, 0].T, off_by_one(x), x[0, 0], x[:1].expand(7, 4, 192), x[..., :0]):
        assert_same_bits(ops.per_token_group_quant_fp8, view, 32)


@each_backend
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_fp8_groups_restore_any_magnitude(size, backend):
    x = randn(4, 256, scale=size)
    values, scales = ops.per_token_group_quant_fp8(x, backend=backend)
    assert relative_error(values.double() * scales.repeat_interleave(128, 1), x) < 0.03


@each_backend
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_number_that_is_not_finite_shows_in_its_fp8_groups_scale(bad, backend):
    x = randn(1, 64)
    x[0, 40] = bad
    assert ops.per_token_group_quant_fp8(x, 32, backend=backend)[1].isfinite().tolist() == [[True, False]]
