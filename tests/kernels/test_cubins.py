"""Every kernel, as its launcher calls it, compiles for each architecture and fits that GPU's shared memory.

The headline kernels also keep within their registers, on the cards where no benchmark would show a spill.
"""

import io
import itertools
import sys
from collections import Counter

import pytest
import torch
from elftools.elf.elffile import ELFFile

from tests.kernels.headline import HEADLINE
from tests.kernels.work import CORE, LENGTHS, WORK, each_build, each_first_length
from tilegym.configs.cutile import AttentionTile
from tilegym.configs.rules import Rule
from tilegym.kernels.cutile.launch import Kernel
from tilegym.testing.cards import OTHER_ARCHS
from tilegym.testing.cubins import collect_launches, spilled_bytes

# In KiB. From sm_90 on, a cubin's figure includes 1 KiB that the driver reserves.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 228, 100: 228, 120: 100}
USUAL_HEADLINES = [
    *itertools.product(("gemma2 prefill", "prefill with sinks", "train attention"), (86, 120)),
    *itertools.product(("one row", "16 rows", "large gemm"), (80, 89)),
    *itertools.product(("gemma2 prefill", "prefill with alibi"), (100,)),
]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def shared_kib(cubin):
    sections = ELFFile(io.BytesIO(cubin)).iter_sections()
    return max((section["sh_size"] for section in sections if section.name.startswith(".nv.shared")), default=0) / 1024


@each_build(SHARED_MEMORY, usual=[("large gemm", 90)])
def test_compiles_and_fits(work, target):
    if target < 90 and "fp8" in work:
        with collect_launches(target), pytest.raises(NotImplementedError, match="float8 needs Hopper"):
            WORK[work]()
        return
    with collect_launches(target) as launches:
        WORK[work]()
    sizes = [shared_kib(launch.compile()) for launch in launches]
    assert max(sizes) <= SHARED_MEMORY[target]
    if work == "large gemm":
        assert min(sizes) > 16  # the sizes are really being read


@pytest.mark.parametrize(
    ("work", "target"),
    [
        pytest.param(work, target, marks=() if (work, target) in USUAL_HEADLINES else pytest.mark.thorough)
        for target, work in itertools.product(OTHER_ARCHS, HEADLINE)
        if target >= 90 or "fp8" not in work
    ],
)
def test_a_headline_kernel_fits_and_does_not_spill(work, target):
    with collect_launches(target) as launches:
        HEADLINE[work]()
    assert launches
    for launch in launches:
        cubin = launch.compile()
        assert shared_kib(cubin) <= SHARED_MEMORY[target], launch.name
        assert spilled_bytes(cubin) == 0, launch.name


def test_that_a_spill_is_seen(monkeypatch):
    monkeypatch.setattr(Rule, "trial", lambda *_: AttentionTile(64, 32, 256, 256))
    with collect_launches(86) as launches:
        HEADLINE["gemma2 prefill"]()
    assert spilled_bytes(launches[0].compile()) > 0


def test_that_the_core_reaches_every_kernel():
    modules = [module for name, module in sys.modules.items() if name.startswith("tilegym.kernels.cutile.")]
    kernels = {name for module in modules for name, value in vars(module).items() if isinstance(value, Kernel)}
    with collect_launches(90) as launches:
        for work in CORE:
            WORK[work]()
    assert {launch.name for launch in launches} == kernels


@each_first_length
@pytest.mark.parametrize("work", LENGTHS)
def test_200_lengths_cost_at_most_4_compiles_per_kernel(work, first):
    with collect_launches(90) as launches:
        LENGTHS[work](first + 199)
        roles = Counter(launch.name for launch in launches)  # several ops, or passes of one, may share a kernel
        for length in range(first, first + 200):
            LENGTHS[work](length)
    compiles = Counter(launch.name for launch in launches)
    assert compiles
    assert all(count <= 4 * max(roles[name], 1) for name, count in compiles.items()), compiles
