import pytest
import torch

import tilegym
from tests.helpers import check_gradients, each_dtype, randn, trainable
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


def mlp(m, hidden, inner, dtype=torch.bfloat16):
    gate, up = randn(2, inner, hidden, dtype=dtype, scale=hidden**-0.5)
    return trainable(randn(m, hidden, dtype=dtype), gate, up, randn(hidden, inner, dtype=dtype, scale=inner**-0.5))


@each_dtype
def test_gated_mlp(dtype):
    check_gradients(ops.gated_mlp, *mlp(70, 72, 100, dtype), activation="gelu_tanh")


@pytest.mark.parametrize("backend", ["cutile", "auto"])
def test_large_tiles(backend):
    inputs = mlp(1100, 128, 1544)
    assert tilegym.explain(ops.gated_mlp, *inputs, backend=backend).backend == "cutile"
    testing.assert_gradients_match_reference(ops.gated_mlp, *inputs, backend=backend)


def test_gated_mlp_keeps_two_wide_tensors_and_not_three():
    kept, inputs = [], mlp(64, 16, 512)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        ops.gated_mlp(*inputs, backend="cutile")
    assert sum(kept) == 2 * 64 * 512 + sum(x.numel() for x in inputs)


def test_a_result_can_be_changed_in_place():
    x, *weights = mlp(20, 16, 32)
    check_gradients(lambda *a, backend: ops.gated_mlp(*a, backend=backend).mul_(2), *trainable(x[None]), *weights)
