"""These kernels have no backward, so gradients come from the references."""

import pytest
import torch

from tests.calls.mla import decoding_inputs, prefill_inputs
from tests.helpers import cutile_only, randn, tensor, trainable, under_test
from tilegym import ops

pytestmark = [pytest.mark.usefixtures("training"), cutile_only]


def _sparse(q, k, v, qpe, kpe, **backend):
    """The first query sees no key."""
    return ops.sparse_mla(q, k, v, tensor([[[[1, -1]] * 2, [[0, 1]] * 2, [[2, 0]] * 2]]), qpe, kpe, **backend)


def _merge(parts, lse, **backend):
    return ops.splitk_reduce(parts, lse, parts.new_empty((1, 2, 4)), **backend)


CALLS = {
    "mla": (lambda *inputs, **backend: ops.mla(*inputs, True, **backend), lambda: prefill_inputs(3, 4)),
    "sparse_mla": (_sparse, lambda: prefill_inputs(3, 4)),
    "mla_decoding": (ops.mla_decoding, lambda: decoding_inputs(2, 4)),
    "splitk_reduce": (_merge, lambda: (randn(1, 2, 3, 4), randn(1, 2, 3))),
}


@pytest.mark.parametrize("op", CALLS)
def test_gradients_come_from_the_reference(op):
    function, make = CALLS[op]
    inputs = make()
    with pytest.raises(NotImplementedError, match="no backward"):
        function(*trainable(*inputs), backend=under_test())
    assert torch.autograd.gradcheck(function, trainable(*(x.double() for x in inputs)), fast_mode=True)
