import pytest
import torch

import tilegym
from tests.helpers import check_gradients, each_dtype, randn, trainable, under_test
from tilegym import ops, testing
from tilegym.ops._checks import ACTIVATIONS

pytestmark = pytest.mark.usefixtures("training")


@pytest.mark.parametrize("trans_a", [False, True])
@pytest.mark.parametrize("trans_b", [False, True])
def test_matmul(trans_a, trans_b):
    a, b = trainable(randn(*((72, 40) if trans_a else (40, 72))), randn(*((130, 72) if trans_b else (72, 130))))
    check_gradients(ops.matmul, a, b, trans_a, trans_b)


@pytest.mark.parametrize("activation", [None, *ACTIVATIONS])
@pytest.mark.parametrize("m", [1, 150])
def test_linear(m, activation):
    x, weight, bias, residual = trainable(randn(m, 72), randn(136, 72, scale=0.1), randn(136), randn(m, 136))
    check_gradients(ops.linear, x, weight, bias, activation=activation, residual=residual)


def gated(m, hidden, inner, dtype=torch.bfloat16, gate_scale=1.0):
    gate, up = randn(2, inner, hidden, dtype=dtype, scale=hidden**-0.5)
    return trainable(randn(m, hidden, dtype=dtype), gate * gate_scale, up)


@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gated_linear(activation, dtype):
    check_gradients(ops.gated_linear, *gated(70, 72, 100, dtype), activation=activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gate_scale", [1e-6, 100.0])
def test_up_is_recovered_from_tiny_and_huge_gates(gate_scale, activation):
    check_gradients(ops.gated_linear, *gated(70, 72, 104, gate_scale=gate_scale), activation=activation)


@each_dtype
def test_a_gate_that_starts_at_zero_gets_its_gradient(dtype):
    x, gate_weight, up_weight = gated(70, 72, 104, dtype, gate_scale=0.0)
    out, incoming = ops.gated_linear(x, gate_weight, up_weight, backend=under_test()), randn(70, 104, dtype=dtype)
    assert out.float().abs().max() < 1e-17
    exact = (incoming.double() * (x.double() @ up_weight.double().T) / 2).T @ x.double()
    testing.assert_close(*torch.autograd.grad(out, gate_weight, incoming), exact)


@pytest.mark.parametrize("backend", ["kernels", "auto"], indirect=True)
@pytest.mark.thorough("triton")
def test_large_tiles(backend, as_if_timed):
    inputs = gated(1100, 128, 1544)
    assert tilegym.explain(ops.gated_linear, *inputs, backend=backend).backend == under_test()
    testing.assert_gradients_match_reference(ops.gated_linear, *inputs, backend=backend)


def test_an_mlp_keeps_two_wide_tensors_and_not_three():
    kept, inputs, down = [], gated(64, 16, 512), trainable(randn(16, 512))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        ops.linear(ops.gated_linear(*inputs, backend=under_test()), *down, backend=under_test())
    assert len({x.data_ptr() for x in kept if x.shape == (64, 512)}) == 2


def test_a_relu_gate_has_no_slope_at_zero():
    x, gate_weight, up_weight = gated(70, 72, 104)
    gate_weight.data[:5] = 0
    assert not check_gradients(ops.gated_linear, x, gate_weight, up_weight, activation="relu")[1][:5].any()
