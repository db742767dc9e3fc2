import math

import pytest
import torch

from tests.helpers import cutile_only, each_backend, randn, tensor, under_test
from tilegym import ops
from tilegym.testing import assert_close, assert_matches_reference
from tilegym.testing.accuracy import exact_result

pytestmark = pytest.mark.usefixtures("kernels")

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
each_shape = pytest.mark.parametrize(
    ("queries", "keys"), [(3, 200), (20, 200), (130, 130)], ids=["decode", "chunk", "prefill"]
)


def qkv(queries, keys, dtype):
    return randn(2, 4, queries, 48, dtype=dtype), *randn(2, 2, 2, keys, 48, dtype=dtype)


@cutile_only
@each_shape
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=["e4m3", "e5m2"])
def test_the_result_errs_by_little_more_than_its_rounding(queries, keys, dtype):
    operands = qkv(queries, keys, dtype)
    out, exact = (
        ops.attention(*operands, causal=True, backend=under_test()),
        exact_result(ops.attention, *operands, causal=True),
    )
    assert out.dtype == dtype
    assert (out.double() - exact).norm() < 1.01 * (exact.to(dtype).double() - exact).norm()


@cutile_only
@each_shape
def test_options_and_an_lse_as_exact_as_fp32(queries, keys):
    (q, k, v), lengths = qkv(queries, keys, E4M3), tensor([keys, 77])
    k[1, :, 77:], v[1, :, 77:] = math.nan, math.nan
    options = {"causal": True, "window": 90, "softcap": 5.0, "sinks": randn(4), "bias": randn(keys), "return_lse": True}
    assert_matches_reference(ops.attention, q, k, v, kv_lens=lengths, **options, backend=under_test())


@cutile_only
@each_backend
@pytest.mark.parametrize("queries", [1, 20])
def test_weights_too_small_for_float8_still_count(queries, backend):
    q, k, v = (torch.zeros_like(randn(1, 1, tokens, 16)) for tokens in (queries, 513, 513))
    q[..., 0], k[:, :, 0, 0], v[:, :, 1:] = 1, 8, 64  # the first key outweighs each other one by e^8
    out = ops.attention(*(x.to(E4M3) for x in (q, k, v)), scale=1.0, backend=backend)
    assert_close(out, torch.full_like(q, 64 * 512 / (math.exp(8) + 512), dtype=torch.float64))


@cutile_only
def test_mixed_dtypes_and_gradients_are_refused():
    q, k, v = qkv(3, 5, E4M3)
    for other in (torch.bfloat16, E5M2):
        with pytest.raises(TypeError, match=r"^v: expected dtype"):
            ops.attention(q, k, v.to(other))
    with torch.enable_grad(), pytest.raises(NotImplementedError, match="no backward pass in float8"):
        ops.attention(q.requires_grad_(), k, v, backend=under_test())


@pytest.mark.kernel_backends("triton")
def test_triton_declines():
    with pytest.raises(NotImplementedError, match="no float8 kernel"):
        ops.attention(*qkv(3, 5, E4M3), backend=under_test())
