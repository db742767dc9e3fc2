"""Our ops inside transformers' own `forward`, for one model and not the whole process.

Such a `forward` calls globals, such as `apply_rotary_pos_emb`. So we run its code with other globals, in which those
names are ours.
"""

import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from tilegym.backend.tracing import run_while_tracing

Globals = Mapping[str, Callable[..., Any] | None]  # None keeps a function, for the sake of the globals that it calls

_replaced: dict[str, Globals] = {}
_names: dict[type[nn.Module], str] = {}
_forwards = types.ModuleType("forwards")  # torch.compile would read a dict once, and miss what is added as it traces


def replace_globals(modeling: str, replacements: Globals) -> None:
    """Say what `forward_on_our_globals` finds under these names, for the classes of this module."""
    _replaced[modeling] = replacements


def forward_on_our_globals(kind: type[nn.Module]) -> types.FunctionType:
    return getattr(_forwards, _prepare(kind))


@run_while_tracing
def _prepare(kind: Any) -> str:
    if kind not in _names:
        name = f"{kind.__name__}_{id(kind)}"
        setattr(_forwards, name, _rebuilt(kind.forward))
        _names[kind] = name
    return _names[kind]


def _rebuilt(function: types.FunctionType) -> types.FunctionType:
    namespace, closure = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        namespace = _namespace(namespace["__name__"])
    else:  # a decorator, which holds the function in its closure
        closure = tuple(types.CellType(_rebuilt(inner)) if c.cell_contents is inner else c for c in closure or ())
    # torch.compile caches by code object, so the copy gets its own.
    copy = types.FunctionType(function.__code__.replace(), namespace, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _namespace(modeling: str) -> dict[str, Any]:
    """torch.compile finds a function's globals by importing them, so they have to be those of a real module."""
    name = f"{__name__}_in_{modeling.replace('.', '_')}"
    if name not in sys.modules:
        stock, sys.modules[name] = vars(sys.modules[modeling]), types.ModuleType(name)
        ours = vars(sys.modules[name])
        ours.update({**stock, **ours})
        for key, replacement in _replaced[modeling].items():
            if key in stock:
                ours[key] = replacement or _rebuilt(_function_in(stock[key]))
    return vars(sys.modules[name])


def _function_in(value: Any) -> types.FunctionType:
    """`kernels` turns a function that the Hub may replace into a module."""
    return inspect.getclosurevars(type(value).forward).nonlocals["func"] if isinstance(value, nn.Module) else value
