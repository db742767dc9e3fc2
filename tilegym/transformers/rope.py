"""Our RoPE inside transformers' own attention `forward`, for one model and not the whole process.

That `forward` calls a global, `apply_rotary_pos_emb`. So we run its code with other globals, in which the name is ours.
"""

import functools
import sys
import types
from typing import Any

from torch import Tensor, nn

from tilegym import ops
from tilegym.backend.tracing import run_while_tracing
from tilegym.transformers.projections import with_joined_projections

_forwards: dict[type[nn.Module], types.FunctionType] = {}


def attention_with_our_rope(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    _prepare(type(module))
    own = with_joined_projections(module, args[0] if args else kwargs.get("hidden_states"))
    return _forwards[type(module)](own, *args, **kwargs)


def apply_rotary_pos_emb(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return ops.rope(q, k, cos, sin)


@run_while_tracing
def _prepare(attention: Any) -> None:
    if attention not in _forwards:
        _forwards[attention] = _rebuilt(attention.forward)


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


@functools.cache
def _namespace(modeling: str) -> dict[str, Any]:
    """torch.compile finds a function's globals by importing them, so they have to be those of a real module."""
    module = types.ModuleType(f"{__name__}_in_{modeling.replace('.', '_')}")
    vars(module).update({**vars(sys.modules[modeling]), **vars(module), "apply_rotary_pos_emb": apply_rotary_pos_emb})
    sys.modules[module.__name__] = module
    return vars(module)
