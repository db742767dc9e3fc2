"""Every Triton kernel, as its launcher calls it, builds for NVIDIA and AMD and fits that GPU's shared memory."""

import sys
from collections import Counter

import pytest
import torch

from tests.kernels.work import ON_TRITON, each_build, each_first_length
from tilegym.kernels.triton.launch import Kernel
from tilegym.testing.triton_builds import collect_launches

pytestmark = [pytest.mark.kernel_backends("triton"), pytest.mark.usefixtures("kernel_backend")]

WORK, LENGTHS, CORE = ON_TRITON
SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "gfx942": 64}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@each_build(SHARED_KIB, WORK, usual=[("large gemm", target) for target in SHARED_KIB])
def test_builds_and_fits(work, target):
    with collect_launches(target) as launches:
        WORK[work]()
    sizes = [launch.compile().metadata.shared / 1024 for launch in launches]
    assert max(sizes) <= SHARED_KIB[target]
    if work == "large gemm":
        assert min(sizes) > 8  # the sizes are really being read


def test_that_the_core_reaches_every_kernel():
    modules = [module for name, module in sys.modules.items() if name.startswith("tilegym.kernels.triton.")]
    kernels = {name for module in modules for name, value in vars(module).items() if isinstance(value, Kernel)}
    with collect_launches("sm_90") as launches:
        for work in CORE:
            WORK[work]()
    assert {launch.name for launch in launches} == kernels


@each_first_length
@pytest.mark.parametrize("work", LENGTHS)
def test_200_lengths_cost_at_most_4_compiles_per_kernel(work, first):
    with collect_launches("sm_90") as launches:
        LENGTHS[work](first + 199)
        roles = Counter(launch.name for launch in launches)
        for length in range(first, first + 200):
            LENGTHS[work](length)
    compiles = Counter(launch.name for launch in launches)
    assert compiles
    assert all(count <= 4 * max(roles[name], 1) for name, count in compiles.items()), compiles
