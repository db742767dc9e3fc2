"""The docs' Python examples run."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/backends.md", "docs/generation.md", "docs/models.md", "docs/training.md"]
)
def test_examples_run(page, request):
    program = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL))
    if "SmolLM2" in program:
        request.getfixturevalue("smol")
    assert program
    subprocess.run([sys.executable, "-c", program], check=True)
