import subprocess
import sys

from tests.calls import core
from tests.helpers import ON_GPU
from tilegym import ops
from tilegym.cli import main


def test_lists_backends_and_ops(capsys):
    assert main(["info"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["pytorch", "ready"] in lines
    assert ["cutile", "ready" if ON_GPU else "unavailable:"] in [line[:2] for line in lines]
    assert ["op", "cutile", "triton", "cuda", "pytorch"] in lines
    served_by_cuda = {"softmax", "cross_entropy", "attention"}
    assert all([op, "yes", "yes", "yes" if op in served_by_cuda else "-", "yes"] in lines for op in core.TRAINABLE)
    assert {line[0] for line in lines if line[1:2] == ["yes"]} == set(ops.__all__)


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
