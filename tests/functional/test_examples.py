import runpy
import sys
from pathlib import Path

import pytest
import torch

import tilegym
from tests.helpers import DEVICE, under_test

GPT = str(Path(__file__).parents[2] / "examples" / "gpt.py")


@pytest.mark.usefixtures("training")
def test_the_gpt_learns_on_the_kernels_as_it_does_on_torch():
    example, text = runpy.run_path(GPT), torch.tensor(list(b"tile kernels, " * 20), device=DEVICE)

    def losses():
        torch.manual_seed(0)
        model = example["GPT"](1, 64, 16).to(DEVICE)
        found = example["train"](model, text, 10, 2)
        assert example["sample"](model, text[:4], 2).startswith("tile")
        return found

    with tilegym.record_calls() as calls:
        ours = losses()
    assert set(calls) == {
        (op, under_test()) for op in ("attention", "rms_norm", "layer_norm", "softmax", "cross_entropy")
    }
    with tilegym.use_backend("pytorch"):
        assert ours == pytest.approx(losses(), rel=2e-2 if text.is_cuda else 1e-4)
    assert ours[-1] < 0.7 * ours[0]


def test_the_gpt_runs_as_a_program(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [GPT, "--steps", "2", "--layers", "1", "--context", "8"])
    runpy.run_path(GPT, run_name="__main__")
    assert "step 1: loss 5." in capsys.readouterr().out
