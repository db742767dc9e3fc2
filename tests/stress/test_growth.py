"""Long runs level off, and large inputs cost what the maths says."""

import gc
import random

import pytest
import torch

import tilegym
from tests.generation.helpers import generate_fast, prompt
from tests.helpers import cutile_only, under_test
from tilegym.bench.kernels import run_case
from tilegym.bench.models import load_model
from tilegym.bench.timer import device_us
from tilegym.cases.attention import attention
from tilegym.cases.moe import experts
from tilegym.kernels.cutile import compiling

pytestmark = [pytest.mark.large, pytest.mark.usefixtures("kernel_backend")]


@cutile_only
def test_a_thousand_answers(monkeypatch):
    compiles, compile_tile = [], compiling._compile.compile_tile
    monkeypatch.setattr(compiling._compile, "compile_tile", lambda *a, **k: compiles.append(1) or compile_tile(*a, **k))
    model, draw = tilegym.patch(load_model("Qwen2.5-0.5B", num_hidden_layers=2)), random.Random(0)
    halves = []
    for _ in range(2):
        held = []
        for _ in range(500):
            lengths = [draw.randint(2, 1500) for _ in range(draw.choice([1, draw.randint(1, 64)]))]
            generate_fast(model, **prompt(*lengths), max_new_tokens=draw.randint(2, 20), pad_token_id=0)
            held.append(torch.cuda.memory_allocated())
        halves.append((len(compiles), max(held), torch.cuda.memory_reserved()))
    first, second = halves
    assert second[0] == first[0] > 0
    assert second[1] <= 1.1 * first[1]
    assert second[2] <= 1.25 * first[2]


def time_and_memory(case):
    with torch.device("cuda"):
        inputs = case.make()
    incoming = [torch.randn_like(inputs[0])] * bool(case.trained)

    def run():
        run_case(case, lambda *args: case.call(*args, backend=under_test()), *incoming, *inputs)

    run()
    gc.collect()  # an earlier test's garbage would count towards the peak
    torch.cuda.reset_peak_memory_stats()
    took = min(device_us(run) for _ in range(3))
    return took, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


@pytest.mark.parametrize("trains", [False, True], ids=["forward", "training"])
@pytest.mark.parametrize(
    ("make", "trained", "small", "large", "power"),
    [
        (lambda n: attention("causal", 1, (28, 4), n, n, 128), (0, 1, 2), 16384, 131072, 2),
        (experts, (0, 1, 2, 3), 8192, 81920, 1),
    ],
    ids=["attention", "experts"],
)
def test_cost_follows_the_tokens(make, trained, small, large, power, trains):
    """The slack in time is for a GPU that slows as it heats, and that other tests may share."""
    cases = (make(n).in_training(*trained, traffic=3) if trains else make(n) for n in (small, large))
    (short, little), (long, much) = map(time_and_memory, cases)
    assert long <= 1.5 * short * (large / small) ** power
    assert much <= 1.05 * little * large / small
