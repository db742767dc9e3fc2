"""The package's layout: a family has one name in every layer, and no import leads in a circle."""

import graphlib
from pathlib import Path

import pytest

from tests.helpers import dev_module
from tilegym import ops

ROOT = Path(__file__).parents[1]
MODULES = {getattr(ops, name).__module__.removeprefix("tilegym.ops._") for name in ops.__all__}
# A module named `<family>_<part>` belongs to that family.
FAMILIES = sorted(name for name in MODULES if not any(name.startswith(f"{other}_") for other in MODULES))

# The files that serve several families, by folder.
COMMON = {
    "tilegym/ops/_gradients": "",
    "tilegym/kernels/pytorch": "chunk_scan common slots",
    "tilegym/configs/cutile": "chunk_scan rows sums",
    "tilegym/configs/triton": "rows sums",
    "tilegym/cases": "case models of_model untuned",
    "tilegym/bench/peers": "copy registry",
    "tests/calls": "",
    "tests/kernels/work": "helpers",
    "docs/ops": "compat",
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_has_its_name_in_every_layer(family):
    paths = "tilegym/kernels/pytorch/{}.py tilegym/cases/{}.py tests/calls/{}.py tests/ops/test_{}.py docs/ops/{}.md"
    assert [path for path in paths.replace("{}", family).split() if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("folder", COMMON)
def test_a_file_is_named_for_its_family(folder):
    names = {path.stem for path in (ROOT / folder).glob("[a-z]*.*")}
    strays = {name for name in names if not any(f"{name}_".startswith(f"{family}_") for family in FAMILIES)}
    assert strays <= set(COMMON[folder].split())


def test_there_is_no_import_cycle():
    """Imports inside functions count too. A `CycleError` lists the modules of one."""
    graph = dev_module("grimp").build_graph("tilegym", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("tilegym.ops") < order.index("tilegym.compat")
