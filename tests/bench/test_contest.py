"""A contest checks before it times, and the peers compute what our ops do."""

import dataclasses
import functools
import inspect

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import tilegym
from tests.helpers import DEVICE
from tests.transformers.models import tiny_model
from tests.transformers.test_qwens_and_gemmas import stock_and_patched
from tilegym.backend.implementation import tensors_in
from tilegym.bench import drafts, generation, models, serving, training
from tilegym.bench.contest import Contest
from tilegym.bench.kernels import arguments_of, device_contest, run_case
from tilegym.bench.peers import peers_of
from tilegym.bench.results import Ceilings
from tilegym.bench.timer import Batch
from tilegym.cases import CASES, activation, attention, causal_conv, gemm, grouped_gemm, loss, rms_norm, rope, untuned
from tilegym.cases.models import SHAPES
from tilegym.engine.drafts.costs import Costs
from tilegym.engine.runner import Runner
from tilegym.testing.accuracy import as_tuple, exact_result, relative_error

EXACT = torch.linspace(1, 2, 50, dtype=torch.float64)


def right():
    return EXACT.bfloat16()


def wrong():
    return EXACT.bfloat16() * 1.1


def broken():
    raise RuntimeError("no such kernel\nwith a long story")


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)

    def run(ours, **peers):
        timed = []
        contest = Contest(
            "op/case",
            "cutile",
            ours,
            {name: lambda peer=peer: peer for name, peer in peers.items()},
            lambda function: function(),
            EXACT,
            right(),
            lambda function: Batch(function, 4),
            rounds=3,
            clock=lambda function: timed.append(function) or (40 if function is ours else 80),
            bytes=20_000_000,
            flops=1_000_000_000,
        )
        return contest.run(Ceilings(copy_tb_per_s=4, gemm_tflop_per_s=1000)), timed

    return run


def test_a_wrong_result_is_never_timed(run):
    row, timed = run(wrong, peer=right)
    assert (row.status, row.time, timed) == ("wrong", None, [])


def test_contenders_take_turns_and_bad_peers_are_named(run):
    peer = functools.partial(right)
    row, timed = run(right, peer=peer, wrong=wrong, broken=broken)
    assert timed == [right, peer, peer, right, right, peer]
    assert (row.time.median_us, row.peers["peer"].median_us) == (10, 20)
    assert (row.tb_per_s, row.tflop_per_s, row.share_of_ceiling) == (2, None, 0.5)
    assert row.peer_problems["broken"] == "RuntimeError: no such kernel"
    assert "relative error" in row.peer_problems["wrong"]


