"""The names that a function's code uses: its attributes, globals, keyword arguments and comparisons.

A few tokens cannot show a clamp that they do not reach, a rule for far positions, or dropout. But each of those needs a
name. So we stand in for unfamiliar code only if it says nothing that the code which we know could not say.
"""

import dis
import inspect
import types
from collections.abc import Iterator
from typing import Any

from tilegym._originals import function_in, home_of


def vocabulary_of(code: Any) -> set[str]:
    """Of a function, or of a class's `forward`; with the functions of its module and the methods that it calls."""
    is_class, names = isinstance(code, type), set[str]()
    pending = [inspect.unwrap(function_in(code.forward if is_class else code))]
    if not isinstance(pending[0], types.FunctionType):
        return {type(pending[0]).__name__}
    home = home_of(pending[0])
    for function in pending:
        for name in set(_names_in(function.__code__)) - names:
            names.add(name)
            callee = getattr(code, name, None) if is_class else None
            callee = inspect.unwrap(function_in(callee or function.__globals__.get(name)))
            if isinstance(callee, types.FunctionType) and home_of(callee) == home:
                pending.append(callee)
    return names


def count_reads(kind: Any, variable: str) -> int:
    """How often a class's `forward` reads one of its arguments."""
    steps = dis.get_instructions(inspect.unwrap(kind.forward))
    # Newer Pythons fuse two steps into one, which has both their variables.
    reads = (step.argval for step in steps if "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF")
    return sum((read if isinstance(read, tuple) else (read,)).count(variable) for read in reads)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "COMPARE_OP")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        for value in constant if isinstance(constant, tuple) else (constant,):
            if isinstance(value, str) and value.isidentifier():  # a keyword, a key, or a name for `getattr`
                yield value
