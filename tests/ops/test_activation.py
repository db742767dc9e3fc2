import math

import pytest
import torch

from tests.helpers import DEVICE, check, each_backend, each_dtype, off_by_one, randn, tensor
from tilegym import ops
from tilegym.testing import assert_close

pytestmark = pytest.mark.usefixtures("kernels")

FORMULAS = {
    "silu": lambda x: x / (1 + math.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + math.erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


@each_backend
@pytest.mark.parametrize("activation", FORMULAS)
def test_formulas(activation, backend):
    gate = torch.linspace(-6, 6, 97, device=DEVICE)
    expected = tensor([3 * FORMULAS[activation](x) for x in gate.tolist()], torch.float64)
    assert_close(ops.gated_activation(gate, torch.full_like(gate, 3), activation=activation, backend=backend), expected)


@each_dtype
@pytest.mark.parametrize("activation", FORMULAS)
def test_dtypes_and_large_gates(activation, dtype):
    for scale in (2, 3000):
        check(
            ops.gated_activation,
            randn(3, 1001, dtype=dtype, scale=scale),
            randn(3, 1001, dtype=dtype),
            activation=activation,
        )


def test_strided_input():
    x = randn(7, 4, 192)
    check(ops.gated_activation, x[..., -64:], x[..., ::3])
    check(ops.gated_activation, x.transpose(0, 2), off_by_one(x.transpose(0, 2)))
    check(ops.gated_activation, x[0, 0, 0], x[0, 0, 1])
    check(ops.silu_and_mul, x[..., :70])


@each_backend
@pytest.mark.parametrize("kind", ["dense", "strided", "overlapping"])
def test_out(kind, backend):
    x, space = randn(3, 2060), randn(3 * 2060)
    expected, before = ops.gated_activation(*x.double().chunk(2, -1)), space.clone()
    out = {
        "dense": space[:3090].view(3, 1030),
        "strided": space[:6180].view(3, -1)[:, ::2],
        "overlapping": x[:, 1:1031],
    }[kind]
    assert ops.silu_and_mul(x, out, backend=backend) is out
    assert_close(out, expected)
    assert torch.equal(space[3090 if kind == "dense" else 6180 :], before[3090 if kind == "dense" else 6180 :])
