"""Random shapes, strides, dtypes and options, against float64. `--examples` sets how many for each op and backend."""

import pytest
import torch
from hypothesis import HealthCheck, given, note, reject, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from tests.calls import TRAINABLE, WRITING, each_op, floats_in
from tests.helpers import assert_identical, needs_float8, under_test
from tests.stress import calls
from tests.stress.drawing import Drawing
from tilegym import ops
from tilegym.backend import plans
from tilegym.backend.implementation import tensors_in
from tilegym.testing.accuracy import as_tuple, exact_result, gradients_of, tolerance

pytestmark = pytest.mark.usefixtures("kernels")

LEARNED = ("sinks", "w1_bias", "w2_bias")  # options that get gradients


def copy_of(x):
    """With the same strides and alignment."""
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def outcome(op, trained, incoming, *args, backend, **kwargs):
    """The results, then any gradients, and then the arguments as the call left them."""
    args, kwargs = tree_map_only(torch.Tensor, copy_of, (args, kwargs))
    results = as_tuple(op(*args, **kwargs, backend=backend))
    after = tensors_in(*args, *kwargs.values())
    if not trained:
        return results, after
    for place in trained:
        after[place].requires_grad_()
    return (*results, *gradients_of(op, incoming, *args, **kwargs, backend=backend)), after


def assert_near(actual, pytorch, exact, coarsest):
    """A result may be one number that nearly cancels, and PyTorch exact by luck. So this is not the contract's rule:
    it allows 3 times PyTorch's error, or 4 times the least tolerance of a result whose norm is at least 1."""
    assert (actual.dtype, actual.shape) == (pytorch.dtype, pytorch.shape)
    if not actual.is_floating_point():
        return assert_identical(actual, pytorch)
    exact = exact.double()
    ours, theirs = (torch.where(x.double() == exact, 0, x.double() - exact).norm().item() for x in (actual, pytorch))
    size = exact.nan_to_num(0, 0, 0).norm().clamp(min=1).item()
    assert ours <= max(3 * theirs, 4 * max(tolerance(actual.dtype), tolerance(coarsest)) * size) < size / 2


def check_random_call(name, drawing, only_plans):
    op, (args, kwargs) = getattr(ops, name), getattr(calls, name)(drawing)
    note(tree_map_only(torch.Tensor, lambda x: (x.dtype, x.shape, x.stride(), x.storage_offset()), (args, kwargs)))
    inputs, trained, incoming = tensors_in(*args, *kwargs.values()), [], ()
    if name in TRAINABLE and not kwargs.get("inplace") and drawing.flag():  # no leaf can be overwritten
        learnable = floats_in(
            args[:2] if name in ("rope", "fused_linear_divergence") else args, {key: kwargs.get(key) for key in LEARNED}
        )
        chosen = [x for x in learnable if drawing.number(0, 3) < 3]
        trained = [place for place, x in enumerate(inputs) if any(x is leaf for leaf in chosen)]
        results, _ = outcome(op, [], (), *args, **kwargs, backend="pytorch")
        incoming = tuple(drawing.normal(*x.shape, dtype=x.dtype) for x in results)
    plans.forget_plans()
    try:
        ours, after = outcome(op, trained, incoming, *args, **kwargs, backend=under_test())
    except NotImplementedError as refusal:
        if "declines" not in str(refusal):
            raise
        reject()
    with only_plans():
        again = outcome(op, trained, incoming, *args, **kwargs, backend=under_test())
    assert_identical(again, (ours, after))
    theirs, their_after = outcome(op, trained, incoming, *args, **kwargs, backend="pytorch")
    exact, exact_after = exact_result(outcome, op, trained, tuple(x.double() for x in incoming), *args, **kwargs)
    if name in WRITING or kwargs.get("inplace"):
        ours, theirs, exact = (*ours, *after), (*theirs, *their_after), (*exact, *exact_after)
    else:
        assert_identical(after, inputs)
    for each in zip(ours, theirs, exact, strict=True):
        assert_near(*each, drawing.dtype)


@each_op
def test_a_random_call(name, request, only_plans, monkeypatch):
    if "w8a8" in name or "fp8" in name:
        needs_float8()
    monkeypatch.setattr(plans, "RECORDED_CALL", 1)
    count, slow = request.config.getoption("--examples"), [HealthCheck.too_slow, HealthCheck.filter_too_much]

    @settings(max_examples=count, derandomize=True, deadline=None, suppress_health_check=slow)
    @given(st.data())
    def run(data):
        check_random_call(name, Drawing(data, under_test()), only_plans)

    run()
