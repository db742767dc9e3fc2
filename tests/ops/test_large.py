"""Tensors past 2^31 elements, and grids past cuTile's limit. The last rows must equal those rows computed alone."""

import pytest
import torch

from tests.helpers import randn, under_test
from tilegym import ops
from tilegym.testing import assert_close
from tilegym.testing.accuracy import as_tuple, exact_result, gradients_of

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("kernels")]

ROWS = 524289  # of 4096, one more than 2^31 elements hold


def huge(*shape, scale=1.0):
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=scale)


def assert_ends_match(function, *inputs):
    """`function` treats the entries of its inputs' first axis independently."""
    results = as_tuple(function(*inputs, backend=under_test()))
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
    "gated_rms_norm": lambda x, **k: ops.gated_rms_norm(x, x, None, 1e-6, **k),
    "layer_norm": lambda x, **k: ops.layer_norm(x, -1, None, None, None, 1e-6, **k),
    "gelu": ops.gelu,
    "geglu": ops.geglu,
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


@pytest.mark.parametrize("m", [1, 16])
def test_qkv_with_a_huge_weight(m):
    x, gains, small = randn(m, 4096), randn(4096), randn(8, 4096)

    def project(weight, **kwargs):
        return ops.norm_qkv(x.to(weight.dtype), gains, 1e-6, *[small.to(weight.dtype)] * 2, weight, **kwargs)[2].T

    assert_ends_match(project, huge(ROWS, 4096))


def test_a_step_on_a_huge_cache():
    def step(cache, **kwargs):
        new, table = cache[:, :, 0].clone(), cache[:, 0, 1].clone()
        positions = torch.full(cache.shape[:1], 127, device="cuda")
        copies = (cache.clone(), cache.clone())
        return ops.attention_step(new, new, new, *copies, positions, table, table, scale=0.02, **kwargs)

    assert_ends_match(step, huge(16385, 8, 128, 128))


def test_one_token_of_the_last_of_huge_experts():
    w1, w2, x, weights = huge(257, 2048, 4096), huge(257, 4096, 1024), randn(1, 4096, scale=0.02), randn(1, 1)
    ids = torch.full((1, 1), 256, device="cuda")
    alone = ops.fused_moe(x, w1[-1:].clone(), w2[-1:].clone(), weights, ids * 0, backend=under_test())
    assert alone.any()
    assert torch.equal(ops.fused_moe(x, w1, w2, weights, ids, backend=under_test()), alone)


def assert_end_gradients_match(function, *inputs):
    """The same for the gradients of those inputs."""
    leaves = [x.requires_grad_() if x.is_floating_point() else x for x in inputs]
    incoming = tuple(map(torch.randn_like, as_tuple(function(*leaves, backend=under_test()))))
    gradients = gradients_of(function, incoming, *leaves, backend=under_test())
    for end in (slice(2), slice(-2, None)):
        alone = [x[end].clone().requires_grad_(x.requires_grad) for x in leaves]
        rounded = gradients_of(function, tuple(x[end].clone() for x in incoming), *alone, backend="pytorch")
        exact = exact_result(gradients_of, function, tuple(x[end].double() for x in incoming), *alone)
        for gradient, expected, pytorch in zip(gradients, exact, rounded, strict=True):
            assert_close(gradient[end], expected, pytorch=pytorch)


@pytest.mark.parametrize("name", [name for name in ROW_OPS if name != "rope"])
def test_gradients_of_row_ops(name):
    assert_end_gradients_match(ROW_OPS[name], huge(ROWS, 4096))


def test_gradients_of_rope():
    table = randn(1, 4, 128)
    assert_end_gradients_match(
        lambda q, **k: ops.rope(q, q[:, :1].detach(), table, table, **k)[0], huge(ROWS, 8, 4, 128)
    )


def test_gradients_of_cross_entropy():
    target = torch.randint(4096, (ROWS,), device="cuda")
    assert_end_gradients_match(lambda *a, **k: ops.cross_entropy(*a, reduction="none", **k), huge(ROWS, 4096), target)


def test_gradients_of_attention():
    assert_end_gradients_match(
        lambda x, **k: ops.attention(x, x, x, causal=True, scale=0.02, **k), huge(16385, 8, 128, 128)
    )


def test_gradients_of_moe():
    w1, w2, routing = (
        randn(8, 2048, 64, scale=0.1),
        randn(8, 64, 1024, scale=0.1),
        torch.rand(131073, 8, device="cuda").sort(),
    )
    assert_end_gradients_match(
        lambda x, weights, ids, **k: ops.fused_moe(x, w1.to(x.dtype), w2.to(x.dtype), weights, ids, **k),
        huge(131073, 64),
        routing.values.bfloat16(),
        routing.indices,
    )
