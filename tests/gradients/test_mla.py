import math

import pytest
import torch

from tests.calls.mla import decoding_inputs, prefill_inputs
from tests.helpers import (
    DEVICE,
    assert_identical,
    check_gradients,
    cutile_only,
    each_dtype,
    randn,
    trainable,
    under_test,
)
from tilegym import ops
from tilegym.kernels.cutile import mla_sparse_backward
from tilegym.testing.accuracy import gradients_of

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


def sparse_inputs(queries, keys, topk, index_dtype=torch.int32, **sizes):
    """The lists repeat keys and leave 0..Sk-1, and the first query sees none."""
    q, k, v, qpe, kpe = trainable(*prefill_inputs(queries, keys, **sizes))
    indices = torch.randint(-1, keys + 1, (q.shape[0], queries, k.shape[1], topk), dtype=index_dtype)
    indices[:, 0] = -1
    return [q, k, v, indices.to(DEVICE), qpe, kpe]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_sparse_lists(index_dtype, causal):
    check_gradients(ops.sparse_mla, *sparse_inputs(6, 5, 70, index_dtype, batch=2), causal)


@each_dtype
def test_sparse_heads_in_several_tiles(dtype):
    check_gradients(
        ops.sparse_mla, *sparse_inputs(3, 9, 140, heads=(40, 1), dims=(128, 72, 64), dtype=dtype), False, -0.1
    )


def test_sparse_latents_that_are_keys_and_values():
    q, k, _, *rest = sparse_inputs(4, 9, 5, heads=(3, 1), dims=(512, 512, 64))
    check_gradients(lambda q, k, *rest, backend: ops.sparse_mla(q, k, k, *rest, backend=backend), q, k, *rest, False)


def test_sparse_queries_in_several_runs(monkeypatch):
    monkeypatch.setattr(mla_sparse_backward, "_PARTS_PER_RUN", 3 * 2 * 5 * 48)
    check_gradients(ops.sparse_mla, *sparse_inputs(8, 8, 5))


def test_sparse_keys_that_nobody_sees_may_be_nan():
    q, k, v, indices, qpe, kpe = sparse_inputs(4, 9, 20)  # causal, so none past the fourth
    clean = k, v, kpe
    dirty = trainable(*(x.index_fill(2, torch.arange(4, 9, device=DEVICE), math.nan) for x in clean))
    incoming = (randn(1, 4, 4, 24),)
    both = (
        gradients_of(ops.sparse_mla, incoming, q, k, v, indices, qpe, kpe, backend="cutile")
        for k, v, kpe in (clean, dirty)
    )
    assert_identical(*both)


def _merge(parts, lse, **backend):
    return ops.splitk_reduce(parts, lse, parts.new_empty((1, 2, 4)), **backend)


CALLS = {
    "mla_decoding": (ops.mla_decoding, lambda: decoding_inputs(2, 4)),
    "splitk_reduce": (_merge, lambda: (randn(1, 2, 3, 4), randn(1, 2, 3))),
}


def test_the_sparse_references_gradients():
    assert torch.autograd.gradcheck(ops.sparse_mla, sparse_inputs(3, 4, 2, dtype=torch.float64), fast_mode=True)


@pytest.mark.parametrize("op", CALLS)
def test_gradients_come_from_the_reference(op):
    function, make = CALLS[op]
    inputs = make()
    with pytest.raises(NotImplementedError, match="no backward"):
        function(*trainable(*inputs), backend=under_test())
    assert torch.autograd.gradcheck(function, trainable(*(x.double() for x in inputs)), fast_mode=True)
