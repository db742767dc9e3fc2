"""What holds for the gradients of every op."""

import itertools

import pytest
import torch
from torch.utils._pytree import tree_map_only

import tilegym
from tests.calls import TRAINABLE, call_of, each_trainable_op, floats_in, training_call_of
from tests.helpers import (
    DEVICE,
    assert_identical,
    capturing,
    check_gradients,
    cutile_only,
    on_each_language,
    randn,
    under_test,
)
from tilegym import ops
from tilegym._versions import source_digest
from tilegym.backend.training import get_training_op
from tilegym.kernels.cutile import launch
from tilegym.testing import assert_close, relative_error
from tilegym.testing.accuracy import as_tuple, gradients_of

pytestmark = pytest.mark.usefixtures("training")

served_by_cuda = pytest.mark.served_by_cuda(name=["cross_entropy"])


def incoming_for(op, args, kwargs):
    with torch.no_grad():
        return tuple(map(torch.randn_like, as_tuple(op(*args, **kwargs, backend="pytorch"))))


@each_trainable_op
@pytest.mark.parametrize("n", [14, 70])
@served_by_cuda
def test_gradients_match_and_repeat_bit_for_bit(name, n):
    op, args, kwargs, _ = training_call_of(name, n)
    check_gradients(op, *args, **kwargs)
    incoming = incoming_for(op, args, kwargs)
    first = gradients_of(op, incoming, *args, **kwargs, backend=under_test())
    for _ in range(19 if DEVICE == "cuda" else 1):
        assert_identical(gradients_of(op, incoming, *args, **kwargs, backend=under_test()), first)


@each_trainable_op
@pytest.mark.thorough("triton")
@served_by_cuda
def test_every_combination_of_frozen_inputs(name):
    op, args, kwargs, leaves = training_call_of(name)
    for live in itertools.product([False, True], repeat=len(leaves)):
        if any(live):
            for leaf, flag in zip(leaves, live, strict=True):
                leaf.requires_grad_(flag)
            check_gradients(op, *args, **kwargs)


@each_trainable_op
def test_nothing_is_computed_for_a_frozen_input(name):
    """A node's hook sees what the backward pass made, before autograd drops what no leaf wants."""
    op, args, kwargs, leaves = training_call_of(name)
    for live in leaves:
        for leaf in leaves:
            leaf.requires_grad_(leaf is live)
        results = [result for result in as_tuple(op(*args, **kwargs, backend=under_test())) if result.requires_grad]
        node, made = results[0].grad_fn, []
        while not isinstance(node, torch.autograd.function.BackwardCFunction):
            node = node.next_functions[0][0]
        node.register_hook(lambda gradients, _, made=made: made.extend(x for x in gradients if x is not None))
        torch.autograd.backward(results, list(map(torch.randn_like, results)))
        assert len(made) == 1


@each_trainable_op
@served_by_cuda
def test_empty_input_gives_zero_gradients(name):
    op, args, kwargs, leaves = training_call_of(name, 0)
    total = sum(result.sum() for result in as_tuple(op(*args, **kwargs, backend=under_test())))
    assert not any(gradient.any() for gradient in torch.autograd.grad(total, leaves))


STRIDED = {
    "every second column": lambda x: torch.stack((x, x), -1)[..., 0],
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "of a sum": lambda x: x.new_full((), 1.5).expand(x.shape),
}


@each_trainable_op
@pytest.mark.parametrize("layout", STRIDED)
@served_by_cuda
def test_a_strided_gradient_counts_as_its_dense_copy(name, layout):
    op, args, kwargs, _ = training_call_of(name)
    strided = tuple(map(STRIDED[layout], incoming_for(op, args, kwargs)))
    dense = gradients_of(op, tuple(x.contiguous() for x in strided), *args, **kwargs, backend=under_test())
    for actual, expected in zip(gradients_of(op, strided, *args, **kwargs, backend=under_test()), dense, strict=True):
        assert expected.any()
        assert_close(actual, expected)


@each_trainable_op
def test_strided_inputs(name):
    op, args, kwargs, _ = training_call_of(name)

    def strided(x):
        return torch.stack((x, x), -1)[..., 1].detach().requires_grad_(x.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, strided, (args, kwargs))
    check_gradients(op, *args, **kwargs)


@each_trainable_op
@served_by_cuda
def test_a_retained_graph_gives_its_gradients_again(name):
    op, args, kwargs, leaves = training_call_of(name)
    results, incoming = as_tuple(op(*args, **kwargs, backend=under_test())), incoming_for(op, args, kwargs)
    first = torch.autograd.grad(results, leaves, incoming, retain_graph=True)
    kept = [gradient.clone() for gradient in first]
    for again, expected in zip(torch.autograd.grad(results, leaves, incoming), kept, strict=True):
        assert expected.any()
        assert relative_error(again, expected) < 0.01
    assert_identical(list(first), kept)


@each_trainable_op
@cutile_only
def test_more_blocks_than_a_grid_allows(name, monkeypatch):
    op, args, kwargs, _ = training_call_of(name, 70)
    monkeypatch.setattr(launch, "MAX_BLOCKS", 3)
    check_gradients(op, *args, **kwargs)


