"""What holds for every op, whatever it computes."""

import inspect

import pytest
import torch
from torch.utils._pytree import tree_map_only

import tilegym
from tests.calls import WRITING, call_of, each_op, each_pure_op
from tests.helpers import assert_identical, capturing, check, cutile_only, each_backend, under_test
from tilegym.backend.implementation import tensors_in
from tilegym.backend.op import get_op
from tilegym.kernels.cutile import launch
from tilegym.ops._checks import FLOAT8S
from tilegym.testing import assert_close, assert_matches_reference
from tilegym.testing.accuracy import as_tuple
from tilegym.testing.emulator import H100, standing_in

pytestmark = pytest.mark.usefixtures("kernels")

QUANTIZED = ("dequantize", "quantized_linear", "quantized_gated_linear", "quantized_qkv", "quantized_moe")
served_by_cuda = pytest.mark.served_by_cuda(name=("softmax", "cross_entropy", "choose_tokens", *QUANTIZED))


@each_pure_op
@served_by_cuda
def test_results_repeat_bit_for_bit(name):
    op, args, kwargs = call_of(name)
    assert_identical(check(op, *args, **kwargs), op(*args, **kwargs, backend=under_test()))


@each_op
@served_by_cuda
def test_empty_input(name):
    op, args, kwargs = call_of(name, 0)
    results = as_tuple(check(op, *args, **kwargs))
    assert all(result.numel() == 0 for result in results[: 2 if name == "moe_align_block_size" else None])  # not totals


@each_pure_op
@pytest.mark.parametrize("n", [3, 70])
@cutile_only
def test_more_blocks_than_a_grid_allows(name, n, monkeypatch):
    op, args, kwargs = call_of(name, n)
    expected = check(op, *args, **kwargs)
    tilegym.backend.plans.forget_plans()
    monkeypatch.setattr(launch, "MAX_BLOCKS", 3)
    assert_identical(op(*args, **kwargs, backend=under_test()), expected)
    tilegym.backend.plans.forget_plans()


@each_op
@pytest.mark.parametrize("n", [1, 3, 70])
@served_by_cuda
def test_nothing_is_written_past_a_result(name, n, canaries):
    op, args, kwargs = call_of(name, n)
    op(*args, **kwargs, backend=under_test())
    assert canaries
    assert all((canary == 77).all() for canary in canaries)


@each_pure_op
@each_backend
@pytest.mark.thorough("pytorch")
@served_by_cuda
def test_compiles_without_a_break_and_then_takes_one_more_row(name, backend):
    torch.compiler.reset()
    op = getattr(tilegym.ops, name)
    compiler = "inductor" if backend == under_test() else "aot_eager"
    compiled = torch.compile(lambda *a, **k: op(*a, **k, backend=backend), fullgraph=True, backend=compiler)
    for n in (20, 21):
        _, args, kwargs = call_of(name, n)
        eager = assert_matches_reference(op, *args, **kwargs, backend=backend)
        results = zip(as_tuple(compiled(*args, **kwargs)), as_tuple(eager), strict=True)
        for actual, expected in results:
            (assert_identical if backend == under_test() else assert_close)(actual, expected)


@pytest.fixture
def _comparable_float8(monkeypatch):
    """opcheck compares tensors with `allclose`, which PyTorch lacks for float8."""
    allclose = torch.allclose

    def widened(x):
        return x.float() if x.dtype in FLOAT8S else x

    monkeypatch.setattr(torch, "allclose", lambda a, b, **options: allclose(widened(a), widened(b), **options))


@each_pure_op
@pytest.mark.usefixtures("_comparable_float8")
@served_by_cuda
def test_the_registered_op_describes_its_kernel_truly(name):
    op, args, kwargs = call_of(name)
    graph = torch.fx.experimental.proxy_tensor.make_fx(lambda: op(*args, **kwargs, backend=under_test()))()
    (node,) = [node for node in graph.graph.nodes if str(node.target).startswith("tilegym.")]
    flat = torch.fx.node.map_arg(node.args, lambda source: getattr(graph, source.target))
    torch.library.opcheck(node.target, flat)


@each_op
@cutile_only
def test_an_implementation_gets_its_arguments_in_the_public_order(name):
    public = inspect.getfullargspec(inspect.unwrap(getattr(tilegym.ops, name))).args
    schema = [x.name for x in getattr(torch.ops.tilegym, name).default._schema.arguments]
    count = len(inspect.getfullargspec(get_op(name).implementations["pytorch"].function).args)
    assert schema[3:][:count] == public[:count]  # after the dispatcher's own three


@pytest.mark.parametrize("name", WRITING)
@cutile_only
def test_autograd_learns_of_a_write(name):
    """The emulator's own writes would tell it, so here no kernel runs."""
    op, args, kwargs = call_of(name)
    before = [x._version for x in tensors_in(*args)]
    with standing_in(H100, cutile=lambda *_: None):
        op(*args, **kwargs, backend="cutile")
    written = [x._version > version for x, version in zip(tensors_in(*args), before, strict=True)]
    assert sum(written) == (2 if name in ("attention_step", "write_kv_pages") else 1)


@each_op
def test_meta_and_float64_tensors_go_to_the_reference(name):
    op, args, kwargs = call_of(name)
    shapes = [result.shape for result in as_tuple(op(*args, **kwargs))]
    for convert in (lambda x: x.to("meta"), lambda x: x.double() if x.is_floating_point() else x):
        other_args, other_kwargs = tree_map_only(torch.Tensor, convert, (args, kwargs))
        is_served = name == "moe_align_block_size" and not other_args[0].is_meta  # it takes no floats
        assert is_served or tilegym.explain(op, *other_args, **other_kwargs).backend == "pytorch"
        assert [result.shape for result in as_tuple(op(*other_args, **other_kwargs))] == shapes


@pytest.mark.gpu
@each_pure_op
@pytest.mark.parametrize("n", [3, 70])
@served_by_cuda
def test_replays_in_a_cuda_graph(name, n):
    """Capture runs on a side stream and forbids waiting for the device."""
    op, args, kwargs = call_of(name, n)
    with capturing() as graph:
        captured = op(*args, **kwargs, backend=under_test())
    for value in tensors_in(*args):
        if value.is_floating_point() or value.ndim > 1:
            value.copy_(value.double().flip(-1).roll(1))  # float8 has no flip
    graph.replay()
    assert_identical(captured, op(*args, **kwargs, backend=under_test()))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_pure_op
def test_runs_on_the_tensors_device(name):
    op, args, kwargs = call_of(name)
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("cuda:1"), (args, kwargs))
    assert as_tuple(check(op, *args, **kwargs))[0].device.index == 1
