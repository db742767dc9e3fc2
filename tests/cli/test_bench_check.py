import json
import time
from pathlib import Path

import pytest

from tests.cli.helpers import row
from tilegym import _files as files
from tilegym.bench import drafts, first_call, generation, grpo, host, serving, training
from tilegym.bench.kernels import CUDA_ROWS, TILECPP_ROWS, pytorch_peers
from tilegym.bench.models import PREFILL_ROW, PREFILL_ROWS
from tilegym.bench.peers import peers_of
from tilegym.bench.results import Results
from tilegym.bench.rules import SHIPPED, Thresholds
from tilegym.cases import CASES, untuned
from tilegym.cli import main

RECORDED = Path(__file__).parents[2] / "benchmarks" / "results"
CUDA_ACCEPTS = (
    "softmax",
    "cross_entropy",
    "attention/causal",
    "attention/decode",
    "matmul/fp8",
    "w8a8",
    "quantized",
    "dequantize",
    "choose_tokens",
)


@pytest.fixture
def thresholds():
    rules = [
        {"rows": ["softmax/a"], "backend": "cutile", "peers": ["slow", "fast"], "at_least": 2},
        {"rows": ["matmul/a", "matmul/b"], "backend": "cutile", "peers": ["cublas"], "at_least": 1.49},
    ]
    return {"format": "tilegym-thresholds", "version": 1, "gpus": ["Some GPU"], "rules": rules}


@pytest.fixture
def check(tmp_path, capsys, results, thresholds):
    def check(*options, save=lambda text: text.encode()):
        paths = [tmp_path / "results.json", tmp_path / "thresholds.json"]
        paths[0].write_text(json.dumps(results))
        paths[1].write_bytes(save(json.dumps(thresholds, indent=1)))
        return main(["bench", "check", *map(str, paths), *options]), "".join(capsys.readouterr())

    return check


def test_the_fastest_peer_and_the_geometric_mean_count(check, thresholds):
    status, output = check()
    assert status == 0
    assert "2.000" in output
    assert "1.500" in output
    for rule in thresholds["rules"]:
        rule["at_least"] += 0.02
    status, output = check()
    assert (status, output.count("too slow")) == (1, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"status": "wrong", "problem": "error 0.5"}, "softmax/a was wrong: error 0.5"),
        ({"status": "failed", "problem": "out of memory", "time": None}, "softmax/a failed: out of memory"),
        ({"backend": "pytorch"}, "ran on 'pytorch'"),
        ({"peers": {}, "peer_problems": {"slow": "not installed", "fast": "nor this"}}, "peer 'slow': not installed"),
    ],
)
def test_a_row_that_proves_nothing_fails(check, results, change, message):
    results["rows"][0] |= change
    status, output = check()
    assert status == 1
    assert message in output


def test_a_row_or_a_peer_that_tilegym_knows_is_missing_and_not_misspelt(check, thresholds):
    thresholds["rules"][0]["rows"], thresholds["rules"][1]["peers"] = ["softmax/16384x4096"], ["liger"]
    status, output = check()
    assert status == 1
    assert "softmax/16384x4096 is missing" in output
    assert "no time for the peer 'liger'" in output


def test_a_wrong_row_fails_without_a_threshold(check, results):
    results["rows"].append({"name": "rope/a", "backend": "cutile", "status": "wrong", "problem": "error 1"})
    assert check()[0] == 1


def test_a_row_is_judged_on_each_backend(check, results, thresholds):
    results["rows"].append(row("softmax/a", 30, slow=40, fast=20) | {"backend": "triton"})
    thresholds["rules"].append(thresholds["rules"][0] | {"backend": "triton"})
    assert [check("--backend", name)[0] for name in ("cutile", "triton", "tritn")] == [0, 1, 2]
    assert check()[1].count("too slow") == 1


def test_checking_one_op(check, results, thresholds):
    del results["rows"][1:]
    thresholds["rules"][1]["rows"] = ["matmul/m4096-n4096-k4096"]
    assert [check(*options)[0] for options in ([], ["--op", "softmax"], ["--op", "softmx"])] == [1, 0, 2]


