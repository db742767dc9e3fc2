"""A call that keeps coming back gets a plan, which gives what the whole way gives, and only where that still holds."""

import contextlib
import functools
import threading
import weakref
from unittest import mock

import cuda.tile as ct
import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilegym
from tests.calls import call_of, each_op, each_trainable_op, training_call_of
from tests.helpers import (
    DEVICE,
    ON_GPU,
    assert_identical,
    capturing,
    off_by_one,
    on_each_language,
    randn,
    trainable,
    under_test,
)
from tilegym import ops
from tilegym.backend import failures, plans
from tilegym.backend.implementation import tensors_in
from tilegym.backend.launching import chained, compile_ahead
from tilegym.backend.op import get_op
from tilegym.backend.plans import RECORDED_CALL, planned
from tilegym.backend.recording import guarded, replayed, without_plans
from tilegym.configs import tables
from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import rms_norm as rms_norm_configs
from tilegym.kernels import devices
from tilegym.kernels.cutile import launch
from tilegym.testing.accuracy import as_tuple

pytestmark = pytest.mark.usefixtures("training")


def warm(function, *args, **kwargs):
    for _ in range(RECORDED_CALL):
        function(*args, **kwargs)


@pytest.fixture
def launches(monkeypatch):
    """The arguments of each of cuTile's launches."""
    seen, run = [], ct.launch if ON_GPU else devices.stand_in_for("cutile")

    def watched(*args, **options):
        seen.append(args[-1])
        run(*args, **options)

    monkeypatch.setattr(ct, "launch", watched)
    monkeypatch.setattr(launch, "stand_in_for", lambda _: watched)
    return seen


def copies(*values):
    return tree_map_only(torch.Tensor, torch.clone, values)


@each_op
@on_each_language
@pytest.mark.parametrize("n", [1, 20])
def test_a_plan_gives_the_bits_of_the_whole_way_on_other_values(name, n, only_plans, monkeypatch):
    monkeypatch.setattr(plans, "RECORDED_CALL", 1)

    def outcome(seed):
        torch.manual_seed(seed)
        op, args, kwargs = call_of(name, n)
        results = as_tuple(op(*args, **kwargs, backend=under_test()))
        return results, [x.stride() for x in results], tensors_in(*args)

    with without_plans():
        expected = outcome(1)
    outcome(2)
    with only_plans():
        assert_identical(outcome(1), expected)


@each_trainable_op
@on_each_language
def test_so_do_its_gradients(name, only_plans, monkeypatch):
    monkeypatch.setattr(plans, "RECORDED_CALL", 1)

    def outcome(seed):
        torch.manual_seed(seed)
        op, args, kwargs, leaves = training_call_of(name, 14)
        results = [x for x in as_tuple(op(*args, **kwargs, backend=under_test())) if x.requires_grad]
        return results, torch.autograd.grad(results, leaves, [torch.randn_like(x) for x in results])

    with torch.autograd.set_multithreading_enabled(False), without_plans():
        expected = outcome(1)
    outcome(2)
    with only_plans():
        assert_identical(outcome(1), expected)


@each_op
def test_a_call_that_the_reference_serves_has_a_plan_too(name, only_plans):
    op, args, kwargs = call_of(name, 3)
    for _ in range(RECORDED_CALL):
        expected = op(*copies(*args), **kwargs, backend="pytorch")
    with only_plans():
        assert_identical(op(*copies(*args), **kwargs, backend="pytorch"), expected)


CHANGES = {
    "strides": lambda x: x.mT.contiguous().mT,
    "alignment": off_by_one,
    "rows": lambda x: torch.cat((x, x)),
    "dtype": lambda x: x.half(),
    "gradients": lambda x: x.detach().requires_grad_(),
    "device": lambda x: x.cpu() if ON_GPU else x.to("meta"),
}


@on_each_language
@pytest.mark.parametrize("change", CHANGES)
def test_another_layout_has_another_plan(change):
    x, weight = randn(32, 64), randn(32, 64)
    warm(ops.gated_linear, x, weight, weight.clone(), backend=under_test())
    args = [CHANGES[change](each) for each in (x, weight, randn(32, 64))]
    if change == "device":
        with pytest.raises(NotImplementedError, match="not on a GPU"):
            ops.gated_linear(*args, backend=under_test())
        return
    with without_plans():
        expected = ops.gated_linear(*args, backend=under_test())
    for _ in range(RECORDED_CALL + 1):
        actual = ops.gated_linear(*args, backend=under_test())
        assert_identical(actual, expected)
        assert actual.requires_grad == (change == "gradients")


