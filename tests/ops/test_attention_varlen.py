import itertools
import math

import pytest
import torch

from tests.helpers import ON_GPU, check, check_gradients, randn, tensor, trainable, under_test
from tilegym import ops

pytestmark = pytest.mark.usefixtures("training")

QUERIES, KEYS = [3, 0, 140, 64, 1, 7, 130], [3, 9, 140, 200, 77, 0, 70]

OPTIONS = {
    "plain": dict,
    "causal": lambda: {"causal": True},
    "all": lambda: {
        "causal": True,
        "scale": 0.3,
        "window": 90,
        "softcap": 2.0,
        "sinks": randn(4).requires_grad_(),
        "alibi_slopes": tensor([0.5, 0.1, 0.02, 0.0]),
    },
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def packed(queries=QUERIES, keys=KEYS, *, first=0, spare=0, dtype=torch.bfloat16, features=32):
    offsets = [tensor(list(itertools.accumulate(lengths, initial=first)), torch.int32) for lengths in (queries, keys)]
    q = randn(first + sum(queries) + spare, 4, features, dtype=dtype)
    k, v = randn(2, first + sum(keys) + spare, 2, features, dtype=dtype)
    return q, k, v, *offsets, max(queries, default=0), max(keys, default=0)


@each_option
@pytest.mark.parametrize("reads_offsets", [False, True])
def test_the_reference_is_attention_on_each_sequence_alone(options, reads_offsets, monkeypatch):
    monkeypatch.setattr("tilegym.kernels.pytorch.attention.can_check_values", lambda _: reads_offsets)
    options = {**options(), "return_lse": True}
    q, k, v, *offsets, _, _ = inputs = packed(dtype=torch.float64)
    out, lse = ops.attention_varlen(*inputs, **options)
    for own, keys in zip(*([slice(*pair) for pair in itertools.pairwise(x.tolist())] for x in offsets), strict=True):
        alone = ops.attention(*(x.transpose(0, 1)[None] for x in (q[own], k[keys], v[keys])), **options)
        torch.testing.assert_close((out[own].transpose(0, 1), lse[:, own]), (alone[0][0], alone[1][0]))


@each_option
def test_forward_and_backward(options):
    q, k, v, *rest = packed()
    with torch.no_grad():
        assert check(ops.attention_varlen, q, k, v, *rest, **options(), return_lse=True)[0].is_contiguous()
    check_gradients(ops.attention_varlen, *trainable(q, k, v), *rest, **options(), return_lse=True)


def test_wide_heads():
    q, k, v, *rest = packed([130, 20], [130, 20], features=256)
    check_gradients(ops.attention_varlen, *trainable(q, k, v), *rest, causal=True)


@pytest.mark.parametrize("lengths", [[70, 5], []], ids=["two", "none"])
def test_tokens_of_no_sequence_may_be_junk(lengths):
    q, k, v, *rest = packed(lengths, lengths, first=3, spare=150)
    for x in (k, v):
        x[:3], x[-150:] = math.nan, math.nan
    options = {"sinks": randn(4).requires_grad_(), "return_lse": True}
    gradients = check_gradients(ops.attention_varlen, *trainable(q, k, v), *rest, **options)
    assert not any(gradient[:3].any() or gradient[-150:].any() for gradient in gradients[:3])


def test_a_maximum_that_is_too_low_cuts_nothing_off():
    check(ops.attention_varlen, *packed()[:5], 1, 1, causal=True)


@pytest.mark.parametrize("offsets", [[0, 90, 20, 100], [-7, 30, 60, 100], [0, 30, 2**40, 2**41]], ids=str)
def test_bad_offsets_stay_in_bounds_and_raise_on_the_cpu(offsets, canaries):
    q, k, v, good, *_ = packed([30, 30, 40], [30, 30, 40])
    for pair in ((tensor(offsets), good), (good, tensor(offsets))):
        ops.attention_varlen(*trainable(q, k, v), *pair, 40, 40, causal=True, backend=under_test()).sum().backward()
    assert all((canary == 77).all() for canary in canaries)
    if not ON_GPU:
        with pytest.raises(ValueError, match="cu_seqlens_k: expected offsets from 0 to 100 that never fall"):
            ops.attention_varlen(q, k, v, *pair, 40, 40, backend="pytorch")