def test_a_mean_over_several_ops_is_checked_only_with_all_of_them(check, thresholds):
    thresholds["rules"][1] |= {"rows": ["softmax/a", "matmul/a"]}
    assert check("--op", "softmax")[0] == 0
    assert check("--op", "softmax", "--op", "matmul")[0] == 1
    status, output = check("--op", "matmul")
    assert status == 2
    assert "matmul with softmax" in output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(check, encoding):
    assert check(save=lambda text: text.replace("\n", "\r\n").encode(encoding)) == check()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"at_least": 2', '"at_lest": 2', "at_lest"),
        ('"at_least": 2', '"at_least": "2"', "at_least"),
        ('"at_least": 2', '"at_least": NaN', "finite"),
        ('"at_least": 2', '"at_least": -1e999', "finite"),
        ('"at_least": 2', '"at_least": 0', "> 0"),
        ('"at_least": 2', '"at_least": 9, "at_least": 2', "more than once"),
        ('"at_least": 2', '"at_least": 2,', "line"),
        ('"at_least": 2', '"at_least": 2,', "not valid JSON"),
        ('"softmax/a"', "", "length >= 1"),
        ('"softmax/a"', '"softmax/a", "softmax/a"', "more than once"),
        ('"softmax/a"', '"sofmax/a"', "unknown op 'sofmax'; did you mean 'softmax'?"),
        ('"softmax/a"', '"softmax/1024x15193"', "did you mean 'softmax/1024x151936'?"),
        ('"cutile"', '"cuTile"', "unknown backend 'cuTile'"),
        ('"cublas"', '"cubals"', "unknown peer 'cubals'; did you mean 'cublas'?"),
        ('"version": 1', '"version": 2', "format version 1"),
        ("Some GPU", "Another GPU", "Another GPU"),
        ("tilegym-thresholds", "tilegym-threshold", '"tilegym-results" or "tilegym-thresholds"'),
        ('"tilegym-thresholds"', "[]", '"tilegym-results" or "tilegym-thresholds"'),
        ("tilegym-thresholds", "tilegym-results", "unknown field `gpus`"),
        ('"gpus"', " " * files.MAX_BYTES + '"gpus"', "16 MiB"),
    ],
    ids=lambda text: text[-24:].strip(),
)
def test_a_bad_file_is_named_with_its_cause(check, old, new, message):
    status, output = check(save=lambda text: text.replace(old, new).encode())
    assert status == 2
    assert "thresholds.json" in output
    assert message in output


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "length >= 1"),
        ([row("softmax/a", 0, fast=1)], "median_us"),
        ([row("softmax/a", 1e-320, fast=1)], "median_us"),
        ([row("softmax/a", 1)] * 2, "more than once"),
        ([row("sofmax/a", 1)], "unknown op"),
    ],
)
def test_bad_results(check, results, rows, message):
    results["rows"] = rows
    status, output = check()
    assert status == 2
    assert "results.json" in output
    assert message in output


def _rule(rows, backend="cutile", peers=("fast",)):
    return {"rows": rows, "backend": backend, "peers": peers, "at_least": 1}


def _each_row_on_another_backend(n):
    names = [f"rms_norm/r{i}" for i in range(n)]
    return [row(name, 1, fast=1) for name in names], [_rule([name], "triton") for name in names]


def _one_row_on_many_backends(n):
    return [row("rope/a", 1, fast=1) | {"backend": f"b{i}"} for i in range(n)], [_rule(["rope/a"])] * n


def _a_long_mean_among_many_rules(n):
    names = [f"rms_norm/r{i}" for i in range(n)]
    return [row(name, 1, fast=1) for name in names], [_rule(names), *(_rule([name]) for name in names)]


def _a_long_problem_under_many_rules(n):
    return [row("rope/a", 1, fast=1) | {"status": "failed", "problem": "x" * 10 * n}], [_rule(["rope/a"])] * n


def _a_long_peers_problem_under_many_rules(n):
    return [row("rope/a", 1) | {"peer_problems": {"fast": "x" * 10 * n}}], [_rule(["rope/a"])] * n


def _a_peer_named_many_times(n):
    names = [f"rms_norm/r{i}" for i in range(n)]
    return [row(name, 1, fast=1) for name in names], [_rule(names, peers=["fast"] * n)]


def _a_long_misspelt_name(n):
    name = "rope/" + "".join(chr(0x4E00 + i % 101) for i in range(n))
    return [row(name, 1)], [_rule([name + "x"])]


