import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import ON_GPU

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the sanitizer")]


def assert_finds_nothing(tool, *module):
    # cuda-bindings asks the driver for functions that may be newer than it, and each refusal would count as an error.
    sanitizer = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", "--error-exitcode", "1"]
    run = subprocess.run(
        [*sanitizer, "--target-processes", "application-only", sys.executable, "-m", *module],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # so that each tensor has bounds of its own
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "0 errors" in run.stdout


@pytest.mark.skipif(not ON_GPU or torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_cuda_backend(tool):
    assert_finds_nothing(tool, "tests.cuda_backend.small_calls")


@pytest.mark.parametrize("backend", ["cutile", "triton"])
@pytest.mark.parametrize("file", ["test_random_calls.py", "test_wild_indices.py"])
def test_ragged_calls_and_wild_indices(file, backend):
    assert_finds_nothing("memcheck", "pytest", "-q", f"tests/stress/{file}", "-k", backend)
