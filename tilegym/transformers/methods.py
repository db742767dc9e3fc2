"""Giving one module a method of its own, so that deepcopy, pickle, `del` and `nn.DataParallel` work as before.

A closure would tie a copy to the original's weights, and a real method would not pickle. Either would also make a
reference cycle, which keeps a deleted model's weights until the next full collection.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

_REPLICATE = "_replicate_for_data_parallel"


class Function:
    """Stands for the function `name` of a module's class. `run` takes the module first."""

    def __init__(self, run: Callable[..., Any], name: str, kind: type[nn.Module]) -> None:
        self.run, self.__name__, self.kind = run, name, kind

    def __call__(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self.run(module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` and `Trainer` read from it what to pass."""
        return inspect.signature(getattr(self.kind, self.__name__, self.run))

    def __eq__(self, other: object) -> bool:
        """accelerate unwraps a `forward` until it equals the method that it found, and then puts that back."""
        return isinstance(other, (Function, Method)) and other.run is self.run

    def __hash__(self) -> int:
        return hash(self.run)


class Method:
    """It refers to its module weakly. Its attributes are slots, which `functools.wraps` does not copy to a wrapper."""

    __slots__ = ("__weakref__", "_function", "_module", "_state", "_successor", "run")

    def __init__(self, module: nn.Module, run: Callable[..., Any], name: str) -> None:
        self._successor: nn.Module | None = None
        self.run, self._function, self._state = run, Function(run, name, type(module)), vars(module)
        self._module = weakref.ref(module, functools.partial(_unbind, self._state))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.__self__, *args, **kwargs)

    @property
    def __self__(self) -> nn.Module:
        module = self._module()
        if module is None:  # as in `patch(load()).generate(...)`, where nothing else holds the model
            module = self._successor = object.__new__(self._function.kind)
            module.__dict__, self._module = self._state, weakref.ref(module)
            _bind(module)
        return module

    @property
    def __func__(self) -> Function:
        """accelerate's mixed precision wraps this and binds it anew. Without it, that would make a closure."""
        return self._function

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(types.MethodType(self._function, self.__self__))

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (self.__self__, self.run, self._function.__name__)


def attach(module: nn.Module, name: str, run: Callable[..., Any], slot: str | None = None) -> None:
    vars(module)[slot or name] = Method(module, run, name)
    vars(module)[_REPLICATE] = Method(module, _replicate, _REPLICATE)


def detach(module: nn.Module, slot: str) -> None:
    """Other code's method in that slot stays."""
    state = vars(module)
    if is_ours(state.get(slot)):
        del state[slot]
    if not any(is_ours(value) for name, value in state.items() if name != _REPLICATE):
        state.pop(_REPLICATE, None)


def is_ours(method: object) -> bool:
    """accelerate may have bound its function anew."""
    return isinstance(method, Method) or (
        isinstance(method, types.MethodType) and isinstance(method.__func__, Function)
    )


def _unbind(state: dict[str, Any], _: object) -> None:
    """The module is gone. Its methods would hold its attributes, and those them."""
    state.update({slot: value.__func__ for slot, value in state.items() if isinstance(value, Method)})


def _bind(module: nn.Module) -> None:
    state = vars(module)
    functions = {slot: value for slot, value in state.items() if isinstance(value, Function)}
    state.update({slot: Method(module, function.run, function.__name__) for slot, function in functions.items()})


def _replicate(module: nn.Module) -> nn.Module:
    """`nn.DataParallel` copies attributes shallowly, which would leave a replica on the original's weights."""
    replica = type(module)._replicate_for_data_parallel(module)
    vars(replica).update({slot: value.__func__ for slot, value in vars(replica).items() if is_ours(value)})
    _bind(replica)
    return replica
