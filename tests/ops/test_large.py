"""Tensors past 2^31 elements, and grids past cuTile's limit. The last rows must equal those rows computed alone."""

import pytest
import torch

from tests.helpers import randn
from tilegym import ops
from tilegym.testing import assert_close
from tilegym.testing.accuracy import as_tuple

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("kernels")]

ROWS = 524289  # of 4096, one more than 2^31 elements hold


def huge(*shape, scale=1.0):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=scale)


def assert_ends_match(function, *inputs):
    """`function` treats the entries of its inputs' first axis independently."""
    results = as_tuple(function(*inputs, backend="cutile"))
    for end in (slice(2), slice(-2, None)):
        exact = function(*(x[end].double() if x.is_floating_point() else x[end] for x in inputs), backend="pytorch")
        rounded = function(*(x[end].clone() for x in inputs), backend="pytorch")
        for result, expected, pytorch in zip(results, as_tuple(exact), as_tuple(rounded), strict=True):
            assert_close(result[end], expected, pytorch=pytorch)


ROW_OPS = {
    "softmax": ops.softmax,
    "rms_norm": lambda x, **k: ops.rms_norm(x, None, None, 1e-6, **k),
    "add_rms_norm": lambda x, **k: ops.add_rms_norm(x, x, None, 1e-6, **k),
    "gated_activation": lambda x, **k: ops.gated_activation(x, x, **k),
    "silu_and_mul": ops.silu_and_mul,
    "rope": lambda x, **k: ops.rope(*[x.view(-1, 8, 4, 128)] * 2, *[x.view(-1, 32, 128)[:, :4]] * 2, **k),
}


@pytest.mark.parametrize("name", ROW_OPS)
def test_row_ops(name):
    assert_ends_match(ROW_OPS[name], huge(ROWS, 4096))


def test_more_rows_than_a_grid_holds():
    assert_ends_match(ops.softmax, huge(2**24 + 5, 3))


@pytest.mark.parametrize(("k", "n"), [(4096, 256), (64, 4096)], ids=["input", "output"])
def test_gemm_with_many_rows(k, n):
    weight = randn(n, k, scale=k**-0.5)
    assert_ends_match(lambda x, **kw: ops.linear(x, weight.to(x.dtype), **kw), huge(ROWS, k))
    assert_ends_match(lambda x, **kw: ops.gated_linear(x, *[weight.to(x.dtype)] * 2, **kw), huge(ROWS, k))


@pytest.mark.parametrize("m", [1, 16])
def test_gemm_with_a_huge_weight(m):
    x = randn(m, 4096)
    assert_ends_match(lambda weight, **kw: ops.linear(x.to(weight.dtype), weight, **kw).T, huge(ROWS, 4096))


@pytest.mark.parametrize("queries", [1, 128])
def test_attention(queries):
    def attend(x, **kwargs):
        return ops.attention(x[:, :, :queries], x, x, causal=True, scale=0.02, **kwargs)

    assert_ends_match(attend, huge(16385, 8, 128, 128))


@pytest.mark.parametrize(("tokens", "hidden", "inner"), [(131073, 64, 1024), (65537, 4096, 64)], ids=["inner", "rows"])
def test_moe(tokens, hidden, inner):
    w1, w2 = randn(8, 2 * inner, hidden, scale=hidden**-0.5), randn(8, hidden, inner, scale=0.1)
    inputs = (huge(tokens, hidden), *torch.rand(tokens, 8, device="cuda").sort())
    assert_ends_match(lambda x, *r, **kw: ops.fused_moe(x, w1.to(x.dtype), w2.to(x.dtype), *r, **kw), *inputs)
