import math

import pytest
import torch
import torch.nn.functional as F

import tilegym
from tests.helpers import assert_identical, check, cutile_only, each_backend, each_dtype, off_by_one, randn, tensor
from tilegym import ops
from tilegym.testing import assert_close

pytestmark = [pytest.mark.usefixtures("kernels"), cutile_only]


@each_backend
def test_known_values(backend):
    x, weight, bias = tensor([[1.0, 2.0, 6.0]]), tensor([1.0, 2.0, 3.0]), tensor([10.0, 20.0, 30.0])
    out, mean, rstd = ops.layer_norm(x, 1, 2, weight, bias, 13 / 3, 0.5, return_statistics=True, backend=backend)
    assert_close(out, tensor([[10 - 2 / 3 * 1.5, 20 - 1 / 3 * 2.5, 30 + 3.5]]))
    assert_close(torch.cat((mean, rstd)), tensor([3, 1 / 3]))


@pytest.mark.parametrize(("start", "end"), [(0, 4), (0, 1), (1, 2), (1, -1), (-2, None), (-3, 4)])
def test_any_run_of_dims_is_torchs_norm_of_them(start, end):
    x, dims = randn(2, 70, 3, 25, dtype=torch.float32), list(range(4))[start:end]
    shape, last = x.shape[start:end], list(range(4 - len(dims), 4))
    weight, bias = randn(2, *shape, dtype=torch.float32)
    expected = F.layer_norm(x.movedim(dims, last).double(), shape, weight.double(), bias.double()).movedim(last, dims)
    out, mean, _ = check(ops.layer_norm, x, start, end, weight, bias.flatten(), 1e-5, return_statistics=True)
    assert_close(out, expected)
    torch.testing.assert_close(mean, x.mean(dims))


@each_dtype
@pytest.mark.parametrize("width", [1, 100, 1152, 4096, 24577])
def test_any_width(width, dtype):
    check(ops.layer_norm, randn(5, width, dtype=dtype) + 1, -1, None, *randn(2, width, dtype=dtype), 1e-5)


@each_backend
@pytest.mark.parametrize("shape", [(2, 100), (2, 1100), (2, 20500), (2, 100, 3)], ids=str)
def test_a_large_mean_and_padding_stay_out_of_the_variance(shape, backend):
    x = randn(*shape, dtype=torch.float32) + 500
    out = ops.layer_norm(x, 1, 2, None, None, 0.0, backend=backend)
    assert (out.var(1, correction=0) - 1).abs().max() < 1e-4


def test_the_tiles_of_a_long_row_may_have_unlike_means():
    check(ops.layer_norm, randn(1, 30000, dtype=torch.float32).sort().values, -1, None, None, None, 1e-5)


def test_squares_do_not_overflow_fp16():
    check(ops.layer_norm, randn(2, 512, dtype=torch.float16, scale=1e4), -1, None, None, None, 1e-5)


def test_strided_input():
    x, weight = randn(7, 4, 192), randn(128, dtype=torch.float32)[::2]
    for view in (x[..., -64:], x[..., ::3], x[..., :64].transpose(0, 1), off_by_one(x[..., :64])):
        check(ops.layer_norm, view, -1, None, weight, None, 1e-5)
    check(ops.layer_norm, x[..., :64].mT, 1, 2, None, weight, 1e-5)


@each_backend
@pytest.mark.parametrize("shape", [(3, 50), (3, 50, 2)], ids=str)
def test_given_statistics_replace_the_computed_ones(shape, backend):
    x, (mean, rstd) = randn(*shape), randn(2, 3, *shape[2:], dtype=torch.float32)
    out = ops.layer_norm(x, 1, 2, None, None, 1e-5, mean=mean, rstd=rstd, backend=backend)
    assert_close(out, (x.double() - mean[:, None]) * rstd[:, None])


@each_backend
def test_rows_of_nothing_have_no_mean(backend):
    out, mean, rstd = ops.layer_norm(randn(3, 0), 1, 2, None, None, 1e-5, return_statistics=True, backend=backend)
    assert out.shape == (3, 0)
    assert torch.cat((mean, rstd)).isnan().tolist() == [True] * 6


@each_backend
def test_nvidias_other_spellings(backend):
    x, (weight, bias) = randn(2, 3, 100, dtype=torch.float32), randn(2, 100, dtype=torch.float32)
    expected = ops.layer_norm(x, 2, 3, weight, bias, 1e-3, 1.0, backend=backend)
    assert_identical(ops.layer_norm_legacy(x, (100,), weight, bias, 1e-3, 1.0, backend=backend), expected)
    for name in ("x", "input"):
        named = {name: x, "normalized_shape": None, "weight": weight, "bias": bias, "eps": 1e-3, "weight_shift": 1.0}
        assert_identical(ops.layer_norm_legacy(**named, backend=backend), expected)

    out, mean, rstd, *sizes = ops.persistent_layer_norm(x, (100,), weight + 1, bias, 1e-3, backend=backend)
    assert_identical(out, expected)
    assert sizes == [128, 8]
    assert_close(rstd, (x.double().var(-1, correction=0) + 1e-3).rsqrt().flatten())
    out, same_mean, *_ = ops.persistent_layer_norm(x, 100, None, None, 1e-3, mean, rstd * 0 + 2, backend=backend)
    assert same_mean is mean
    assert_close(out, 2 * (x.double() - x.double().mean(-1, keepdim=True)))
    assert tilegym.has_backend_impl("persistent_layer_norm", backend)


@pytest.mark.parametrize(
    ("changes", "blamed", "error"),
    [
        ({"start_dim": 2}, "start_dim", ValueError),
        ({"start_dim": 1.0}, "start_dim", TypeError),
        ({"end_dim": -1}, "end_dim", ValueError),
        ({"end_dim": 3}, "end_dim", ValueError),
        ({"eps": math.nan}, "eps", ValueError),
        ({"weight_shift": 1.0}, "weight_shift", ValueError),
        ({"return_statistics": 1}, "return_statistics", TypeError),
        ({"mean": [0.0] * 3}, "rstd", ValueError),
        ({"mean": [0.0] * 3, "rstd": [1.0] * 2}, "rstd", ValueError),
        ({"mean": [0] * 3, "rstd": [1.0] * 3}, "mean", TypeError),
    ],
)
def test_bad_input(changes, blamed, error):
    changes = {name: tensor(value) if isinstance(value, list) else value for name, value in changes.items()}
    with pytest.raises(error, match=f"^{blamed}: expected"):
        ops.layer_norm(randn(3, 8), **{"start_dim": 1, "end_dim": 2, "eps": 0.1, **changes}, weight=None, bias=None)
