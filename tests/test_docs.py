"""The docs' Python examples run."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import dev_module

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
GUIDE = "docs/adding-a-kernel.md"


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if page != GUIDE and examples_in(page)])
def test_examples_run(page, request):
    program = "\n".join(examples_in(page))
    if "SmolLM2" in program:
        request.getfixturevalue("smol")
    if "import trl" in program:
        dev_module("trl")
    subprocess.run([sys.executable, "-c", program], check=True)


def test_following_the_guide_adds_a_kernel(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for folder in ("tilegym", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for example in examples_in(GUIDE):
        heading, code = example.split("\n", 1)
        with (tmp_path / heading.removeprefix("# ")).open("a", encoding="utf-8") as file:
            file.write(code)
    folders = [f"tests/{name}" for name in ("ops", "gradients", "stress", "kernels")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-m", "pytest", "-q", "-rp", "-k", "l2_norm", *folders]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert all(f"PASSED {folder}" in run.stdout for folder in folders)
