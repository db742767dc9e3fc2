import pytest
import torch

from tests.calls.mla import decoding_inputs, prefill_inputs
from tests.helpers import check_gradients, cutile_only, each_dtype, randn, tensor, trainable, under_test
from tilegym import ops

pytestmark = [pytest.mark.usefixtures("training"), cutile_only]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(150, 150), (40, 200), (200, 40), (5, 0)])
def test_mla_lengths(queries, keys, causal):
    check_gradients(ops.mla, *trainable(*prefill_inputs(queries, keys, batch=2)), causal)


@each_dtype
@pytest.mark.parametrize("dims", [(128, 128, 64), (512, 512, 64)], ids=["expanded", "absorbed"])
def test_mla_in_deepseeks_widths(dims, dtype):
    check_gradients(ops.mla, *trainable(*prefill_inputs(70, 70, heads=(2, 1), dims=dims, dtype=dtype)), True)


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_mla_scales(scale):
    check_gradients(ops.mla, *trainable(*prefill_inputs(20, 20)), True, scale)


def _sparse(q, k, v, qpe, kpe, **backend):
    """The first query sees no key."""
    return ops.sparse_mla(q, k, v, tensor([[[[1, -1]] * 2, [[0, 1]] * 2, [[2, 0]] * 2]]), qpe, kpe, **backend)


def _merge(parts, lse, **backend):
    return ops.splitk_reduce(parts, lse, parts.new_empty((1, 2, 4)), **backend)


CALLS = {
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
