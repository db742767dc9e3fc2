"""Replacing one module's `forward`, beneath accelerate's hooks and whatever other code wraps around it later."""

import types
from collections.abc import Callable
from typing import Any

from torch import nn

from tilegym._originals import code_digests, has_original_forward, is_checked
from tilegym._torch_internals import has_hooks
from tilegym.transformers import methods

Forward = Callable[..., Any]  # takes the module first

_REPLACEMENT = "_tilegym_forward"
_CHECKED_CODE = (
    "_tilegym_checked_code"  # digests of the code that the replacement stands in for, as it was at the self-check
)


class StandIn:
    """Takes a module's place as `self` for one call of its own `forward`, with some attributes replaced."""

    def __init__(self, module: nn.Module, **replaced: Any) -> None:
        self.original: Any = module
        for name, value in replaced.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


def swap(module: nn.Module, replacement: Forward) -> None:
    vars(module).update({_REPLACEMENT: replacement, _CHECKED_CODE: code_digests(type(module))})
    methods.attach(module, "forward", _forward, slot_of(module))


def restore(module: nn.Module) -> None:
    vars(module).pop(_REPLACEMENT, None)
    vars(module).pop(_CHECKED_CODE, None)
    slot = slot_of(module)
    if slot != "forward" and methods.is_ours(vars(module)[slot]):
        setattr(module, slot, types.MethodType(type(module).forward, module))
    methods.detach(module, slot)


def is_swapped(module: nn.Module) -> bool:
    return _REPLACEMENT in vars(module) and not _is_stock(module)


def replacement_of(module: nn.Module) -> Forward | None:
    return vars(module).get(_REPLACEMENT)


def is_bare(module: nn.Module) -> bool:
    """Whether calling it runs our replacement, with no wrapper and no hook around that."""
    state = vars(module)
    is_ours = _REPLACEMENT in state and methods.is_ours(state.get("forward"))
    return is_ours and has_checked_code(module) and not has_hooks(module)


def has_checked_code(module: nn.Module) -> bool:
    """Whether it was swapped, and its class still has the code that the self-check saw."""
    kind = type(module)
    return has_original_forward(kind) and is_checked(kind, getattr(module, _CHECKED_CODE, ""))


def is_foreign(module: nn.Module) -> bool:
    """Whether other code, such as Liger or tensor parallelism, has given this instance a `forward` of its own."""
    return not methods.is_ours(vars(module).get(slot_of(module))) and not _is_stock(module)


def obstacle(module: nn.Module) -> str | None:
    """Why nothing may stand in for this module's `forward`."""
    if not has_original_forward(type(module)):
        return f"{type(module).__name__}.forward is not transformers' own"
    if _REPLACEMENT in vars(module) and not has_checked_code(module):
        return f"the code of {type(module).__name__} has changed"
    return "other code has replaced its forward" if is_foreign(module) else None


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # Both are looked up per call: other code may have wrapped this function, or replaced the class's.
    replacement = getattr(module, _REPLACEMENT) if has_checked_code(module) else type(module).forward
    return replacement(module, *args, **kwargs)


def slot_of(module: nn.Module) -> str:
    """An accelerate hook takes `forward`, and calls what was there as `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _is_stock(module: nn.Module) -> bool:
    own = vars(module).get(slot_of(module))
    return own is None or getattr(own, "__func__", None) is type(module).forward
