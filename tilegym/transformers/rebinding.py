"""Our ops inside transformers' own `forward`, for one model and not the whole process.

Such a `forward` calls globals, such as `apply_rotary_pos_emb`. So we run its code with other globals, in which those
names are ours. A function that other code has replaced stays theirs.
"""

import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from tilegym._originals import Globals, function_in, globals_of, home_of, is_admitted, replaced_globals
from tilegym.backend.tracing import run_while_tracing

# By name. None means the stock function, run on our globals too, so that it calls our replacements.
Replacements = Mapping[str, object]

_groups: dict[tuple[str, str | None], Replacements] = {}
_built: dict[tuple[object, ...], tuple[str, Globals]] = {}
_forwards = types.ModuleType("forwards")  # torch.compile would read a dict once, and miss what is added as it traces


class FromStock:
    """A replacement that is made from the stock function."""

    def __init__(self, wrap: Callable[[Any], object]) -> None:
        self.wrap = wrap


def replace_globals(group: str, replacements: Replacements, modeling: str | None = None) -> None:
    """Say what `forward_on_our_globals` finds under these names, in one modeling module or in all."""
    _groups[group, modeling] = replacements


def forward_on_our_globals(kind: type[nn.Module], *groups: str) -> types.FunctionType:
    if is_dynamo_compiling():
        replaced_globals(kind)  # makes torch.compile start again if one changes
    return getattr(_forwards, _prepare(kind, *groups))


@run_while_tracing
def _prepare(kind: Any, *groups: str) -> str:
    forward = kind.forward
    key, found = (forward, *groups), globals_of(forward)
    if key not in _built or _built[key][1] is not found:
        name = "_".join((kind.__name__, *groups, str(id(forward))))
        setattr(_forwards, name, _rebuilt(forward, _namespace(name, forward, groups, found)))
        _built[key] = name, found
    return _built[key][0]


def with_globals(function: Any, replaced: Mapping[str, object]) -> types.FunctionType:
    """A copy of any function that finds these under some of its globals' names."""
    return _rebuilt(function, {**inspect.unwrap(function).__globals__, **replaced})


def _rebuilt(function: types.FunctionType, ours: dict[str, Any]) -> types.FunctionType:
    namespace, closure = ours, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:  # a decorator, which has it in its closure
        cells = (types.CellType(_rebuilt(inner, ours)) if c.cell_contents is inner else c for c in closure or ())
        namespace, closure = function.__globals__, tuple(cells)
    # torch.compile caches by code object, so the copy gets its own.
    copy = types.FunctionType(function.__code__.replace(), namespace, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _namespace(name: str, forward: Any, groups: tuple[str, ...], found: Globals) -> dict[str, Any]:
    """torch.compile finds a function's globals by importing them, so they have to be those of a real module."""
    modeling, name = home_of(inspect.unwrap(forward)), f"{__name__}_{name}"
    stock, ours = vars(sys.modules[modeling]), vars(sys.modules.setdefault(name, types.ModuleType(name)))
    if is_admitted(modeling):
        stock = {key: value for key, value in stock.items() if key in found.names or key.startswith("__")}
    values = stock | {key: value for key, value in ours.items() if key.startswith("__")}
    for group in groups:
        for key, replacement in _groups.get((group, modeling), _groups.get((group, None), {})).items():
            if key not in stock or key in found.replaced:
                continue
            if isinstance(replacement, FromStock):
                values[key] = replacement.wrap(stock[key])
            else:
                values[key] = replacement or _rebuilt(function_in(stock[key]), ours)
    ours.update(values)
    return ours
