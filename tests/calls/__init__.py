"""One ordinary call of every op, for the tests that all of them must pass.

Each file has tables from an op's name to a function of `n`, the number of tokens, which gives `(args, kwargs)`:
`TRAINABLE` for ops with backward kernels, `WRITING` for those that change an argument, and `FORWARD_ONLY` for the rest.
"""

import pytest

from tilegym import ops
from tilegym._modules import import_all_in
from tilegym.backend.implementation import tensors_in

TRAINABLE, FORWARD_ONLY, WRITING = (
    {name: call for module in import_all_in(__name__) for name, call in getattr(module, table, {}).items()}
    for table in ("TRAINABLE", "FORWARD_ONLY", "WRITING")
)
PURE = TRAINABLE | FORWARD_ONLY
CALLS = PURE | WRITING
assert set(CALLS) == set(ops.__all__)

each_op, each_pure_op, each_trainable_op = (
    pytest.mark.parametrize("name", calls) for calls in (CALLS, PURE, TRAINABLE)
)


def call_of(name, n=20):
    return getattr(ops, name), *CALLS[name](n)


def floats_in(args, kwargs):
    return [tensor for tensor in tensors_in(*args, *kwargs.values()) if tensor.is_floating_point()]


def training_call_of(name, n=20):
    """The same call, and its arguments that require gradients: all that a kernel has gradients for."""
    op, args, kwargs = call_of(name, n)
    leaves = floats_in(args[:2] if name in ("rope", "fused_linear_divergence") else args, kwargs)
    return op, args, kwargs, [leaf.requires_grad_() for leaf in leaves]
