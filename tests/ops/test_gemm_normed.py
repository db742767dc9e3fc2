import pytest
import torch

import tilegym
from tests.calls import PURE, TRAINABLE, training_call_of
from tests.helpers import check, cutile_only, each_backend, each_dtype, off_by_one, randn, tensor
from tilegym import ops
from tilegym.configs.cutile import FewRowsTile
from tilegym.configs.cutile import gemm as configs
from tilegym.testing import assert_close
from tilegym.testing.accuracy import as_tuple

pytestmark = pytest.mark.usefixtures("kernels")


@each_backend
@pytest.mark.parametrize("m", [1, 2])
def test_known_values(m, backend):
    x, gains, weight = tensor([[3.0, -3.0]] * m), tensor([1.0, 0.0]), tensor([[1.0, 1.0], [20.0, 10.0]])
    norm, options = (x, gains, 7.0), {"offset": 1.0, "backend": backend}  # the normed row is [1.5, -0.75]
    q, k, v = ops.norm_qkv(*norm, weight, weight[:1], -weight, None, tensor([5.0]), **options)
    assert_close(torch.cat((q, k, v), 1), tensor([[0.75, 22.5, 5.75, -0.75, -22.5]] * m))
    assert_close(ops.norm_linear(*norm, weight, tensor([1.0, 2.0]), **options), tensor([[1.75, 24.5]] * m))
    assert_close(ops.norm_gated_linear(*norm, weight[1:], weight[:1], **options), tensor([[22.5 * 0.75]] * m))
    assert_close(ops.rms_norm_add(x, 2 * x, gains, 7.0, **options), tensor([[7.5, -6.75]] * m))


@each_dtype
@pytest.mark.parametrize(("m", "k"), [(1, 200), (1, 8300), (5, 200), (40, 200), (130, 200), (260, 200), (520, 200)])
def test_qkv_with_ragged_sizes(m, k, dtype):
    weights = [randn(n, k, dtype=dtype, scale=k**-0.5) for n in (67, 9, 3)]
    biases = [randn(weight.shape[0], dtype=dtype) for weight in weights]
    check(ops.norm_qkv, randn(m, k, dtype=dtype), randn(k, dtype=torch.float32), 1e-6, *weights, *biases, offset=1.0)


@cutile_only
def test_qkv_with_extra_tiles(monkeypatch):
    monkeypatch.setattr(configs, "stacked_gemm", lambda *_: FewRowsTile(64, 32, 64, extra=8))
    weights = [randn(n, 96, scale=0.1) for n in (208, 48, 16)]
    check(ops.norm_qkv, randn(70, 96), randn(96), 1e-6, *weights, *(randn(weight.shape[0]) for weight in weights))


@pytest.mark.parametrize("k", [200, 8300])
def test_one_row_through_a_gate(k):
    weights = (randn(21, k, scale=k**-0.5), randn(21, k))
    check(ops.norm_gated_linear, randn(1, 1, k), randn(k), 1e-6, *weights, activation="gelu_tanh")


@pytest.mark.parametrize("m", [1, 3])
def test_strided_and_empty_weights(m):
    x, gains, weight = randn(m, 192)[:, ::2], randn(96), randn(20, 96)
    check(ops.norm_qkv, x, off_by_one(gains), 1e-6, off_by_one(weight), weight[::2], weight)
    check(ops.norm_qkv, x, gains, 1e-6, weight.T.contiguous().T, weight[:0], weight)


def test_a_row_that_would_overflow_fp16_once_scaled():
    x, gains = randn(1, 64, dtype=torch.float16, scale=1e4), randn(64, dtype=torch.float16, scale=30)
    assert check(ops.norm_linear, x, gains, 1e-6, randn(8, 64, dtype=torch.float16)).isfinite().all()


WITH_INTEGER_RESULTS = ("choose_tokens", "moe_align_block_size", "nvfp4_quantize")
NO_REFERENCE_GRADIENTS = (*TRAINABLE, *WITH_INTEGER_RESULTS, "quantized_moe")  # the last trains on `fused_moe`


@pytest.mark.parametrize("name", [name for name in PURE if name not in NO_REFERENCE_GRADIENTS])
def test_gradients_come_from_the_reference(name):
    with torch.enable_grad():
        op, args, kwargs, leaves = training_call_of(name)
        leaves = leaves[:1] if name == "top_k_top_p" else leaves  # a threshold has no gradient
        assert tilegym.explain(op, *args, **kwargs).backend == "pytorch"
        loss = sum(result.float().square().sum() for result in as_tuple(op(*args, **kwargs)))
        assert all(gradient.float().any() for gradient in torch.autograd.grad(loss, leaves))
