"""The fused LoRA node, against its formula in float64."""

import itertools
import weakref

import cuda.tile as ct
import pytest
import torch
import torch.nn.functional as F

from tests.helpers import DEVICE, assert_identical, each_dtype, on_each_language, randn
from tilegym.backend import failures
from tilegym.backend.op import get_op
from tilegym.backend.plans import forget_plans
from tilegym.backend.recording import without_plans
from tilegym.kernels.cutile.launch import Kernel
from tilegym.ops import _quantized_unpacking
from tilegym.ops._gradients.gemm import adapted_gate_forward
from tilegym.ops._gradients.lora import lora_narrow
from tilegym.testing import assert_close
from tilegym.testing.quantized import random_weight
from tilegym.weights import training, training_stage
from tilegym.weights.adapters import LowRank
from tilegym.weights.dense import Dense
from tilegym.weights.projection import Projection
from tilegym.weights.quantized import Quantized
from tilegym.weights.training_stage import Stage

pytestmark = pytest.mark.usefixtures("training")

K = 64


def projection(n, rank, dtype=torch.bfloat16, variant=None, bias=False, dropout=0.0):
    def leaf(*shape):
        return randn(*shape, dtype=torch.float32, scale=0.1).requires_grad_()

    if variant is None:
        weight = Dense(randn(n, K, dtype=dtype, scale=0.1))
    else:
        weight = Quantized(random_weight(variant, n, K, group=32, device=DEVICE), dtype)
    adapters = (LowRank(leaf(rank, K), leaf(n, rank), 24 / rank, dropout=dropout),) if rank else ()
    return Projection(weight, leaf(n) if bias else None, adapters)


def ours(x, projections, activation):
    if activation is None or len(projections) == 2:
        return training.train(x, Stage(tuple(projections), activation))
    return training.train(x, Stage(tuple(projections[:2]), activation), Stage((projections[2],)))


def formula(x, projections, activation, dtype):
    if activation is not None and len(projections) == 3:
        return formula(*formula(x, projections[:2], activation, dtype), projections[2:], None, dtype)
    results, x = [], x.to(dtype)
    for weight, bias, adapters in projections:
        result = F.linear(x, weight.dequantize().to(dtype), None if bias is None else bias.to(dtype))
        for each in adapters:
            is_kept = x.new_empty(x.shape, dtype=torch.bool).bernoulli_(1 - each.dropout) if each.dropout else 1
            shrunk = F.linear(x * is_kept / (1 - each.dropout), each.down.to(dtype))
            result = result + F.linear(shrunk, each.up.to(dtype)) * each.scale
        results.append(result)
    return results if activation is None else [getattr(F, activation)(results[0]) * results[1]]


def leaves_of(x, projections):
    matrices = [matrix for each in projections for adapter in each.adapters for matrix in adapter[:2]]
    return [x, *(each.bias for each in projections if each.bias is not None), *matrices]


def results_and_gradients(function, x, projections, *rest):
    torch.manual_seed(1)
    results = function(x, projections, *rest)
    incoming = [randn(*result.shape, dtype=x.dtype).to(result.dtype) for result in results]
    leaves = [leaf for leaf in leaves_of(x, projections) if leaf.requires_grad]
    live = [(result, grad) for result, grad in zip(results, incoming, strict=True) if result.requires_grad]
    outputs, grads = zip(*live, strict=True)
    return [*results, *torch.autograd.grad(outputs, leaves, grads)]


def check(x, projections, activation=None):
    found = results_and_gradients(ours, x, projections, activation)
    exact, pytorch = (results_and_gradients(formula, x, projections, activation, t) for t in (torch.float64, x.dtype))
    for actual, expected, same_dtype in zip(found, exact, pytorch, strict=True):
        assert actual.dtype == same_dtype.dtype
        assert_close(actual, expected, pytorch=same_dtype)
    return found


def rows(m, dtype=torch.bfloat16):
    return randn(m, K, dtype=dtype).requires_grad_()


@pytest.fixture
def gate_launches(monkeypatch, as_if_timed):
    launches, launcher = [], adapted_gate_forward.launchers["cutile"]
    monkeypatch.setitem(adapted_gate_forward.launchers, "cutile", lambda *args: launches.append(1) or launcher(*args))
    return launches


@each_dtype
@pytest.mark.parametrize("dropouts", [(0, 0), (0.3, 0.1), (0, 0.5)])
def test_three_projections_of_which_one_has_no_adapter(dtype, dropouts):
    q, v = (
        projection(n, r, dtype, bias=n == 48, dropout=p) for n, r, p in zip((48, 16), (5, 8), dropouts, strict=True)
    )
    check(rows(37, dtype), [q, projection(16, 0, dtype, bias=True), v])


