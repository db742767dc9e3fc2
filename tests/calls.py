"""One ordinary call of every op, for the tests that all of them must pass. `n` is the number of tokens."""

import pytest
import torch

from tests.helpers import DEVICE, randn
from tilegym import ops


def _moe(n):
    ids = torch.randint(6, (n, 2), device=DEVICE)
    return (randn(n, 96), randn(6, 64, 96, scale=0.1), randn(6, 96, 32, scale=0.1), randn(n, 2), ids), {}


def _attention(n):
    options = {"causal": True, "softcap": 9.0, "window": 50, "return_lse": True, "sinks": randn(4)}
    return (randn(2, 4, n, 96), randn(2, 2, n, 96), randn(2, 2, n, 96)), options


CALLS = {
    "softmax": lambda n: ((randn(2, n, 96),), {}),
    "rms_norm": lambda n: ((randn(2, n, 96), (96,), randn(96), 1e-6), {}),
    "add_rms_norm": lambda n: ((randn(2, n, 96), randn(2, n, 96), randn(96), 1e-6), {"offset": 1.0}),
    "rope": lambda n: ((randn(2, 4, n, 96), randn(2, 2, n, 96), randn(1, n, 96), randn(1, n, 96)), {}),
    "gated_activation": lambda n: ((randn(2, n, 96), randn(2, n, 96)), {"activation": "gelu"}),
    "silu_and_mul": lambda n: ((randn(2, n, 96),), {}),
    "matmul": lambda n: ((randn(n, 96), randn(96, 48)), {}),
    "linear": lambda n: ((randn(1, n, 96), randn(48, 96), randn(48)), {"residual": randn(1, n, 48)}),
    "gated_linear": lambda n: ((randn(1, n, 96), randn(48, 96), randn(48, 96)), {}),
    "attention": _attention,
    "fused_moe": _moe,
}
assert set(CALLS) == set(ops.__all__)

each_op = pytest.mark.parametrize("name", CALLS)


def call_of(name, n=20):
    return getattr(ops, name), *CALLS[name](n)


def floats_in(args, kwargs):
    return [value for value in (*args, *kwargs.values()) if torch.is_tensor(value) and value.is_floating_point()]
