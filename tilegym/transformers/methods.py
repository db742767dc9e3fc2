"""Giving one module a method of its own, so that `del`, deepcopy, pickle and `nn.DataParallel` work as before.

A method that is bound to the module would make a reference cycle, which keeps a deleted model's weights until the next
full collection. And pickle would load it as the class's method. So ours is bound to an `_Owner` in the module's place.
It has to be a real method, or torch.compile would compile each layer anew.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

_REPLICATE = "_replicate_for_data_parallel"


class _Owner:
    """Refers to a module weakly, and stands for it as the `self` of its method `name`."""

    def __init__(self, module: nn.Module, name: str, run: Callable[..., Any]) -> None:
        self._kind: Any = type(module)
        self._name, self._run, self._state = name, run, vars(module)
        self._reference = weakref.ref(module, functools.partial(_unbind, self._state))

    def module(self) -> nn.Module:
        module = self._reference()
        # In `patch(load()).generate(...)` nothing holds the model but its method. Its `__dict__` then gets a new one.
        if module is None:
            module = self._rebuilt = object.__new__(self._kind)
            module.__dict__, self._reference = self._state, weakref.ref(module)
            _bind(module)
        return module

    def method(self) -> MethodType:
        return MethodType(_function(self._kind, self._name, self._run), self)

    def __getattr__(self, name: str) -> Any:
        """pickle saves a method as an attribute of its `self`."""
        if name.startswith("__"):
            raise AttributeError(name)
        return self.method() if name == self._name else getattr(self.module(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Owner, (self.module(), self._name, self._run)


class _Unbound(tuple[str, Callable[..., Any]]):
    """The `name` and `run` of a method that has no module at present."""


def attach(module: nn.Module, name: str, run: Callable[..., Any], slot: str | None = None) -> None:
    """`run` takes the module first. The method has the name and the signature of the class's `name`."""
    vars(module)[slot or name] = _Owner(module, name, run).method()
    vars(module)[_REPLICATE] = _Owner(module, _REPLICATE, _replicate).method()


def detach(module: nn.Module, slot: str) -> None:
    """Other code's method in that slot stays."""
    state = vars(module)
    if is_ours(state.get(slot)):
        del state[slot]
    if not any(is_ours(value) for name, value in state.items() if name != _REPLICATE):
        state.pop(_REPLICATE, None)


def is_ours(method: object) -> bool:
    """Also for its function alone, which accelerate binds to the module itself."""
    function = method.__func__ if isinstance(method, MethodType) else method
    return getattr(function, "__code__", None) is _CODE


@functools.cache
def _function(kind: Any, name: str, run: Callable[..., Any]) -> Callable[..., Any]:
    def function(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return run(self.module() if isinstance(self, _Owner) else self, *args, **kwargs)

    function.__name__ = name
    # `generate` and `Trainer` read from the signature what to pass.
    vars(function).update(__signature__=inspect.signature(getattr(kind, name, run)), unbound=_Unbound((name, run)))
    return function


def _unbind(state: dict[str, Any], _: object, method_type: Any = MethodType, owner_type: Any = _Owner) -> None:
    """When a module dies, its `__dict__` and its methods still refer to each other. This breaks that cycle.

    It may run as Python exits, when globals are gone; hence the defaults.
    """
    for slot, value in state.items():
        if isinstance(value, method_type) and isinstance(value.__self__, owner_type):
            state[slot] = value.unbound


def _bind(module: nn.Module) -> None:
    state = vars(module)
    for slot, value in state.items():
        if isinstance(value, _Unbound):
            state[slot] = _Owner(module, *value).method()


def _replicate(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies attributes shallowly, which would leave a replica on the original's weights."""
    replica = type(module)._replicate_for_data_parallel(module)
    vars(replica).update({slot: value.unbound for slot, value in vars(replica).items() if is_ours(value)})
    _bind(replica)
    return replica


_CODE = _function(nn.Module, _REPLICATE, _replicate).__code__
