"""Every public name has a complete docstring, a place in the API reference, and an example that runs."""

import doctest
import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tilegym
from tilegym import compat, ops

ROOT = Path(__file__).parents[1]
PARTS = "backend cli logger nn nn.functional ops testing transformers"
MODULES = ["tilegym", *(f"tilegym.{part}" for part in PARTS.split())]
# Their `__all__` lists NVIDIA's spellings, or only passes a name on to our own code.
OTHER_MODULES = ("tilegym.compat", "tilegym.kernels.", "tilegym.bench.peers", "tilegym.testing.language")
# docs/ops.md describes these once for all ops.
SHARED_ARGUMENTS = {"backend", "variant", "alias"}


def public_names():
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            if not inspect.ismodule(value) and not value.__module__.startswith("tilegym.compat"):
                found.setdefault(value, f"{module.__name__}.{name}")
    return {name: value for value, name in found.items()}


PUBLIC = public_names()
each_name = pytest.mark.parametrize("name", PUBLIC)


def test_no_list_of_public_names_is_overlooked():
    paths = (path for path in ROOT.glob("tilegym/**/*.py") if re.search("^__all__", path.read_text("utf-8"), re.M))
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for path in paths}
    assert {module for module in modules if not module.startswith(OTHER_MODULES)} == set(MODULES)


@each_name
def test_the_docstring_is_complete(name):
    value, text = PUBLIC[name], inspect.getdoc(PUBLIC[name]) or ""
    is_op = name.startswith(("tilegym.ops.", "tilegym.nn.functional."))
    sections = ["Args", "Returns", "Raises", "Example"] if is_op else ["Example"]
    if not (inspect.isclass(value) and issubclass(value, Exception)):
        signature, prose = inspect.signature(value), text.partition("\nExample:")[0]
        arguments = signature.parameters.keys() - (SHARED_ARGUMENTS if is_op else set())
        assert [argument for argument in arguments if not re.search(rf"\b{argument}\b", prose)] == []
        is_context = inspect.isgeneratorfunction(inspect.unwrap(value))
        if not (inspect.isclass(value) or is_context or signature.return_annotation is None):
            sections.append("Returns")
    assert [section for section in sections if f"\n{section}:\n" not in text] == []


def test_the_reference_lists_each_name_once():
    pages = "".join(path.read_text("utf-8") for path in ROOT.glob("docs/**/*.md"))
    listed = re.findall(r"^- \[`(tilegym\.[\w.]+)`\]\([./]*(tilegym/.*\.py)\)$", pages, re.M)
    sources = {name: Path(inspect.getfile(inspect.unwrap(value))) for name, value in PUBLIC.items()}
    assert sorted(listed) == sorted((name, path.relative_to(ROOT).as_posix()) for name, path in sources.items())


@pytest.mark.parametrize("name", compat.__all__)
def test_a_spelling_says_what_it_is(name):
    assert getattr(compat, name).__doc__


def test_the_examples_run():
    """On the CPU, and in a process of their own, as some register a backend or set the log level."""
    command, environment = [sys.executable, "-m", "tests.test_docstrings"], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def run_examples():
    runner, parser = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS), doctest.DocTestParser()
    for name, value in PUBLIC.items():
        torch.manual_seed(0)
        names = {"torch": torch, "tilegym": tilegym, "ops": ops, "__name__": "__main__"}
        result = runner.run(parser.get_doctest(inspect.getdoc(value), names, name, name, 0))
        assert result.attempted, f"{name} has no example"
    return runner.failures


if __name__ == "__main__":
    sys.exit(bool(run_examples()))