def test_bad_input_is_still_refused():
    q = randn(1, 2, 4, 32)
    warm(ops.attention, q, q, q, causal=True, window=1)
    with pytest.raises(TypeError, match="causal: expected a bool"):
        ops.attention(q, q, q, causal=1, window=1)
    with pytest.raises(TypeError, match="window: expected an int"):
        ops.attention(q, q, q, causal=True, window=1.0)
    with pytest.raises(TypeError, match="unexpected keyword"):
        ops.attention(q, q, q, causal=True, widow=1)


@pytest.mark.filterwarnings("ignore::UserWarning")  # that these layouts are in beta
def test_so_is_a_tensor_that_is_not_dense():
    x = randn(2, 128)
    warm(ops.softmax, x)
    for other in (x.to_sparse(), x.to_sparse_csr(), torch.nested.nested_tensor(list(x))):
        for _ in range(RECORDED_CALL):
            with pytest.raises(TypeError, match="expected a dense tensor"):
                ops.softmax(other)


def test_arguments_that_were_one_tensor_need_not_stay_so():
    q, k, v = (randn(1, 2, 4, 32) for _ in range(3))
    expected = ops.attention(q, k, v, backend="cutile")
    plans.forget_plans()
    warm(ops.attention, q, q, q, backend="cutile")
    assert_identical(ops.attention(q, k, v, backend="cutile"), expected)


def test_an_out_that_overlaps_the_input_is_noticed():
    x = randn(16, 16)
    expected = x.T.clone()
    warm(ops.transpose, x, torch.empty_like(x), backend="cutile")
    assert_identical(ops.transpose(x, x.view(16, 16), backend="cutile"), expected)


def test_autograd_still_learns_of_a_write(monkeypatch):
    monkeypatch.setattr(launch, "stand_in_for", lambda _: lambda *_: None)  # the emulator's own writes would tell it
    x, out = randn(16, 16), randn(16, 16)
    warm(ops.transpose, x, out, backend="cutile")
    version = out._version
    ops.transpose(x, out, backend="cutile")
    assert out._version == version + 1


def test_the_choice_of_backend_is_followed(launches):
    x, weight = randn(2, 64), randn(64)
    warm(ops.rms_norm, x, None, weight, 0.1)
    launches.clear()
    with tilegym.use_backend("pytorch"):
        warm(ops.rms_norm, x, None, weight, 0.1)
    assert not launches
    ops.rms_norm(x, None, weight, 0.1)
    assert len(launches) == 1


def test_a_users_function_takes_over_and_is_asked_every_time(monkeypatch):
    x, op, is_willing = randn(2, 128), get_op("softmax"), [True]
    warm(ops.softmax, x)
    for attribute in ("implementations", "ranking"):
        monkeypatch.setattr(op, attribute, getattr(op, attribute))
    declines = lambda x: None if is_willing else "not now"  # noqa: E731
    tilegym.register_impl("softmax", "cutile", declines=declines)(lambda x: x)
    assert all(ops.softmax(x) is x for _ in range(RECORDED_CALL + 1))
    is_willing.clear()
    assert ops.softmax(x) is not x


def test_disabling_the_fallback_takes_effect(monkeypatch):
    x = randn(2, 128).double()
    with tilegym.use_backend("cutile"):
        warm(ops.softmax, x)
        monkeypatch.setenv("DISABLE_FALLBACK", "1")
        with pytest.raises(NotImplementedError, match="DISABLE_FALLBACK"):
            ops.softmax(x)


def test_a_new_tuning_table_takes_effect(launches, monkeypatch):
    x, tile = randn(2, 64), RowTile(1, 64)
    warm(ops.rms_norm, x, None, None, 0.1)
    assert launches[-1][1] != tile
    monkeypatch.setattr(rms_norm_configs, "rms_norm", lambda *_: tile)
    tables.reload()
    ops.rms_norm(x, None, None, 0.1)
    assert launches[-1][1] == tile


def test_a_kernel_that_failed_on_another_call_is_passed_over(launches):
    x = randn(2, 128)
    warm(ops.softmax, x)
    launches.clear()
    failures.give_up_on("softmax", "cutile", ct.TileInternalError("failed to compile"))
    ops.softmax(x)
    failures.failed.clear()
    assert not launches


def test_autocast_is_followed():
    x, weight = randn(1, 64).float(), randn(16, 64).float()
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float32):
        with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
            assert {ops.linear(x, weight, backend="cutile").dtype for _ in range(RECORDED_CALL + 1)} == {dtype}


