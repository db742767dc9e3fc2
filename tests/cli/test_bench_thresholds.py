"""`bench thresholds`, and `bench check` of several files."""

import json
from pathlib import Path

import pytest

from tests.cli.helpers import row
from tilegym.cli import main

RECORDED = sorted(map(str, (Path(__file__).parents[2] / "benchmarks" / "results").glob("h100*.json")))
WRONG = {"name": "rope/a", "backend": "cutile", "status": "wrong", "problem": "error 1"}


@pytest.fixture
def save(tmp_path, results):
    def save(*rows, **changes):
        path = tmp_path / f"run-{len(list(tmp_path.iterdir()))}.json"
        path.write_text(json.dumps(results | {"rows": rows} | changes))
        return str(path)

    return save


@pytest.fixture
def calibrate(tmp_path, capsys):
    """The status, the rules and the messages. The thresholds are saved as `calibrate.path`."""

    def calibrate(*arguments):
        status = main(["bench", "thresholds", *arguments])
        text, messages = capsys.readouterr()
        Path(calibrate.path).write_text(text)
        return status, json.loads(text)["rules"] if text else None, messages

    calibrate.path = str(tmp_path / "thresholds.json")
    return calibrate


def noisy(spread):
    measured = row("softmax/a", 10, slow=40, fast=20)
    measured["peers"]["fast"]["spread"], measured["peers"]["slow"]["spread"] = spread, 0.4
    return measured


@pytest.mark.parametrize(
    ("rows", "options", "at_least"),
    [
        ([noisy(0.01)], [], 1.9),
        ([noisy(0.01)], ["--noise", "0"], 1.96),
        ([noisy(0.01)], ["--noise", "25%"], 1.5),
        ([noisy(0.09)], [], 1.8),
        ([noisy(3.0)], [], 1.0),
        ([noisy(0.01), row("softmax/a", 10, slow=40, fast=16)], [], 1.28),
    ],
)
def test_a_threshold_is_the_lowest_ratio_less_the_noise(rows, options, at_least, save, calibrate):
    rule = {"rows": ["softmax/a"], "backend": "cutile", "peers": ["slow", "fast"], "measure": "time"}
    assert calibrate(*map(save, rows), *options) == (0, [rule | {"at_least": at_least}], "")


def test_the_runs_hold_their_thresholds_and_a_slower_one_does_not(save, calibrate):
    parts = save(row("softmax/a", 10, fast=20)), save(row("matmul/m4096-n4096-k4096", 1e9, cublas=3))
    calibrate(*parts)
    slower = save(row("softmax/a", 11, fast=20))
    calls = [(*parts, calibrate.path), (calibrate.path, *parts), (parts[0], calibrate.path)]
    calls += [(slower, *parts, calibrate.path), (*parts, slower, calibrate.path)]
    assert [main(["bench", "check", *paths]) for paths in calls] == [0, 0, 1, 1, 1]


def test_memory_and_the_ceiling_get_rules(save, calibrate):
    trained, generated = row("model/a", 10, liger=20, bf16=5), row("generate/a", 1, stock=2) | {"share_of_ceiling": 0.8}
    trained["time"]["peak_mib"], trained["peers"]["liger"]["peak_mib"] = 100, 300
    rules = calibrate(save(trained, generated))[1]
    assert [(rule["measure"], rule["peers"], rule["at_least"]) for rule in rules] == [
        ("time", ["liger", "bf16"], 0.475),
        ("memory", ["liger"], 2.85),
        ("time", ["stock"], 1.9),
        ("ceiling", [], 0.76),
    ]


def test_what_cannot_be_guarded_is_named(save, calibrate):
    lacking = row("softmax/a", 10, slow=40) | {"peer_problems": {"fast": "not installed"}}
    status, rules, messages = calibrate(
        save(noisy(0.01), row("rope/a", 1, x=1)), save(lacking, WRONG, row("gelu/a", 1))
    )
    assert (status, [rule["peers"] for rule in rules]) == (1, [["slow"]])
    for cause in ("softmax/a lacks a time for 'fast'", "rope/a was wrong: error 1", "gelu/a has neither"):
        assert cause in messages


def test_bad_input(save, calibrate, capsys):
    good = save(noisy(0.01))
    for paths, cause in [
        ((good, save(noisy(0.01), gpu="Another GPU")), "expected one GPU"),
        ((save(WRONG),), "no row can have a threshold"),
        ((save(row("sofmax/a", 1, fast=1)),), "did you mean 'softmax'"),
    ]:
        status, rules, messages = calibrate(*paths)
        assert (status, rules, cause in messages) == (2, None, True)
    calibrate(good)
    shipped = str(Path(__file__).parents[2] / "benchmarks" / "thresholds" / "h100.json")
    for paths in ([calibrate.path], [good, calibrate.path, shipped]):
        assert main(["bench", "check", *paths]) == 2
        assert "expected results, with at most one file of thresholds" in capsys.readouterr().err
    for noise in ("-1", "nan", "51", "some"):
        with pytest.raises(SystemExit):
            calibrate(good, f"--noise={noise}")
        assert "from 0 to 50" in capsys.readouterr().err


def test_the_recorded_runs_hold_the_thresholds_made_from_them(calibrate):
    assert len(calibrate(*RECORDED, "--noise", "0")[1]) > 200
    assert main(["bench", "check", calibrate.path, *RECORDED]) == 0