@pytest.mark.parametrize(
    ("case", "peer"),
    [
        (rope.rope(2, 5, 4, 2, 16), "pytorch"),
        (rms_norm.add_rms_norm(3, 32), "pytorch"),
        (activation.swiglu(3, 32), "pytorch"),
        (gemm.product("gated_linear", 3, 8, 16), "cublas"),
        (gemm.with_residual(3, 8, 16), "cublas"),
        (attention.attention("causal", 1, (4, 2), 9, 9, 16), "flash"),
        (attention.attention("decode", 1, (4, 2), 1, 9, 16), "flash"),
        (attention.packed((5, 1, 10), (4, 2), 16), "torch.compile"),
        (grouped_gemm.ragged(3, 48, 16, 16), "torch.compile"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_peers_compute_the_op(case, peer):
    with torch.device(DEVICE):
        args = case.make()
    exact = exact_result(case.call, *args)
    pairs = zip(as_tuple(peers_of(case)[peer]()(*args)), as_tuple(exact), strict=True)
    assert max(relative_error(*pair) for pair in pairs) < 0.01


@pytest.mark.parametrize(
    "case",
    [case for case in (*CASES, *untuned.UNTUNED) if case.op != "fused_moe" and not case.trained],
    ids=lambda case: case.name,
)
def test_a_case_counts_the_bytes_of_its_tensors(case):
    with torch.device("meta"):
        args = case.make()
    versions = {x: x._version for x in tensors_in(*args)}
    results = {x for x in as_tuple(case.call(*args)) if torch.is_tensor(x)}  # an op may return an input
    rewritten = [x for x, version in versions.items() if x._version != version and x not in results]
    if case.op.endswith("_step"):  # each slot or page is read or written, and not both
        rewritten = []
    assert case.bytes == pytest.approx(sum(x.nbytes for x in (*(versions.keys() | results), *rewritten)), rel=1e-3)


@pytest.mark.parametrize(
    ("case", "trained"),
    [(rms_norm.rms_norm(3, 32), (0, 2)), (rope.rope(2, 5, 4, 2, 16), (0, 1)), (loss.cross_entropy(4, 50), (0,))],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_training_case_compares_gradients_too(case, trained):
    case = case.in_training(*trained, traffic=2)
    with torch.device(DEVICE):
        args = arguments_of(case)
    peer = run_case(case, peers_of(case)["pytorch"](), *args)
    exact = exact_result(lambda *a, backend: run_case(case, functools.partial(case.call, backend=backend), *a), *args)
    assert len(exact) > len(trained)
    assert max(relative_error(*pair) for pair in zip(peer, exact, strict=True)) < 0.01


@pytest.mark.gpu
def test_timing_an_op_that_writes_leaves_the_checked_inputs_alone():
    contest = device_contest(causal_conv.conv(2, 1), "cutile")
    contest.result_of(contest.ours)  # compiles it
    contest.batch_of(contest.ours).run()
    assert contest.fault_of(contest.result_of(contest.ours)) is None


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe", "qwen3_5_text", "deepseek_v2"])
def test_a_generation_row_checks_the_steps_that_it_times(family, monkeypatch):
    stock = tiny_model(family).bfloat16()
    monkeypatch.setattr(models, "load_model", lambda _: stock)
    monkeypatch.setattr(generation, "NEW_TOKENS", 32)
    with torch.no_grad():
        contest = generation.generation_contest("generate/Qwen2-7B-b1-sampled")
        assert (contest.exact.dtype, stock.lm_head.weight.dtype) == (torch.float32, torch.bfloat16)
        assert relative_error(contest.result_of(contest.ours), contest.exact) < 0.1


def test_the_rows_with_images_pass_their_model_and_fail_another(monkeypatch):
    def tiny(*_):
        return stock_and_patched("qwen2_5_vl", "sdpa")[0].bfloat16()

    row = "generate/Qwen2.5-VL-7B-b1-image"
    monkeypatch.setitem(generation.ROWS, row, dataclasses.replace(generation.ROWS[row], prompt=8, image_side=2))
    monkeypatch.setattr(generation, "NEW_TOKENS", 16)
    monkeypatch.setattr(models, "load_model", tiny)
    trained = "model/Qwen2.5-VL-3B-train-images-4x2048"
    monkeypatch.setitem(training.ROWS, trained, training.ROWS[trained]._replace(length=12))
    for name, value in {"load_model": tiny, "IMAGE_SIDE": 2}.items():
        monkeypatch.setattr(training, name, value)
    for make, name in ((generation.generation_contest, row), (training.training_contest, trained)):
        with torch.no_grad():
            contest = make(name)
            assert contest.fault_of(contest.result_of(contest.ours)) is None
            assert contest.fault_of(make(name).pytorch)


def test_the_hybrid_row_is_checked_without_flash_linear_attention(monkeypatch):
    stock, row = tiny_model("qwen3_5_text").bfloat16(), "model/Qwen3.5-2B-train-2x2048"
    home = inspect.getmodule(stock)

    @functools.wraps(home.torch_chunk_gated_delta_rule)
    def refusing(*_, **__):
        raise RuntimeError("Please upgrade Triton")

    monkeypatch.setitem(training.ROWS, row, training.ROWS[row]._replace(length=12))
    monkeypatch.setattr(training, "load_model", lambda *_: stock)
    with monkeypatch.context() as with_fla:
        with_fla.setattr(home, "torch_chunk_gated_delta_rule", refusing)
        with_fla.setattr(training, "patch", lambda model: model)
        contest = training.training_contest(row)
    assert contest.fault_of(contest.result_of(training._loss_of(tilegym.patch(stock)))) is None


@pytest.mark.parametrize("make", [serving.first_token_contest, serving.batch_contest])
def test_a_serving_row_passes_the_right_model_and_fails_another(make, monkeypatch):
    stock = tiny_model("llama").bfloat16()
    monkeypatch.setattr(serving, "load_model", lambda _: stock)
    monkeypatch.setattr(serving, "LONGEST", 20)
    monkeypatch.setattr(serving, "NEW_TOKENS", 16)
    with torch.no_grad():
        contest = make()
        assert contest.fault_of(contest.result_of(contest.ours)) is None
        assert contest.fault_of(contest.result_of(tilegym.patch(tiny_model("llama").bfloat16())))


@pytest.mark.parametrize(("row", "checks"), [("check-8", range(39, 40)), ("assistant-set-to-75", range(8, 24))])
def test_a_draft_row_checks_the_true_text_and_times_the_acceptance_that_it_sets(row, checks, monkeypatch):
    made = [tiny_model("llama").bfloat16(), tiny_model("llama", num_hidden_layers=1).bfloat16()]
    monkeypatch.setattr(drafts, "load_model", lambda name: made[name != "Qwen2-7B"])
    monkeypatch.setattr(generation, "NEW_TOKENS", 40)
    monkeypatch.setattr(Costs, "step", lambda self, rows, width: self.layers**3 * (1 + width / 50))
    with torch.no_grad():
        contest = drafts.draft_contest(f"generate/Qwen2-7B-{row}")
        assert contest.fault_of(contest.result_of(contest.ours)) is None
        assert contest.fault_of(contest.result_of(lambda: torch.ones((1, 168), dtype=torch.int64, device=DEVICE)))
        batch, layers, check = contest.batch_of(contest.ours), [], Runner.check
        monkeypatch.setattr(Runner, "check", lambda own, *x: layers.append(len(own.read().layers)) or check(own, *x))
        batch.run()
    assert batch.calls == 40
    assert layers.count(2) in checks


def test_a_step_reads_the_weights_that_it_uses_and_the_cache():
    with torch.device("meta"):
        dense, sparse = (
            AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name]), dtype=torch.bfloat16)
            for name in ("Qwen2-7B", "Qwen3-30B-A3B")
        )
    assert generation.step_bytes(dense, 1, 0) == pytest.approx(14.14e9, rel=1e-3)
    assert generation.step_bytes(dense, 2, 10) - generation.step_bytes(dense, 1, 0) == 20 * 28 * 2 * 4 * 128 * 2
    assert generation.step_bytes(sparse, 1, 0) == pytest.approx(2 * 3.04e9, rel=1e-2)