def test_inference_mode_is_followed():
    x = randn(2, 128)
    warm(ops.softmax, x)
    with torch.inference_mode():
        assert all(ops.softmax(x).is_inference() for _ in range(2 * RECORDED_CALL))
    assert not ops.softmax(x).is_inference()


def test_tf32_is_followed(launches, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    x, weight = randn(32, 64).float(), randn(32, 64).float()
    for precision in ("ieee", "tf32", "ieee"):
        matmul.fp32_precision = precision
        launches.clear()
        warm(ops.linear, x, weight, backend="cutile")
        assert all(
            (True in [flag for flag in args if type(flag) is bool]) == (precision == "tf32") for args in launches
        )


def test_a_chain_is_followed(launches):
    x = randn(2, 64)
    for is_chained in (False, True, False):
        with chained() if is_chained else contextlib.nullcontext():
            warm(ops.rms_norm, x, None, None, 0.1)
        is_early = is_chained and launch.gpu_of(x).arch == 90
        assert {args[1].starts_early for args in launches[-RECORDED_CALL:]} == {is_early}


def test_context_parallel_is_noticed(monkeypatch):
    q = randn(1, 2, 4, 32)
    warm(ops.attention, q, q, q)

    def distributed(q, *_, **__):
        return q + 1

    distributed.__module__ = "torch.distributed.tensor"
    monkeypatch.setattr(F, "scaled_dot_product_attention", distributed)
    assert_identical(ops.attention(q, q, q), q + 1)


def test_observers_and_tracers_still_see_the_call():
    x = randn(2, 128)
    warm(ops.softmax, x)
    with tilegym.record_calls() as calls:
        warm(ops.softmax, x)
    assert calls == {("softmax", "cutile"): RECORDED_CALL}
    assert tilegym.explain(ops.softmax, x).backend == "cutile"
    assert "tilegym.softmax" in torch.fx.experimental.proxy_tensor.make_fx(lambda x: ops.softmax(x))(x).code
    with FlopCounterMode(display=False):
        assert_identical(ops.softmax(x), ops.softmax(x, backend="cutile"))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x)
        assert torch.autograd.forward_ad.unpack_dual(ops.softmax(dual)).tangent is not None


@on_each_language
def test_compiling_ahead_neither_uses_nor_leaves_a_plan():
    x, results = randn(2, 128), []
    compile_ahead(lambda: warm(ops.softmax, x))
    assert all(ops.softmax(x).isfinite().all() for _ in range(RECORDED_CALL))
    compile_ahead(lambda: results.append(ops.softmax(x)))
    assert results[0].isnan().all()


def test_torch_compile_takes_many_ops_themselves():
    torch.compiler.reset()
    for name in ops.__all__[: torch._dynamo.config.recompile_limit + 1]:
        op, args, kwargs = call_of(name, 3)
        torch.compile(op, fullgraph=True, backend="eager")(*args, **kwargs, backend="pytorch")


def test_a_planned_forward_pass_keeps_autograds_checks_and_hooks():
    x, weight = trainable(randn(2, 64), randn(64))
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: packed.append(x.clone()) or packed[-1], lambda x: x):
        for _ in range(RECORDED_CALL + 1):
            ops.rms_norm(x, None, weight, 0.1)
    assert len(packed) == 2 * (RECORDED_CALL + 1)
    result = ops.rms_norm(x, None, weight, 0.1)
    with torch.no_grad():
        assert not ops.rms_norm(x, None, weight, 0.1).requires_grad
        x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_a_checkpoint_of_planned_calls_is_recomputed_on_its_own_backend():
    (x,) = trainable(randn(2, 128))

    def block(x):
        return ops.softmax(ops.gated_activation(x, x)).square().sum()

    warm(block, x)
    expected = torch.autograd.grad(block(x), x)
    for _ in range(2 * RECORDED_CALL):
        loss = checkpoint(block, x, use_reentrant=False)
        with tilegym.use_backend("pytorch"):
            assert_identical(torch.autograd.grad(loss, x), expected)


