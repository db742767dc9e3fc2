import pytest
import torch

from tests.helpers import check_gradients, each_dtype, off_by_one, randn, trainable, under_test
from tilegym import ops
from tilegym.ops._checks import ACTIVATIONS
from tilegym.ops._norm import branch_rms_norm
from tilegym.testing import assert_close

pytestmark = pytest.mark.usefixtures("training")


@each_dtype
@pytest.mark.parametrize(("shape", "dim"), [((5, 256), -1), ((3, 4096), 1), ((2, 9001), -1), ((7, 33, 4), 1)])
def test_softmax(shape, dim, dtype):
    check_gradients(ops.softmax, *trainable(randn(*shape, dtype=dtype)), dim=dim)


@each_dtype
@pytest.mark.parametrize("shape", [(37, 128), (5, 3584), (3, 20000), (2, 3, 5, 7)])
def test_rms_norm(shape, dtype):
    normalized = shape[-2:] if len(shape) == 4 else shape[-1:]
    x, weight, bias = trainable(randn(*shape, dtype=dtype), *randn(2, *normalized, dtype=dtype))
    check_gradients(ops.rms_norm, x, normalized, weight, 1e-6, bias, offset=1.0)


@pytest.mark.parametrize("shape", [(600, 1536), (140, 8200)], ids=["held", "streamed"])
@pytest.mark.thorough("triton")
def test_a_norm_block_sums_over_many_rows(shape):
    x, residual, weight = trainable(*randn(2, *shape), randn(shape[1], dtype=torch.float32))
    check_gradients(ops.add_rms_norm, x, residual, weight, 1e-6)


def test_rms_norm_without_a_weight_or_an_eps():
    x, weight = trainable(off_by_one(randn(5, 100)), randn(100))
    check_gradients(ops.rms_norm, x, None, None, 1e-6)
    check_gradients(ops.rms_norm, x, None, weight, 0.0)


@pytest.mark.parametrize("used", [0, 1])
def test_add_rms_norm_with_one_result_unused(used):
    x, residual = trainable(*randn(2, 9, 96))
    check_gradients(lambda *a, backend: ops.add_rms_norm(*a, None, 1e-6, backend=backend)[used], x, residual)


def test_a_branch_off_the_residual_stream():
    (x, weight), incoming = trainable(randn(2, 9, 96), randn(96)), tuple(randn(2, 2, 9, 96))
    normed, stream = branch_rms_norm(x, weight, 1e-6, 1.0)
    assert normed.grad_fn is stream.grad_fn
    wide = trainable(x.double(), weight.double())
    results = (ops.rms_norm(wide[0], None, wide[1], 1e-6, offset=1.0), wide[0])
    exact = torch.autograd.grad(results, wide, [gradient.double() for gradient in incoming])
    for actual, expected in zip(torch.autograd.grad((normed, stream), (x, weight), incoming), exact, strict=True):
        assert_close(actual, expected)


@each_dtype
@pytest.mark.parametrize(("rotary_dim", "interleaved"), [(None, False), (48, False), (48, True)])
def test_rope(rotary_dim, interleaved, dtype):
    q, k = trainable(*(randn(2, 19, heads, 80, dtype=dtype).transpose(1, 2) for heads in (7, 1)))
    cos, sin = randn(2, 2, 19, 24 if rotary_dim else 80, dtype=dtype)
    gradients = check_gradients(ops.rope, q, k, cos, sin, rotary_dim=rotary_dim, interleaved=interleaved)
    assert gradients[0].transpose(1, 2).is_contiguous()


def test_a_rotated_q_can_be_scaled_in_place():
    (q,), table = trainable(randn(2, 5, 4, 16).transpose(1, 2)), randn(1, 5, 16)
    check_gradients(lambda q, backend: ops.rope(q, q, table, table, backend=backend)[0].mul_(2), q)


def test_batched_gradients_are_refused_by_name():
    with pytest.raises(TypeError, match=r"batched gradient.*pytorch"):
        torch.autograd.functional.jacobian(lambda x: ops.softmax(x, backend=under_test()), randn(2, 8), vectorize=True)


@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_activation(activation, dtype):
    check_gradients(ops.gated_activation, *trainable(*randn(2, 7, 300, dtype=dtype, scale=3)), activation=activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_far_from_zero(activation):
    gate = torch.linspace(-300, 300, 64, device=randn(1).device).bfloat16()
    check_gradients(ops.gated_activation, *trainable(gate, randn(64)), activation=activation)
