"""Backends that come from installed packages, through the entry point."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import tilegym
from tests.helpers import DEVICE, ON_GPU
from tilegym import _versions, ops
from tilegym.backend import plug_ins, selector
from tilegym.backend.op import registry
from tilegym.cli import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "helion_backend"

REGISTERS = "import tilegym\ntilegym.register_impl('softmax', {!r})(lambda x, dim: x * 0 + 7)\n"


def write_metadata(folder, entry_points):
    (info := folder / "some_plug_in-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: some-plug-in\nVersion: 1.0\n")
    lines = (f"{name} = {module}" for name, module in entry_points.items())
    (info / "entry_points.txt").write_text("\n".join(["[tilegym.backends]", *lines]))


@pytest.fixture
def install(tmp_path, monkeypatch):
    def forget():
        _versions.plug_ins.cache_clear()
        plug_ins._load.cache_clear()
        sys.modules.pop("some_plug_in", None)

    def write(name, source):
        write_metadata(tmp_path, {name: "some_plug_in"})
        (tmp_path / "some_plug_in.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        forget()

    yield write
    forget()
    registry["softmax"].implementations.pop("mine", None)
    registry["softmax"].rank()
    selector.known_backends.pop("mine", None)


def test_it_is_loaded_when_named_and_no_sooner(install):
    install("mine", REGISTERS.format("mine"))
    x = torch.ones(2)
    assert (ops.softmax(x).tolist(), "some_plug_in" in sys.modules) == ([0.5, 0.5], False)
    assert ops.softmax(x, backend="mine").tolist() == [7, 7]
    assert ops.softmax(x).tolist() == [0.5, 0.5]
    assert _versions.backend_stamp.__wrapped__("mine") == "some-plug-in=1.0"


def test_it_is_listed(install):
    install("mine", REGISTERS.format("mine"))
    assert tilegym.has_backend_impl("softmax", "mine")
    assert "mine" in tilegym.get_available_backends()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("def", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        (REGISTERS.format("pytorch") + "raise OSError('half way')", "half way"),
        (REGISTERS.format("mine") + "unavailable_reason = lambda: 1 / 0", "ZeroDivisionError"),
        (REGISTERS.format("mine") + "unavailable_reason = lambda: 'it needs a TPU'", "it needs a TPU"),
    ],
)
def test_one_that_cannot_run_is_reported_and_breaks_nothing_else(source, cause, install, capsys):
    install("mine", source)
    assert main(["info"]) == 0
    assert [cause in line for line in capsys.readouterr().out.splitlines() if line.startswith("mine")] == [True]
    assert ops.softmax(torch.ones(2)).tolist() == [0.5, 0.5]
    with pytest.raises(NotImplementedError, match=cause):
        ops.softmax(torch.ones(2), backend="mine")
    with pytest.raises(ValueError, match=cause):
        tilegym.set_backend("mine")


@pytest.mark.parametrize("name", ["pytorch", "auto"])
def test_a_name_of_tilegyms_own_is_left_out(name, install, capsys):
    install(name, REGISTERS.format("pytorch"))
    assert main(["info"]) == 0
    assert f"the name {name!r} is tilegym's own" in capsys.readouterr().out
    assert "some_plug_in" not in sys.modules


def test_the_helion_example(tmp_path):
    if ON_GPU:
        pytest.importorskip("helion", reason="this GPU host has no Helion")
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    write_metadata(tmp_path, project["entry-points"]["tilegym.backends"])
    program = f"""
import torch, tilegym.testing
for dtype in (torch.bfloat16, torch.float32):
    x = torch.randn(2, 3, 1000, dtype=dtype, device={DEVICE!r})
    tilegym.testing.assert_matches_reference(tilegym.ops.softmax, x, backend="helion")
assert tilegym.explain("softmax", x, dim=0, backend="helion").backend is None
"""
    paths = os.pathsep.join([str(tmp_path), str(EXAMPLE), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "HELION_INTERPRET": "0" if ON_GPU else "1"}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
