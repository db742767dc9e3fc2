"""A shipped entry that no rule would use is dropped without a word, so a change to a rule has to be caught here."""

import ast
import dataclasses
import re

import pytest

from tilegym import _files as files
from tilegym._modules import import_all_in
from tilegym.backend.op import registry
from tilegym.backend.selector import BUILT_IN
from tilegym.configs import Gpu, tables
from tilegym.configs.rules import Rule, as_fields

SHIPPED = tables.SHIPPED


@pytest.mark.parametrize("name", [files.read(path, tables.Table).gpu for path in sorted(SHIPPED.glob("*.json"))])
def test_every_entry_is_used(name, monkeypatch):
    monkeypatch.setattr(tables, "SHIPPED", SHIPPED)
    tables.reload()
    modules = [*import_all_in("tilegym.configs.triton"), *import_all_in("tilegym.configs.cutile")]
    found = (x for module in modules for x in vars(module).values() if isinstance(x, Rule))
    rules = {f"{rule.backend}.{rule.default.__name__}": rule for rule in found}
    gpu = dataclasses.replace(Gpu.typical(90), name=name)
    for entry in files.read(SHIPPED / tables.file_name(name), tables.Table).entries:
        first = entry.key.split()[0]
        if entry.config is None:
            assert registry[first].declared.buckets
            assert set(entry.backends) <= set(BUILT_IN)
        else:
            arguments = map(ast.literal_eval, re.findall(r"=(\S+)", entry.key))
            assert as_fields(rules[first](gpu, *arguments)) == entry.config, entry.key


def test_each_architecture_with_a_table_names_one_that_ships(monkeypatch):
    monkeypatch.setattr(tables, "SHIPPED", SHIPPED)
    tables.reload()
    for arch, name in tables.SHIPPED_BY_ARCH.items():
        assert tables.entries_for("Another GPU", arch) == tables.entries_for(name) != {}
