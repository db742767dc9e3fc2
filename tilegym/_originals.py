"""Whether a function of torch or transformers is still the one that came with it.

Other libraries replace a class's `forward`, or a function in a module, at any time. We may stand in only for code that
we know, so each call asks anew.
"""

import dis
import functools
import hashlib
import inspect
import operator
import sys
import types
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from tilegym.backend.tracing import run_while_tracing

_TRUSTED_PACKAGES = ("transformers.", "kernels.", "torch.nn.", "torch.utils.")
_MASKS, _MODELS = "transformers.masking_utils", "transformers.modeling_utils"

_admitted: set[str] = set()


class Globals:
    """The module-level names that a function reads, itself or through the functions that it calls in its module.

    `replaced` has the names in its own code that lead to a function from other code. `digests` stand for the code of
    all the others, and its own.
    """

    def __init__(self, function: Any) -> None:
        self._namespaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[object] = []
        self._verdicts: dict[tuple[str, str], bool] = {}  # whether each function is original, by its module and name
        self.digests: list[str] = []
        self.replaced = self._visit(function)

    @property
    def functions(self) -> tuple[tuple[str, str], ...]:
        return tuple(self._verdicts)

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self._names)

    def value_of(self, name: str) -> object:
        return self._values[self._names.index(name)] if name in self._names else None

    def is_current(self) -> bool:
        return all(map(operator.is_, map(dict.get, self._namespaces, self._names), self._values))

    def _visit(self, function: Any) -> tuple[str, ...]:
        function = inspect.unwrap(function)
        if not isinstance(function, types.FunctionType) or (module := home_of(function)) not in sys.modules:
            return ()
        namespace = function.__globals__
        self.digests.append(hashlib.blake2b(_text_of(function.__code__).encode(), digest_size=8).hexdigest())
        names = [name for name in dict.fromkeys(_names_in(function.__code__)) if name in namespace]
        self._namespaces += [namespace] * len(names)
        self._names += names
        self._values += map(namespace.get, names)
        return tuple(name for name in names if not self._leads_to_originals(module, name, namespace[name]))

    def _leads_to_originals(self, module: str, name: str, value: Any) -> bool:
        if not callable(value) or isinstance(value, type):
            return True
        if (module, name) not in self._verdicts:
            callee = function_in(value)
            inner = inspect.unwrap(callee)
            is_standard = home_of(callee).partition(".")[0] in sys.stdlib_module_names and inner is callee
            is_original = getattr(inner, "__name__", None) == name and (is_standard or _is_original(callee, (module,)))
            self._verdicts[module, name] = is_original  # before the visit, which may come back here
            if is_original and home_of(inner) in (module, _MASKS):
                self._verdicts[module, name] = not self._visit(callee)
        return self._verdicts[module, name]


_globals_by_function: dict[object, Globals] = {}


def globals_of(function: Any) -> Globals:
    """The same object is returned until one of those names is bound anew."""
    known = _globals_by_function.get(function)
    if known is None or not known.is_current():
        known = _globals_by_function[function] = Globals(function)
    return known


def admit_module(name: str) -> None:
    """From now on, a model that is written in this module is as original there as transformers' are in theirs."""
    if not name.startswith(_TRUSTED_PACKAGES) and name not in _admitted:
        _admitted.add(name)
        _globals_by_function.clear()
        _is_method_of.cache_clear()


def is_admitted(name: str) -> bool:
    """Such a module may be a script or a notebook, whose globals hold models and data that we must not keep alive."""
    return name in _admitted


def recompile_if_replaced(function: Any) -> None:
    """torch.compile guards only what it sees used, and the checks here are not traced."""
    if function is not None and is_dynamo_compiling():
        id(function)


def has_original_forward(kind: Any) -> bool:
    return is_original_method(kind, "forward") if is_dynamo_compiling() else _is_method_of(kind, kind.forward)


def code_digests(*kinds: Any) -> str:
    """For `is_checked`. It is text, so that it can be pickled with a model."""
    return " ".join(sorted({digest for kind in kinds for digest in globals_of(kind.forward).digests}))


@run_while_tracing
def is_checked(kind: Any, digests: str) -> bool:
    """Whether this class's `forward`, and what it calls of transformers', is still the code of those digests."""
    return all(map(digests.__contains__, globals_of(kind.forward).digests))


def is_original_method(kind: Any, name: str) -> bool:
    recompile_if_replaced(getattr(kind, name))
    return _is_original_method(kind, name)


def replaced_globals(kind: Any) -> tuple[str, ...]:
    """The module-level functions that this class's `forward` calls, and that lead to other code."""
    if is_dynamo_compiling():
        for module, name in _functions_called(kind):
            recompile_if_replaced(getattr(sys.modules[module], name))
    return _replaced_globals(kind)


def is_wholly_original(function: Any) -> bool:
    """For a function that all models share."""
    return _is_original(function, ()) and not globals_of(function).replaced


def function_in(value: Any) -> Any:
    """`kernels` turns a function that the Hub may replace into a module."""
    is_wrapped = isinstance(value, nn.Module) and home_of(type(value).forward).startswith(_TRUSTED_PACKAGES)
    return inspect.getclosurevars(type(value).forward).nonlocals.get("func", value) if is_wrapped else value


def home_of(function: Any) -> str:
    """The module in which it was written. `functools.wraps` would make `__module__` lie."""
    return getattr(function, "__globals__", {}).get("__name__", type(function).__module__)


@run_while_tracing
def _is_original_method(kind: Any, name: str) -> bool:
    return _is_method_of(kind, getattr(kind, name))


@functools.lru_cache(1024)
def _is_method_of(kind: type, method: Any) -> bool:
    homes = tuple(base.__module__ for base in kind.__mro__)
    own = tuple(home for home in homes if home.startswith("transformers.models."))  # a subclass is not their code
    return _is_original(method, own or homes) and (_MODELS in homes or not _overrides_a_helper(kind, method))


def _overrides_a_helper(kind: type, method: Any) -> bool:
    """Whether a layer's subclass has its own version of a method that this one calls, such as a norm's `_norm`."""
    inner = inspect.unwrap(method)
    author = next((base for base in kind.__mro__ if any(x is method for x in vars(base).values())), kind)
    called = inner.__code__.co_names if isinstance(inner, types.FunctionType) else ()
    helpers = (name for name in called if isinstance(vars(author).get(name), types.FunctionType))
    return any(getattr(kind, name) is not getattr(author, name) for name in helpers)


@run_while_tracing
def _functions_called(kind: Any) -> tuple[tuple[str, str], ...]:
    return globals_of(kind.forward).functions


@run_while_tracing
def _replaced_globals(kind: Any) -> tuple[str, ...]:
    return globals_of(kind.forward).replaced


def _is_original(function: Any, own_modules: tuple[str, ...]) -> bool:
    """It and all that it decorates are torch's or transformers', and not from another model's file."""
    home, inner = home_of(function), getattr(function, "__wrapped__", None)
    is_trusted = home.startswith(_TRUSTED_PACKAGES) or (home in _admitted and home in own_modules)
    if inner is not None:
        return (is_trusted or hasattr(function, "cache_info")) and _is_original(inner, own_modules)
    return is_trusted and (home in own_modules or not home.startswith("transformers.models."))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _text_of(value: object) -> str:
    """What a code object does, and not where it was written."""
    if isinstance(value, types.CodeType):
        return repr((value.co_code, value.co_names, *map(_text_of, value.co_consts)))
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)
