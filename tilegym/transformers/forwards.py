"""Replacing one module's `forward` so that deepcopy, pickle, torch.compile and accelerate's hooks keep working.

The replacement is an object that acts as a method. A closure would tie a copy to the original's weights, and a real
method would not pickle.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import nn

Forward = Callable[..., Any]  # takes the module first

_REPLACEMENT = "_tilegym_forward"


class StandIn:
    """Takes a module's place as `self` for one call of its own `forward`, with some attributes replaced."""

    def __init__(self, module: nn.Module, **replaced: Any) -> None:
        self.original: Any = module
        for name, value in replaced.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


class _Method:
    """Its two extras are properties, so that a wrapper which copies its `__dict__` does not pass for it."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _forward(self._module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` and `Trainer` read from it what to pass."""
        return inspect.signature(types.MethodType(type(self._module).forward, self._module))

    @property
    def __func__(self) -> Forward:
        """accelerate's mixed precision wraps this and binds it anew. Without it, that would make a closure."""
        function = functools.partial(_forward)
        vars(function)["__signature__"] = inspect.signature(type(self._module).forward)
        return function


def swap(module: nn.Module, replacement: Forward) -> None:
    vars(module)[_REPLACEMENT] = replacement
    setattr(module, _slot(module), _Method(module))
    vars(module)["_replicate_for_data_parallel"] = functools.partial(_replicate, module)


def restore(module: nn.Module) -> None:
    vars(module).pop(_REPLACEMENT, None)
    vars(module).pop("_replicate_for_data_parallel", None)
    slot = _slot(module)
    if _is_ours(vars(module).get(slot)):
        if slot == "forward":
            del module.forward
        else:
            setattr(module, slot, types.MethodType(type(module).forward, module))


def is_swapped(module: nn.Module) -> bool:
    return _REPLACEMENT in vars(module) and not _is_stock(module)


def replacement_of(module: nn.Module) -> Forward | None:
    return vars(module).get(_REPLACEMENT)


def is_ours_alone(module: nn.Module) -> bool:
    """Whether its `forward` is our replacement, with nothing around it."""
    return _REPLACEMENT in vars(module) and _is_ours(vars(module).get("forward"))


def is_foreign(module: nn.Module) -> bool:
    """Whether other code, such as Liger or tensor parallelism, has given this instance a `forward` of its own."""
    return not _is_ours(getattr(module, _slot(module))) and not _is_stock(module)


def is_transformers_own(function: Any) -> bool:
    """Whether it and all that it decorates were written there, but for the wrappers of `no_grad` and `kernels`."""
    if function is None:
        return True
    home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
    return home.startswith(("transformers.", "kernels.", "torch.utils._contextlib")) and is_transformers_own(
        getattr(function, "__wrapped__", None)
    )


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # Looked up per call, so that `restore` works even after other code has wrapped this function.
    return getattr(module, _REPLACEMENT, type(module).forward)(module, *args, **kwargs)


def _replicate(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies attributes shallowly, which would leave a replica on the original's weights."""
    replica = type(module)._replicate_for_data_parallel(module)
    if _is_ours(vars(module).get(_slot(module))):
        swap(replica, vars(module)[_REPLACEMENT])
    return replica


def _slot(module: nn.Module) -> str:
    """An accelerate hook takes `forward`, and calls what was there as `_old_forward`."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _is_stock(module: nn.Module) -> bool:
    return getattr(getattr(module, _slot(module)), "__func__", None) is type(module).forward


def _is_ours(forward: object) -> bool:
    if isinstance(forward, types.MethodType):  # as accelerate leaves it
        return isinstance(forward.__func__, functools.partial) and forward.__func__.func is _forward
    return isinstance(forward, _Method)
