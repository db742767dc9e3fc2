"""Where the `bench` commands read and write."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tilegym import _files as files
from tilegym.bench import run
from tilegym.bench.results import Results
from tilegym.cli import main

STORED = Path(__file__).parent / "version-1"
RESULTS, THRESHOLDS = str(STORED / "results.json"), str(STORED / "thresholds.json")


@pytest.fixture(autouse=True)
def a_run_without_a_gpu(monkeypatch):
    monkeypatch.setattr(run, "run", lambda *_: [files.read(Path(RESULTS), Results)])


def test_files_may_stand_on_both_sides_of_an_option(tmp_path, capsys):
    thresholds = json.loads(Path(THRESHOLDS).read_text())
    thresholds["rules"] = [rule | {"at_least": 99} for rule in thresholds["rules"]]
    (strict := tmp_path / "strict.json").write_text(json.dumps(thresholds))
    assert main(["bench", "check", RESULTS, "--op", "model", str(strict)]) == 1
    assert "99.000" in capsys.readouterr().out
    assert main(["bench", "report", RESULTS, "--markdown", str(tmp_path / "out.md"), RESULTS]) == 0
    assert "Comparison" in (tmp_path / "out.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        (["report", RESULTS, "--markdown"], RESULTS),
        (["report", RESULTS, "--html"], THRESHOLDS),
        (["run", "--json"], THRESHOLDS),
    ],
)
def test_no_output_replaces_another_kind_of_our_files(command, kept, tmp_path, capsys):
    path = shutil.copy(kept, tmp_path / "last-week")
    assert main(["bench", *command, str(path)]) == 2
    assert "would replace" in capsys.readouterr().err
    assert path.read_bytes() == Path(kept).read_bytes()


@pytest.mark.parametrize("command", [["report", RESULTS, "--markdown"], ["run", "--json"]])
def test_output_goes_through_a_link_and_replaces_the_last_one(command, tmp_path):
    link, target = tmp_path / "latest", tmp_path / "today"
    link.symlink_to(target)
    assert main(["bench", *command, str(link)]) == main(["bench", *command, str(link)]) == 0
    assert link.is_symlink()
    assert b"H100" in target.read_bytes()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no named pipes of this kind")
def test_a_pipe_takes_a_report_and_is_never_replaced(tmp_path, capsys):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert main(["bench", "report", RESULTS, "--markdown", str(pipe)]) == 0
        assert b"H100" in reader.read()
    assert main(["bench", "run", "--json", str(pipe)]) == 2
    assert "expected an ordinary file" in capsys.readouterr().err
    assert pipe.is_fifo()


@pytest.mark.parametrize("command", [["report", RESULTS, "--markdown"], ["run", "--json"]])
def test_a_write_that_fails_is_named(command, tmp_path, capsys):
    assert main(["bench", *command, str(tmp_path / ("long" * 80))]) == 2
    assert "too long" in capsys.readouterr().err


def test_a_redirected_report_is_utf_8_under_any_code_page():
    command = [sys.executable, "-m", "tilegym", "bench", "report", RESULTS, RESULTS]
    printed = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True, check=True)
    assert "→" in printed.stdout.decode()


@pytest.mark.skipif(sys.platform == "win32", reason="it reports a closed pipe otherwise")
def test_a_reader_that_leaves_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        command = [sys.executable, "-m", "tilegym", "bench", "report", RESULTS]
        ended = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE)
    assert (ended.returncode, ended.stderr) == (141, b"")