@pytest.mark.parametrize(
    ("dtype", "activation", "variant", "ranks"),
    [
        (torch.bfloat16, "silu", None, (16, 16)),
        (torch.float16, "gelu", None, (8, 40)),
        (torch.bfloat16, "silu", "codebook4-nested", (16, 16)),
    ],
)
def test_a_gate_on_many_rows_is_one_kernel(dtype, activation, variant, ranks, gate_launches):
    x, pair = rows(515, dtype), [projection(96, rank, dtype, variant, dropout=0.1) for rank in ranks]
    result = check(x, pair, activation)[0]
    torch.manual_seed(1)
    with torch.no_grad():
        assert_identical(ours(x, pair, activation)[0], result)
    assert len(gate_launches) == 2


@on_each_language
@pytest.mark.parametrize(("m", "ranks", "bias"), [(9, (8, 8), False), (515, (4, 4), False), (515, (0, 8), True)])
def test_any_other_gate(m, ranks, bias, gate_launches):
    check(rows(m), [projection(32, rank, bias=bias) for rank in ranks], "silu")
    assert not gate_launches


def fail_to_compile(*_):
    raise ct.TileInternalError("failed to compile Tile IR program")


def test_a_gate_whose_kernel_does_not_compile_is_made_apart(monkeypatch, as_if_timed):
    monkeypatch.setitem(adapted_gate_forward.launchers, "cutile", fail_to_compile)
    check(rows(515), [projection(32, 8), projection(32, 8)], "silu")
    assert failures.failed.pop(("adapted_gate_forward", "cutile"))


@pytest.mark.parametrize("m", [3, 130])
@pytest.mark.parametrize("scratch", [2**20, 2**12])
def test_quantised_weights_whole_and_in_parts(m, scratch, monkeypatch):
    for module in (training_stage, _quantized_unpacking):
        monkeypatch.setattr(module, "SCRATCH_BYTES", scratch)
    check(rows(m), [projection(80, 8, variant="uint4-zeros", bias=True), projection(16, 0, variant="codebook4-nested")])


@on_each_language
@pytest.mark.parametrize("ranks", [(1, 130), (64, 17)])
def test_ranks_of_several_tiles_on_a_batch_of_strided_rows(ranks):
    x = randn(70, 3, K, dtype=torch.bfloat16).transpose(0, 1).requires_grad_()
    found = check(x, [projection(n, rank, dropout=0.2, bias=True) for n, rank in zip((75, 136), ranks, strict=True)])
    found[0].add_(1)  # which autograd would refuse for a view


@pytest.mark.parametrize("small", [0, 1e10])
@pytest.mark.parametrize("m", [37, 515])
def test_a_whole_mlp(m, small, monkeypatch):
    monkeypatch.setattr(training_stage, "_SMALL_FLOPS", small)
    check(rows(m), [projection(n, 8, dropout=0.1, bias=n == 24) for n in (K, K, 24)], "silu")


def test_an_mlp_whose_gate_or_down_is_frozen():
    x, mlp = rows(5), [projection(K, 4) for _ in range(3)]
    for live in ([0, 0, 1], [1, 0, 0]):
        for leaf, flag in zip(leaves_of(x, mlp), (0, *sorted(live * 2, reverse=bool(live[0]))), strict=True):
            leaf.requires_grad_(bool(flag))
        check(x, mlp, "silu")


def test_three_small_projections_take_five_launches(monkeypatch):
    launches, launch = [], Kernel.launch
    monkeypatch.setattr(Kernel, "launch", lambda *call: launches.append(call[0].function.__name__) or launch(*call))
    check(rows(80), [projection(n, 16) for n in (64, 16, 16)])
    assert len(launches) == 5


def test_thin_products_whose_kernel_does_not_compile_are_pytorchs(monkeypatch):
    monkeypatch.setitem(lora_narrow.launchers, "cutile", fail_to_compile)
    check(rows(9), [projection(32, 8), projection(32, 5)])
    assert failures.failed.pop(("lora_narrow", "cutile"))


def test_every_combination_of_frozen_inputs():
    x, projections = rows(5), [projection(16, 4, bias=True), projection(16, 4)]
    leaves = leaves_of(x, projections)[:5]
    for live in itertools.product([False, True], repeat=len(leaves)):
        for leaf, flag in zip(leaves, live, strict=True):
            leaf.requires_grad_(flag)
        check(x, projections)


