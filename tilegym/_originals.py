"""Whether a function of torch or transformers is still the one that came with it.

Other libraries replace a class's `forward`, or a function in a module, at any time. We may stand in only for code that
we know, so each call asks anew.
"""

import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_dynamo_compiling

from tilegym.backend.tracing import run_while_tracing

_KNOWN = ("transformers.", "kernels.", "torch.nn.", "torch.utils.")
_MASKS = "transformers.masking_utils"


class Globals(NamedTuple):
    """The functions that one function finds by name, itself or through others of its module."""

    found: tuple[tuple[str, str, object], ...]  # each one's module, name and value
    replaced: tuple[str, ...]  # the names in its own code that lead to other code


_globals_by_function: dict[object, Globals] = {}


def has_original_forward(kind: Any) -> bool:
    return is_original_method(kind, "forward")


def is_original_method(kind: Any, name: str) -> bool:
    if is_dynamo_compiling():
        id(getattr(kind, name))  # makes torch.compile start again if this changes
    return _is_original_method(kind, name)


def replaced_globals(kind: Any) -> tuple[str, ...]:
    """The module-level functions that this class's `forward` calls, and that lead to other code."""
    if is_dynamo_compiling():
        for module, name in _places(kind):
            id(getattr(sys.modules[module], name))
    return _replaced_globals(kind)


def is_wholly_original(function: Any) -> bool:
    """For a function that all models share."""
    return _is_original(function, ()) and not globals_of(function).replaced


def globals_of(function: Any) -> Globals:
    """It is the same object for as long as none of them changes."""
    known = _globals_by_function.get(function)
    if known is None or any(getattr(sys.modules[module], name, None) is not x for module, name, x in known.found):
        found: dict[tuple[str, str], object] = {}
        replaced = _replaced_in(function, found, {})
        known = _globals_by_function[function] = Globals(tuple((*key, x) for key, x in found.items()), replaced)
    return known


def function_in(value: Any) -> Any:
    """`kernels` turns a function that the Hub may replace into a module."""
    is_wrapped = isinstance(value, nn.Module) and type(value).__module__.startswith(_KNOWN)
    return inspect.getclosurevars(type(value).forward).nonlocals.get("func", value) if is_wrapped else value


def home_of(function: Any) -> str:
    """Where it was written. `functools.wraps` would make `__module__` lie."""
    return getattr(function, "__globals__", {}).get("__name__", type(function).__module__)


@run_while_tracing
def _is_original_method(kind: Any, name: str) -> bool:
    return _is_method_of(kind, getattr(kind, name))


@functools.lru_cache(1024)
def _is_method_of(kind: type, method: Any) -> bool:
    return _is_original(method, tuple(base.__module__ for base in kind.__mro__))


@run_while_tracing
def _places(kind: Any) -> tuple[tuple[str, str], ...]:
    return tuple((module, name) for module, name, _ in globals_of(kind.forward).found)


@run_while_tracing
def _replaced_globals(kind: Any) -> tuple[str, ...]:
    return globals_of(kind.forward).replaced


def _is_original(function: Any, homes: tuple[str, ...]) -> bool:
    """It and all that it decorates are torch's or transformers', and not from another model's file."""
    home, inner = home_of(function), getattr(function, "__wrapped__", None)
    if inner is not None:
        return (home.startswith(_KNOWN) or hasattr(function, "cache_info")) and _is_original(inner, homes)
    return home.startswith(_KNOWN) and (home in homes or not home.startswith("transformers.models."))


def _replaced_in(function: Any, found: dict[tuple[str, str], object], sound: dict[object, bool]) -> tuple[str, ...]:
    function = inspect.unwrap(function)
    if not isinstance(function, types.FunctionType) or (home := home_of(function)) not in sys.modules:
        return ()
    replaced = []
    for name in dict.fromkeys(_names_in(function.__code__)):
        value = getattr(sys.modules[home], name) if name in vars(sys.modules[home]) else None
        if not callable(value) or isinstance(value, type) or _is_standard(value, name):
            continue
        found[home, name], callee = value, function_in(value)
        if id(callee) not in sound:
            sound[id(callee)] = _is_original(callee, (home,))
            if sound[id(callee)] and home_of(inspect.unwrap(callee)) in (home, _MASKS):
                sound[id(callee)] = not _replaced_in(callee, found, sound)
        if not sound[id(callee)]:
            replaced.append(name)
    return tuple(replaced)


def _is_standard(value: Any, name: str) -> bool:
    """Whether it was imported from the standard library."""
    package = home_of(value).partition(".")[0]
    return (
        package in sys.stdlib_module_names
        and getattr(value, "__name__", None) == name
        and not hasattr(value, "__wrapped__")
    )


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
