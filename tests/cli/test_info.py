import dataclasses
import platform
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.calls import TRAINABLE
from tests.helpers import ON_GPU
from tilegym import ops
from tilegym.backend.op import registry
from tilegym.backend.selector import load_built_in_backends
from tilegym.cli import info, main
from tilegym.cli.support import PAGE_COMMAND
from tilegym.configs import Gpu


def test_lists_backends_and_ops(capsys):
    assert main(["info"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["pytorch", "ready"] in lines
    assert ["cutile", "ready" if ON_GPU else "unavailable:"] in [line[:2] for line in lines]
    assert ["op", "cutile", "triton", "cuda", "tilecpp", "pytorch"] in lines
    table = {line[0]: [cell.rstrip("*") for cell in line[1:]] for line in lines if line[-1:] == ["yes"]}
    assert {op: cells[0] for op, cells in table.items()} == {
        op: "fwd+bwd" if op in TRAINABLE else "fwd" for op in ops.__all__
    }
    assert table["softmax"] == ["fwd+bwd", "fwd+bwd", "fwd", "fwd", "yes"]
    assert table["rope"] == ["fwd+bwd", "fwd+bwd", "-", "fwd", "yes"]


@pytest.mark.parametrize(
    ("name", "arch", "borrows", "leaves"),
    [
        ("NVIDIA H100 80GB HBM3", 90, False, False),
        ("NVIDIA H200", 90, False, False),
        ("NVIDIA GH200", 90, True, False),
        ("NVIDIA A10", 86, False, True),
    ],
)
def test_says_whose_table_a_gpu_has_and_what_tuning_would_settle(name, arch, borrows, leaves, capsys, monkeypatch):
    properties = SimpleNamespace(name=name, major=arch // 10, minor=arch % 10, total_memory=2**34)
    cuda = SimpleNamespace(device_count=lambda: 1, get_device_properties=lambda _: properties)
    monkeypatch.setattr(info, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(info, "describe_gpu", lambda _: dataclasses.replace(Gpu.typical(arch), name=name))
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert ("takes that of the NVIDIA H100 80GB HBM3" in output) == borrows
    assert ("more than 64 rows" in output) == ("tilegym tune --model" in output) == leaves
    assert (" 0 tuned entries" in output) == (arch != 90)


def test_marks_the_experimental_kernels(capsys, monkeypatch):
    load_built_in_backends()
    monkeypatch.setattr(registry["rope"].implementations["triton"], "is_experimental", True)
    assert main(["info"]) == main(["info", "--markdown"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert ["rope", "fwd+bwd", "fwd+bwd*", "-", "fwd*", "yes"] in [line.split() for line in lines]
    assert "| `rope` | fwd+bwd | fwd+bwd* | - | fwd* | yes |" in lines
    assert "| `fmha_interface` | `attention` |" in lines


def test_the_page_of_ops_by_backend_is_current():
    page = Path(__file__).parents[2] / "docs" / "support.md"
    written = subprocess.run([sys.executable, "-m", "tilegym", "info", "--markdown"], capture_output=True, check=True)
    assert page.read_bytes() == written.stdout, f"run `{PAGE_COMMAND}`"


def test_on_macos_it_offers_no_extra_that_is_empty_there(capsys, monkeypatch):
    monkeypatch.setattr(info, "installed_versions", dict)
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    assert main(["info"]) == 0
    assert re.findall(r"Missing: ([\w-]+)", capsys.readouterr().out) == ["transformers"]


def test_with_nothing_but_torch_the_reference_serves_and_info_says_what_to_get():
    program = """
import importlib.metadata, shutil, sys, torch
sys.modules["cuda.tile"] = sys.modules["triton"] = sys.modules["transformers"] = None
def absent(name): raise importlib.metadata.PackageNotFoundError(name)
importlib.metadata.version, shutil.which = absent, lambda name: None
from tilegym import *
from tilegym.cli import main
print(ops.softmax(torch.ones(2)))
main(["info"])
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    for expected in ("0.5000", "pip install cuda-tile", "pip install '.[compiler]'", "pip install '.[transformers]'"):
        assert expected in output