@pytest.mark.parametrize(
    ("make", "n", "status"),
    [
        (_each_row_on_another_backend, 20_000, 1),
        (_one_row_on_many_backends, 2000, 1),
        (_a_long_mean_among_many_rules, 1000, 0),
        (_a_long_problem_under_many_rules, 1000, 1),
        (_a_long_peers_problem_under_many_rules, 1000, 1),
        (_a_peer_named_many_times, 8000, 0),
        (_a_long_misspelt_name, 100_000, 2),
    ],
)
def test_time_and_output_grow_with_the_files_and_no_faster(check, results, thresholds, make, n, status):
    results["rows"], thresholds["rules"] = make(n)
    start = time.process_time()
    actual, output = check()
    assert time.process_time() - start < 5
    assert actual == status
    assert len(output) // n < 1000


def test_the_order_of_keys_changes_nothing(check):
    assert check(save=lambda text: json.dumps(json.loads(text), sort_keys=True).encode()) == check()


def test_a_rule_on_memory(check, results, thresholds):
    thresholds["rules"][0] |= {"measure": "memory", "at_least": 1.5}
    assert "softmax/a has no peak memory" in check()[1]
    ours, peers = results["rows"][0]["time"], results["rows"][0]["peers"]
    ours["peak_mib"], peers["slow"]["peak_mib"], peers["fast"]["peak_mib"] = 100, 150, 900
    assert check()[0] == 0
    ours["peak_mib"] = 101
    status, output = check()
    assert status == 1
    assert "too much memory" in output


def test_a_rule_on_the_share_of_the_ceiling(check, results, thresholds):
    first = results["rows"][0]
    thresholds["rules"] = [{"rows": [first["name"]], "backend": "cutile", "at_least": 0.85, "measure": "ceiling"}]
    assert "no share" in check()[1]
    for first["share_of_ceiling"], code in ((0.85, 0), (0.84, 1)):
        assert check()[0] == code
    thresholds["rules"][0]["peers"] = ["pytorch"]
    assert check()[0] == 2


def test_no_file_and_no_shipped_thresholds(tmp_path, results, capsys):
    path = tmp_path / "results.json"
    assert main(["bench", "check", str(path)]) == 2
    assert "No such file" in capsys.readouterr().err
    path.write_text(json.dumps(results))
    assert main(["bench", "check", str(path)]) == 2
    assert "no thresholds ship for 'Some GPU'" in capsys.readouterr().err


# A threshold guards a measurement, and these have none on any card yet.
UNMEASURED = {
    ("fused_moe/gpt-oss-t4096-train", "cutile"),
    ("fused_moe/gpt-oss-t4096-frozen-train", "cutile"),
    ("fused_moe/fp8-t8192-frozen-train", "cutile"),
    ("mhc_gemm_rms_scale/16384x4x2048-train", "cutile"),
    ("mhc_sinkhorn/16384x4-train", "cutile"),
    ("mhc_apply_residual/16384x4x2048-train", "cutile"),
    *((f"attention/causal-d{d}-b2-s4096", "auto") for d in (80, 96)),
    *(("attention/causal-d256-b2-s8192-train", backend) for backend in ("cutile", "auto")),
    ("mla/causal-b4-s4096-train", "cutile"),
    *(
        (f"fused_linear_{op}/8192x3584x152064{head}-train", "auto")
        for op in ("log_probs", "divergence")
        for head in ("", "-frozen")
    ),
    ("causal_conv1d/b2-t2048-c6144-train", "cutile"),
    ("causal_conv1d/packed-t4096-c6144-train", "cutile"),
    ("chunk_gated_delta_rule/b2-t2048-h16-train", "cutile"),
    ("chunk_gated_delta_rule/b2-t4096-h32-train", "cutile"),
    ("chunk_gated_delta_rule/packed-t4096-h16-train", "cutile"),
    ("sparse_mla/s4096-top512-train", "cutile"),
    *((f"choose_tokens/{x}", "auto") for x in ("b1-greedy", "b1-k20-p0.8", "b64-t0.7")),
    *(
        (f"quantized_linear/{name}-m{m}-n18944-k3584{passes}", backend)
        for name in ("int4", "nf4")
        for m in (512, 4096)
        for passes in ("", "-train")
        for backend in ("cutile", "cuda", "auto")
    ),
    ("model/Gemma2-2B-lora-r64-autocast-2x2048", "auto"),
}


