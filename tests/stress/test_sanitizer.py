import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import ON_GPU

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the sanitizer"),
    pytest.mark.xdist_group("sanitizer"),  # one at a time, as they all attach over the same ports
]

# These write TMA descriptors on the device, to memory of the driver's that the sanitizer takes for out of bounds. With
# no alignment to rely on, cuTile uses plain loads in their place, each of which is checked.
WRITE_DESCRIPTORS = "attention_varlen or ragged_bmm or group_gemm or expert_activation_backward"
RUNS = {
    "triton": ("triton", {}),
    "cutile": (f"cutile and not ({WRITE_DESCRIPTORS})", {}),
    "cutile without TMA": (f"cutile and ({WRITE_DESCRIPTORS})", {"CUDA_TILE_TESTING_DISABLE_DIV": "1"}),
}


def assert_finds_nothing(tool, *module, **variables):
    # cuda-bindings asks the driver for functions that may be newer than it, and each refusal would count as an error.
    sanitizer = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", "--error-exitcode", "1"]
    patience = ["--launch-timeout", "600"]  # a busy host needs more than the default 10 s to reach its first CUDA call
    own_bounds = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # so that each tensor is an allocation of its own
    run = subprocess.run(
        [*sanitizer, *patience, "--target-processes", "application-only", sys.executable, "-m", *module],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables | own_bounds,
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "0 errors" in run.stdout


@pytest.mark.skipif(not ON_GPU or torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper")
@pytest.mark.parametrize(("tool", "calls"), [("memcheck", "small_calls"), ("racecheck", "every_lane")])
def test_the_cuda_backend(tool, calls):
    assert_finds_nothing(tool, f"tests.cuda_backend.{calls}")


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("files", [["random_calls", "found_calls"], ["wild_indices"]], ids=lambda files: files[0])
def test_ragged_calls_and_wild_indices(files, run):
    chosen, variables = RUNS[run]
    paths = [f"tests/stress/test_{name}.py" for name in files]
    assert_finds_nothing("memcheck", "pytest", "-q", *paths, "-k", chosen, **variables)
