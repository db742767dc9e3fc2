import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda_backend.helpers import on_hopper

pytestmark = [*on_hopper, pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")]


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(tool):
    # cuda-bindings asks the driver for functions that may be newer than it, and each refusal would count as an error.
    sanitizer = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", "--error-exitcode", "1"]
    run = subprocess.run(
        [*sanitizer, sys.executable, "-m", "tests.cuda_backend.small_calls"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},  # so that each tensor has bounds of its own
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "0 errors" in run.stdout
