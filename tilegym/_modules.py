"""Folders in which each file registers what it holds."""

import importlib
import pkgutil
import sys
from types import ModuleType


def import_all_in(package: str) -> list[ModuleType]:
    return [importlib.import_module(f"{package}.{x.name}") for x in pkgutil.iter_modules(sys.modules[package].__path__)]