def test_the_shipped_thresholds_guard_every_row_against_every_peer():
    peers = {(case.name, name): set(peers_of(case, name)) for case in CASES for name in ("cutile", "triton", "cuda")}
    peers |= {(name, backend): {"pytorch"} for name in host.ROWS for backend in ("cutile", "triton")}
    peers |= {(name, "auto"): {"stock", "liger"} if name == PREFILL_ROW else {"bf16"} for name in PREFILL_ROWS}
    peers |= {(name, "auto"): set(job.peers) for name, job in training.ROWS.items()}
    peers |= {(name, "auto"): set(work.peers) for name, work in generation.ROWS.items() if work.peers}
    peers |= {(name, "auto"): {"stock"} for name in (serving.FIRST_TOKEN_ROW, serving.BATCH_ROW, grpo.ROW)}
    peers |= {(name, "auto"): {drafts.PEER} for name in drafts.ROWS}
    peers |= {key: {generation.PEER} for key in [(first_call.ROW, "auto"), (generation.MAIN_ROW, "triton")]}
    for case in CASES:
        if case.on_triton or case.name in CUDA_ROWS:  # "auto" has a choice of kernels
            others = [*["triton"] * case.on_triton, *["cuda"] * case.name.startswith(CUDA_ACCEPTS)]
            peers[case.name, "auto"] = {"cutile", "pytorch", *others}
    peers |= {(case.name, "auto"): set(pytorch_peers(case)) for case in untuned.UNTUNED}
    peers |= {(name, "tilecpp"): {"cutile"} for name in TILECPP_ROWS}
    needed = {key for key in peers if key[1] in ("cutile", "tilecpp", "auto")} | {(name, "cuda") for name in CUDA_ROWS}
    for backend in ("cutile", "cuda"):  # on one row it errs too much to be timed
        peers["quantized_linear/int4-m1-n3584-k18944", backend].remove("gemlite")
    rules = [(path.stem, rule) for path in SHIPPED.glob("*.json") for rule in files.read(path, Thresholds).rules]
    contests = [(gpu, rule) for gpu, rule in rules if rule.measure != "ceiling"]
    assert {(rule.rows[0], rule.backend) for _, rule in contests if len(rule.rows) == 1} >= needed - UNMEASURED
    untimed = {("h100", "attention/causal-b4-s4096-train", "auto"): {"cuda"}}
    untimed |= {
        ("h200", f"generate/{name}", "auto"): {"stock"} for name in ("Qwen2-7B-lora-b1", "Qwen2.5-1.5B-lora-b32")
    }
    for gpu, rule in contests:
        for name in rule.rows:
            assert set(rule.peers) == peers[name, rule.backend] - untimed.get((gpu, name, rule.backend), set())
    assert {rule.rows[0] for _, rule in rules if rule.measure == "ceiling"} == set(generation.ROWS)


def test_the_shipped_thresholds_are_found_by_the_gpus_name(tmp_path, results):
    path, statuses = tmp_path / "results.json", []
    for ours in (1, 10):
        rows = [row(case.name, ours, flex=10) for case in CASES if case.op == "mla"]
        path.write_text(json.dumps(results | {"gpu": "NVIDIA H100 80GB HBM3", "rows": rows}))
        statuses.append(main(["bench", "check", str(path), "--op", "mla"]))
    assert statuses == [0, 1]


@pytest.mark.parametrize("gpu", [path.stem for path in SHIPPED.glob("*.json")])
def test_recorded_results_hold_the_shipped_thresholds(gpu):
    assert main(["bench", "check", *map(str, RECORDED.glob(f"{gpu}*.json"))]) == 0


def test_files_of_the_first_release_open_whole():
    paths = [Path(__file__).parent / "version-1" / name for name in ("results.json", "thresholds.json")]
    for path, kind, key in zip(paths, (Results, Thresholds), ("rows", "rules"), strict=True):
        assert len(getattr(files.read(path, kind), key)) == len(json.loads(path.read_text())[key])
    assert main(["bench", "check", *map(str, paths), "--op", "generate"]) == 0
