import contextlib
import dataclasses
import functools
import math
import os

import pytest
import torch

from tests.helpers import ON_GPU
from tests.tuning.helpers import GPU, CpuTrials, SmallRequest
from tilegym.bench.models import load_config
from tilegym.cases import rms_norm
from tilegym.cases.of_model import ModelSizes
from tilegym.cli import main, tuning
from tilegym.configs import Gpu, tables
from tilegym.configs.triton import rms_norm as configs
from tilegym.tuning import search, trials
from tilegym.tuning.worker import Worker
from tilegym.tuning.workloads import Request

on_the_cpu = pytest.mark.skipif(ON_GPU, reason="the trials are emulated")


def tune(fates, deadline=math.inf, backends=(), **options):
    notes, options["cache"] = [], os.environ["TILEGYM_CACHE_DIR"]
    with contextlib.closing(Worker(functools.partial(CpuTrials, fates, **options))) as worker:
        return list(search.Search(worker, "full", notes.append).tune(0, deadline, backends)), notes


@on_the_cpu
def test_the_fastest_config_and_backend_win_and_are_used():
    (config, ranking), notes = tune({2: 40.0, 4: 60.0, 8: 30.0, 16: 35.0})
    assert (config.times_us, ranking.backends, notes) == ({"rule": 60, "best": 30}, ("triton", "pytorch"), [])
    assert ranking.key == "rms_norm bfloat16 16 by 64"
    tables.save(tables.user_table(GPU), GPU, [config, ranking])
    assert configs.rms_norm(dataclasses.replace(Gpu.typical(90), name=GPU), 64).warps == 8


@on_the_cpu
def test_a_gain_within_the_noise_changes_nothing():
    (config, ranking), _ = tune({2: 50.2, 4: 50.5, 8: 50.1, 16: 50.3})
    assert (config.config[0]["warps"], ranking.backends[0]) == (4, "triton")


@on_the_cpu
@pytest.mark.parametrize(
    ("fate", "reason"),
    [("hangs", "no answer in 8 s"), ("dies", "died"), ("raises", "resources"), ("writes nothing", "wrong result")],
)
def test_a_bad_candidate_is_left_out_and_the_search_goes_on(fate, reason, monkeypatch):
    if fate == "hangs":
        monkeypatch.setattr(search, "TRIAL_S", 8)  # a good trial has to fit too, on a busy machine
    (config, _), (note,) = tune({2: fate, 4: 60.0, 8: 70.0, 16: 20.0})
    assert config.config[0]["warps"] == 16
    assert "warps=2" in note
    assert reason in note


@on_the_cpu
def test_tuning_again_loses_nothing(monkeypatch):
    fates = {2: 40.0, 4: 60.0, 8: 30.0, 16: 35.0}
    (ranking,), _ = tune(fates, backends=["cutile"])
    assert ranking.times_us == {"triton": 60, "pytorch": 50}
    tables.save(tables.user_table(GPU), GPU, tune(fates)[0])
    (ranking,), _ = tune(fates, backends=["cutile"])
    assert ranking.times_us == {"triton": 30, "pytorch": 50}
    monkeypatch.setattr(search, "_check_time", lambda _: None)  # as if the time ran out while it compiled
    (config, _), _ = tune(fates, deadline=0)
    assert config.config[0]["warps"] == 8


@dataclasses.dataclass(frozen=True)
class LongRequest(Request):
    def cases(self):
        return [rms_norm.rms_norm(65, 64)]


@on_the_cpu
@pytest.mark.parametrize(
    ("request_", "by_rule", "first"),
    [(SmallRequest(), "pytorch", "triton"), (LongRequest(), "pytorch", "pytorch"), (LongRequest(), "triton", "triton")],
    ids=["replayed", "launched", "the rule's choice"],
)
def test_a_backend_that_is_slow_to_launch_displaces_another_only_in_a_graph(request_, by_rule, first):
    order = tuple(dict.fromkeys([by_rule, "triton", "pytorch"]))
    (ranking,), _ = tune({4: 10.0}, backends=["cutile"], request=request_, host_us={"triton": 100.0}, order=order)
    assert ranking.backends[0] == first


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", ["Gemma2-2B", "Qwen3-30B-A3B"])
def test_a_models_cases_are_calls_that_the_ops_take(name, trains):
    cases = Request(model=ModelSizes.of(load_config(name), (None, 4096)), effort="full", trains=trains).cases()
    assert ("fused_moe" if "A3B" in name else "gated_linear") in {case.op for case in cases}
    assert all(bool(case.trained) == trains for case in cases)
    for case in cases[:: 1 if trains else 2]:
        with torch.device("meta"):
            assert case.call(*case.make()) is not None


def emulated_trials(request):
    return CpuTrials({2: 40.0, 4: 60.0, 8: 30.0, 16: 35.0})


@on_the_cpu
@pytest.mark.parametrize(("budget", "status", "entries"), [("100", 0, 2), ("1e-9", 1, 0)])
def test_the_command_saves_what_it_finds(budget, status, entries, monkeypatch, capsys):
    monkeypatch.setattr(tuning, "_gpu", lambda _: GPU)
    monkeypatch.setattr(trials, "Trials", emulated_trials)
    assert main(["tune", "rms_norm/16384x3584", "--budget", budget]) == status
    assert len(tables.entries_for(GPU)) == entries
    assert ("budget was spent" in capsys.readouterr().out) == bool(status)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tune", "sofmax"], "nothing is called 'sofmax'"),
        (["tune", "--backend", "auto"], "no configs of its own"),
        (["tune", "--train"], "expected --model"),
        (["tune", "--model", "{folder}"], "gpt2's layers are not all like Llama's"),
        (["precompile", "{folder}"], "only the fast generate can be compiled ahead"),
        (["precompile", "{folder}/missing"], "missing"),
        (["precompile", "Qwen2-7B", "--max-prompt", "40000"], "32768 positions"),
        (["tune", "softmax", "--backend", "tritn"], "unknown backend" if ON_GPU else "needs a GPU"),
    ],
)
def test_bad_input_is_named(arguments, cause, tmp_path, capsys):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert main([argument.format(folder=tmp_path) for argument in arguments]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.skipif(ON_GPU, reason="it would go on to the work")
@pytest.mark.parametrize("command", [["tune", "--model"], ["precompile"]], ids=["tune", "precompile"])
def test_a_type_needs_no_file_of_its_own(command, tmp_path, capsys):
    if "internlm3" not in pytest.importorskip("transformers").CONFIG_MAPPING:
        pytest.skip("this transformers lacks it")
    (tmp_path / "config.json").write_text('{"model_type": "internlm3", "num_hidden_layers": 2}')
    assert main([*command, str(tmp_path)]) == 2
    assert "needs a GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_tunes_on_the_gpu(capsys):
    assert main(["tune", "rms_norm/262144x128", "--budget", "200"]) == 0
    entries = tables.entries_for(torch.cuda.get_device_name())
    assert {"cutile.rms_norm width=128", "triton.rms_norm width=128"} < set(entries)
    assert set(entries["rms_norm bfloat16 262144 by 128"].backends) == {"cutile", "triton", "pytorch"}