@each_trainable_op
def test_nothing_is_written_past_a_gradient(name, canaries):
    op, args, kwargs, _ = training_call_of(name, 70)
    gradients_of(op, incoming_for(op, args, kwargs), *args, **kwargs, backend=under_test())
    assert canaries
    assert all((canary == 77).all() for canary in canaries)


@each_trainable_op
@pytest.mark.thorough("triton")
@served_by_cuda
def test_compiles_without_a_break_and_then_takes_one_more_row(name):
    torch.compiler.reset()
    compiled = torch.compile(lambda *a, **k: getattr(ops, name)(*a, **k), fullgraph=True)
    for n in (20, 21):
        op, args, kwargs, _ = training_call_of(name, n)
        incoming = incoming_for(op, args, kwargs)
        eager = gradients_of(op, incoming, *args, **kwargs, backend=under_test())
        for actual, expected in zip(
            gradients_of(compiled, incoming, *args, **kwargs, backend=under_test()), eager, strict=True
        ):
            assert expected.any()
            assert_close(actual, expected)


@on_each_language
def test_a_graph_names_the_source_that_it_was_traced_from():
    """Or torch.compile's disk cache would hand an older version's backward pass to a newer one."""
    op, args, _, _ = training_call_of("softmax")
    graphs = []
    torch.compile(op, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)(
        *args, backend=under_test()
    )
    assert source_digest() in graphs[0]


@each_trainable_op
def test_the_registered_steps_describe_their_kernels_truly(name):
    op, args, kwargs, _ = training_call_of(name)
    calls = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "tilegym":
                calls.append((operator, args))
            return operator(*args, **(kwargs or {}))

    incoming = incoming_for(op, args, kwargs)
    with Recorder():
        gradients_of(op, incoming, *args, **kwargs, backend=under_test())
    assert calls
    for operator, flat in calls:
        flat = tree_map_only(torch.Tensor, torch.Tensor.detach, flat)
        torch.library.opcheck(operator, flat, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize(
    "name",
    [
        "linear",
        "gated_linear",
        "attention",
        "fused_moe",
        "rms_norm",
        *(name for name in TRAINABLE if name.startswith("fused_linear_")),
    ],
)
def test_under_autocast_each_gradient_has_its_leafs_dtype(name):
    op, args, kwargs, _ = training_call_of(name)
    args, kwargs = tree_map_only(
        torch.Tensor,
        lambda x: x.float().detach().requires_grad_(x.requires_grad) if x.is_floating_point() else x,
        (args, kwargs),
    )
    leaves = [x for x in floats_in(args, kwargs) if x.requires_grad]
    with torch.autocast(DEVICE, torch.bfloat16):
        result = as_tuple(op(*args, **kwargs, backend=under_test()))[0]
    incoming = torch.randn_like(result)
    exact = torch.autograd.grad(as_tuple(op(*args, **kwargs, backend="pytorch"))[0], leaves, incoming.float())
    for actual, expected in zip(torch.autograd.grad(result, leaves, incoming), exact, strict=True):
        assert actual.dtype == torch.float32
        assert relative_error(actual, expected) < 0.01


@each_trainable_op
def test_a_second_derivative_is_refused(name):
    op, args, kwargs, leaves = training_call_of(name)
    total = as_tuple(op(*args, **kwargs, backend=under_test()))[0].sum()
    with pytest.raises(RuntimeError, match=r"no second derivative.*use_backend"):
        torch.autograd.grad(total, leaves[0], create_graph=True)


@pytest.mark.parametrize(
    ("name", "argument", "make"),
    [("rope", 2, None), ("attention", "bias", lambda: randn(20, 20)), ("attention", "alibi_slopes", lambda: randn(4))],
)
@on_each_language
def test_a_gradient_that_no_kernel_has_comes_from_the_reference(name, argument, make):
    op, args, kwargs = call_of(name)
    leaf = (args[argument] if make is None else kwargs.setdefault(argument, make())).requires_grad_()
    with pytest.raises(NotImplementedError, match="no gradient for"):
        op(*args, **kwargs, backend=under_test())
    assert torch.autograd.grad(op(*args, **kwargs)[0].square().sum(), leaf)[0].any()


@on_each_language
def test_a_backend_without_the_steps_declines_to_train(monkeypatch):
    op, args, kwargs, _ = training_call_of("softmax")
    assert tilegym.explain(op, *args, **kwargs, backend=under_test()).backend == under_test()
    monkeypatch.setattr(get_training_op("softmax_backward"), "launchers", {})
    with pytest.raises(NotImplementedError, match="has no backward"):
        op(*args, **kwargs, backend=under_test())


@pytest.mark.gpu
@each_trainable_op
def test_replays_in_a_cuda_graph(name):
    """Capture forbids waiting for the device."""
    op, args, kwargs, _ = training_call_of(name, 70)
    incoming = incoming_for(op, args, kwargs)
    gradients_of(op, incoming, *args, **kwargs, backend=under_test())
    with capturing() as graph:
        captured = gradients_of(op, incoming, *args, **kwargs, backend=under_test())
    for gradient in incoming:
        gradient.normal_()
    graph.replay()
    assert_identical(captured, gradients_of(op, incoming, *args, **kwargs, backend=under_test()))