@pytest.mark.parametrize("is_early", [False, True])
def test_a_launch_looks_up_the_stream_and_the_device_each_time(is_early, monkeypatch):
    now, seen, kernel, x = {"device": 0, "stream": 0}, [], object(), torch.zeros(1)
    monkeypatch.setattr(launch, "current_device", lambda: now["device"])
    monkeypatch.setattr(launch, "current_stream", lambda _: now["stream"])
    monkeypatch.setattr(torch.cuda, "device", lambda index: mock.patch.dict(now, device=index))
    monkeypatch.setattr(ct, "launch", lambda *args, **early: seen.append((now["device"], *args[:3], bool(early))))
    short = planned(lambda x: launch._launch(0, (3,), kernel, (0, RowTile(1, 1, starts_early=is_early), x)))
    for stream in range(3 * RECORDED_CALL):
        now.update(stream=stream, device=int(stream > RECORDED_CALL))
        short(x)
        assert seen[stream:] == [(0, stream, (3,), kernel, is_early)]


@pytest.mark.gpu
@on_each_language
def test_a_plan_launches_on_the_current_stream():
    x = randn(2, 128)
    warm(ops.softmax, x)
    with capturing() as graph:  # which captures its own stream alone
        captured = ops.softmax(x)
    x.copy_(randn(2, 128))
    graph.replay()
    assert_identical(captured, ops.softmax(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + x.sum().item(),
        lambda x: x.new_ones(x.nonzero().shape[0]),
        lambda x: x.new_ones(len(x[x.gt(0)])),
        lambda x: x + x.storage_offset(),
        lambda x: torch.no_grad()(torch.add)(x.requires_grad_(), 1),
    ],
)
def test_what_a_plan_could_not_repeat_gets_none(function):
    short = planned(function)
    warm(short, torch.zeros(8))
    x = torch.ones(16)[8:]
    actual, expected = short(x.detach()), function(x.detach())
    assert (actual.tolist(), actual.requires_grad) == (expected.tolist(), expected.requires_grad)


def test_a_tensor_from_elsewhere_is_not_kept():
    box = [torch.zeros(2)]
    short = planned(lambda x: x + box[0])
    warm(short, torch.ones(2))
    box[0] = torch.ones(2)
    assert short(torch.ones(2)).tolist() == [2, 2]


def test_each_answer_to_a_question_gets_its_own_plan():
    setting, runs = [0], []
    short = planned(lambda x: runs.append(1) or x + guarded(lambda: setting[0]))
    for turn in range(4 * RECORDED_CALL):
        setting[0] = turn % 2
        assert short(torch.zeros(1)).item() == turn % 2
    assert len(runs) == 2 * RECORDED_CALL


def test_a_plan_holds_no_tensor_and_frees_each_after_its_last_use():
    seen, alive = [], []

    def look(x):
        alive.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(x))

    @planned
    def chunks(x):
        for _ in range(3):
            replayed(look, x + 1)

    for _ in range(RECORDED_CALL + 1):
        chunks(x := torch.zeros(2))
        seen.append(weakref.ref(x))
        del x
    assert alive == [0] * 3 * (RECORDED_CALL + 1)


def test_a_change_during_the_recorded_call_drops_its_plan():
    runs = []

    @planned
    def changing(x):
        runs.append(1)
        if len(runs) == RECORDED_CALL:
            plans.forget_plans()

    for _ in range(RECORDED_CALL + 1):
        changing(torch.zeros(1))
    assert len(runs) == RECORDED_CALL + 1


def test_ever_new_calls_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(plans, "_MAX_ENTRIES", 30)
    short = planned(lambda *_: None)
    by_size, counts = plans._tables[-2:]
    for number in range(40):
        warm(short, number)
    assert len(by_size[0]) == plans._MAX_PLANS_OF_A_SIZE
    for number in range(40):
        warm(short, torch.empty(number))
    assert 0 < len(by_size) <= 30
    assert 0 < len(counts) <= 30


def test_another_threads_work_is_not_recorded():
    other = torch.zeros(1)

    @planned
    def beside(x):
        thread = threading.Thread(target=lambda: replayed(lambda: other.add_(1)))
        thread.start()
        thread.join()

    for _ in range(RECORDED_CALL + 2):
        beside(torch.zeros(1))
    assert other.item() == RECORDED_CALL


def test_a_plan_allocates_as_the_whole_way_does():
    """Its own allocator would not fill a new tensor in deterministic mode, which these tests run in."""
    short, x = planned(lambda x: x.new_empty_strided((2, 3), (1, 2), dtype=torch.float16)), randn(1)
    torch.use_deterministic_algorithms(False)
    warm(short, x)
    result = short(x)
    assert (result.shape, result.stride(), result.dtype, result.device) == ((2, 3), (1, 2), torch.float16, x.device)
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert all(short(x).isnan().all() for _ in range(RECORDED_CALL + 1))
