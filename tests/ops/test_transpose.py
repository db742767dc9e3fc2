import pytest
import torch

from tests.helpers import assert_identical, cutile_only, each_backend, off_by_one, randn
from tilegym import ops

pytestmark = [pytest.mark.usefixtures("kernels"), cutile_only, each_backend]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn])
def test_every_element_moves(dtype, backend):
    x = randn(130, 201, dtype=dtype)
    for view in (x, x[:1], x[:, :1], x.T, x[::2, 3::5], off_by_one(x), x[:1].expand(70, 201), x[:, :0]):
        out = ops.transpose(view, backend=backend)
        assert_identical(out, view.T)
        assert out.is_contiguous()
        assert out.untyped_storage() is not view.untyped_storage()


def test_out(backend):
    x = randn(70, 70)
    expected = x.T.clone()
    for out in (randn(70, 70), randn(70, 140)[:, ::2], x):
        assert ops.transpose(x, out, static_persistent=True, backend=backend) is out
        assert_identical(out, expected)


def test_a_bad_out(backend):
    with pytest.raises(ValueError, match=r"out: expected shape \[5, 3\]"):
        ops.transpose(randn(3, 5), randn(3, 5), backend=backend)
    with torch.enable_grad(), pytest.raises(ValueError, match="out: expected None when gradients"):
        ops.transpose(randn(3, 5).requires_grad_(), randn(5, 3), backend=backend)
