import itertools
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
@pytest.mark.parametrize(
    ("width", "group_size"), [(256, 128), (200, 128), (100, 48), (96, 2**40), (5, 1), (9000, 9000)]
)
def test_fp8_groups(width, group_size, dtype):
    assert_same_bits(ops.per_token_group_quant_fp8, randn(3, 7, width, dtype=dtype), group_size)


@each_backend
@pytest.mark.parametrize(("width", "group_size"), [(384, 128), (200, 128), (200, 200), (100, 48), (17000, 2**40)])
def test_normed_fp8_groups(width, group_size, backend):
    x, weight = randn(2, 3, 2 * width)[..., :width], randn(width)
    values, scales = ops.rms_norm_quant_fp8(x, weight, 0.1, group_size, offset=1.0, backend=backend)
    normed = x.double() * (x.double().square().mean(-1, keepdim=True) + 0.1).rsqrt() * (weight.double() + 1)
    expected, expected_scales = ops.per_token_group_quant_fp8(normed, group_size, backend="pytorch")
    assert relative_error(scales, expected_scales) < 1e-6
    assert (values.float() != expected.float()).float().mean() < 0.01  # a tie may go either way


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


E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).tolist()


def nearest(values, x):
    """The index of the nearest of the ascending values, and of two the even one."""
    return min(range(len(values)), key=lambda index: (abs(values[index] - x), index % 2))


def nvfp4_by_loop(x, s_enc):
    (rows, columns), across = x.shape, -(-x.shape[1] // 64)
    packed, scales = [[0] * (columns // 2) for _ in range(rows)], [0] * (-(-rows // 128) * across * 512)
    for r, row in enumerate(x.tolist()):
        for g in range(columns // 16):
            group = row[16 * g : 16 * g + 16]
            bits = nearest(E4M3, max(map(abs, group)) / 6 * s_enc)
            scales[(r // 128 * across + g // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + g % 4] = bits
            for i, value in enumerate(group):
                code = nearest(E2M1, abs(value) * s_enc / E4M3[bits]) if bits else 0
                packed[r][8 * g + i // 2] |= (code + 8 * (value < 0)) << 4 * (i % 2)
    return [packed, scales]


@each_backend
def test_nvfp4_is_its_formula(backend):
    """Rows range from a scale of zero to one that saturates."""
    x = randn(130, 80) * tensor([2.0 ** (row % 26 - 13) for row in range(130)], torch.bfloat16)[:, None]
    assert [result.tolist() for result in ops.nvfp4_quantize(x, 2.0, backend=backend)] == nvfp4_by_loop(x, 2.0)


@each_backend
def test_nvfp4_ties_go_to_even_under_every_scale(backend):
    midpoints = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0]
    x = tensor(E4M3[1:])[:, None] * tensor([6.0, *midpoints, 0.0, *(-x for x in midpoints)])
    between_scales = tensor([3 * (low + high) for low, high in itertools.pairwise(E4M3)])[:, None].expand(-1, 16)
    x = torch.cat((x, between_scales))
    assert [result.tolist() for result in ops.nvfp4_quantize(x, backend=backend)] == nvfp4_by_loop(x, 1.0)


@each_dtype
def test_nvfp4(dtype):
    x = randn(200, 208, dtype=dtype)
    for view in (x, x[:3, 16:32], off_by_one(x), x[:32].T, x[:, :0]):
        assert_same_bits(ops.nvfp4_quantize, view, 6 * 448 / 4.3)


@each_backend
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_number_that_is_not_finite_makes_its_nvfp4_scale_nan(bad, backend):
    x = randn(1, 64)
    x[0, 40] = bad
    scales = ops.nvfp4_quantize(x, backend=backend)[1].view(torch.float8_e4m3fn)
    assert scales.float().isnan().nonzero().tolist() == [[2]]


def test_bad_input():
    for x, s_enc, blamed in ((randn(4, 24), 1.0, "x"), (randn(4, 16).int(), 1.0, "x"), (randn(4, 16), 0.0, "s_enc")):
        with pytest.raises(ValueError, match=f"^{blamed}: expected"):
            ops.nvfp4_quantize(x, s_enc)
    with pytest.raises(ValueError, match=r"^group_size: expected"):
        ops.per_token_group_quant_fp8(randn(4, 16), 0)