@pytest.mark.parametrize("variant", [None, "codebook4-nested"])
def test_a_gate_keeps_two_wide_tensors_and_no_unpacked_weight(variant):
    x, pair, kept = rows(515), [projection(96, 8, variant=variant) for _ in range(2)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        ours(x, pair, "silu")
    assert [tensor.numel() // len(x) for tensor in kept if len(x) in tensor.shape] == [K, 2 * 16, 96, 96]
    assert all(any(tensor is each.weight.values for each in pair) for tensor in kept if tensor.shape == (96, K))


@pytest.mark.parametrize(("m", "activation", "variant"), [(20, None, None), (515, "silu", "codebook4-nested")])
def test_a_call_that_repeats_gets_a_plan_with_the_same_results(m, activation, variant, only_plans, monkeypatch):
    def fresh():
        return rows(m), [projection(32, 8, variant=variant, dropout=0.2) for _ in range(2)], activation

    for _ in range(4):
        results_and_gradients(ours, *fresh())
    call = fresh()
    with only_plans(), monkeypatch.context() as planned:
        planned.setattr(training_stage, "_thin", None)
        found = results_and_gradients(ours, *call)
    with without_plans():
        assert_identical(found, results_and_gradients(ours, *call))


def test_a_weight_that_changes_before_the_backward_pass_is_noticed():
    (result,) = ours(rows(5), [layer := projection(16, 4)], None)
    layer.weight.values.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_result_holds_no_frozen_weight_after_its_backward_pass():
    layer = projection(16, 4)
    (result,), weight = ours(rows(5), [layer], None), weakref.ref(layer.weight.values)
    del layer
    result.sum().backward()
    assert weight() is None


@pytest.fixture
def fresh_plans():
    forget_plans()
    yield
    forget_plans()


def test_a_table_that_prefers_pytorchs_activation_changes_nothing(monkeypatch, fresh_plans):
    monkeypatch.setattr(get_op("gated_activation"), "measured", lambda *_: ("pytorch",))
    assert training.has_kernels(rows(9))
    check(rows(9), [projection(32, 8), projection(32, 8)], "silu")


@pytest.mark.parametrize(("activation", "variant"), [(None, "codebook4-nested"), ("silu", None)])
def test_products_that_cublas_adds_in_place_as_on_a_gpu(activation, variant, monkeypatch, fresh_plans):
    for kernel in get_op("linear").ranking[:-1]:
        monkeypatch.setattr(kernel, "defers", lambda *_, **__: "cuBLAS is as fast")
    monkeypatch.setattr(training_stage, "_SMALL_FLOPS", 0)
    for call in range(5):
        if call == 4:  # which only a plan can serve
            monkeypatch.setattr(training_stage, "_add_product", None)
        with torch.autocast(DEVICE, torch.bfloat16):
            x, pair = rows(130), [projection(32, 8, variant=variant, bias=True) for _ in range(2)]
            found = results_and_gradients(ours, x, pair, activation)
        exact, pytorch = (results_and_gradients(formula, x, pair, activation, t) for t in (torch.float64, x.dtype))
        for actual, expected, same_dtype in zip(found, exact, pytorch, strict=True):
            assert_close(actual, expected, pytorch=same_dtype)


@pytest.mark.parametrize("variant", [None, "codebook4-nested"])
def test_a_result_with_a_bias_and_no_adapter_can_be_changed_in_place(variant, monkeypatch, fresh_plans, only_plans):
    def clipped(function):
        return lambda *args: [result.clamp_(-100, 100) for result in function(*args)]

    for kernel in get_op("linear").ranking[:-1]:
        monkeypatch.setattr(kernel, "defers", lambda *_, **__: "cuBLAS is as fast")
    x = randn(2, 70, K, dtype=torch.bfloat16).requires_grad_()
    pair = [projection(16, rank, variant=variant, bias=True) for rank in (4, 0)]
    expected = check(x, pair)
    for _ in range(4):
        assert_identical(results_and_gradients(clipped(ours), x, pair, None), expected)
    with only_plans():
        assert_identical(results_and_gradients(clipped(ours), x, pair, None), expected)


@pytest.mark.parametrize("small", [0, 1e10])
def test_an_expanded_gradient_a_dense_one_and_none(small, monkeypatch):
    monkeypatch.setattr(training_stage, "_SMALL_FLOPS", small)
    x, projections = rows(80), [projection(32, 8) for _ in range(3)]
    grads = randn(32, dtype=x.dtype).expand(80, 32), randn(80, 32, dtype=x.dtype)

    def gradients(results):
        incoming = [grad.to(results[0].dtype) for grad in grads]
        return torch.autograd.grad(results[:2], leaves_of(x, projections[:2]), incoming)

    exact, pytorch = (gradients(formula(x, projections, None, dtype)) for dtype in (torch.float64, x.dtype))
    for actual, expected, same_dtype in zip(gradients(ours(x, projections, None)), exact, pytorch, strict=True):
        assert_close(actual, expected, pytorch=same_dtype)
    assert not [name for name, _ in failures.failed if name.startswith("lora_")]


def test_a_backward_pass_within_autocast_keeps_its_dtype():
    x, layer = rows(5, torch.float32), projection(16, 4, torch.float32)
    total, leaves = ours(x, [layer], None)[0].sum(), leaves_of(x, [layer])
    with torch.autocast(DEVICE, torch.bfloat16):
        found = torch.autograd.grad(total, leaves, retain_graph=True)
    assert_identical(found, torch.autograd.grad(total, leaves))
