"""The names that a function's code uses: its attributes, globals, keyword arguments, rarer operators and numbers.

A few tokens cannot show a clamp that they do not reach, a rule for far positions, or dropout. But each of those needs a
name or a number. So we stand in for unfamiliar code only if it says nothing that the code which we know could not say.
"""

import dis
import inspect
import types
from collections.abc import Iterator
from typing import Any

from tilegym._originals import function_in, home_of

_JUDGED_APART = ("apply_rotary_pos_emb", "eager_attention_forward")  # so their words excuse nothing in their caller
_PLAIN_OPERATORS = ("+", "-", "*", "/", "[]")
_PLAIN_NUMBERS = range(-4, 5)  # dims, and what a few tokens show


def vocabulary_of(code: Any) -> set[str]:
    """Of a function, or of a class's `forward`; with the methods, functions and decorators that its module adds."""
    is_class, names = isinstance(code, type), set[str]()
    first = function_in(code.forward if is_class else code)
    if not isinstance(inner := inspect.unwrap(first), types.FunctionType):
        return {type(inner).__name__}
    home = home_of(inner)
    pending = list(_written_in(home, first))
    for function in pending:
        for name in set(_names_in(function.__code__)) - names:
            names.add(name)
            if name not in _JUDGED_APART:
                callee = getattr(code, name, None) if is_class else None
                callee = callee.fget if isinstance(callee, property) else callee
                pending += _written_in(home, function_in(callee or function.__globals__.get(name)))
    return names


def count_reads(kind: Any, variable: str) -> int:
    """How often a class's `forward` reads one of its arguments."""
    steps = dis.get_instructions(inspect.unwrap(kind.forward))
    # Newer Pythons fuse two steps into one, which has both their variables.
    reads = (step.argval for step in steps if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF")
    return sum((read if isinstance(read, tuple) else (read,)).count(variable) for read in reads)


def _written_in(module: str, function: Any) -> Iterator[types.FunctionType]:
    """It and what it decorates."""
    while callable(function):
        if isinstance(function, types.FunctionType) and home_of(function) == module:
            yield function
        function = getattr(function, "__wrapped__", None)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for step in dis.get_instructions(code):
        if step.opname == "COMPARE_OP":
            yield step.argval
        elif step.opname == "BINARY_OP" and step.argrepr not in _PLAIN_OPERATORS:
            yield step.argrepr
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        for value in constant if isinstance(constant, tuple) else (constant,):
            if isinstance(value, str) and value.isidentifier():  # a keyword, a key, or a name for `getattr`
                yield value
            elif isinstance(value, int | float) and value not in _PLAIN_NUMBERS:
                yield str(value)
