"""Declaring ops, registering their implementations, and listing both."""

import functools
from collections.abc import Callable
from typing import Any

from tilegym._table import format_table
from tilegym._versions import plug_ins
from tilegym.backend.declaration import Buckets, Declaration
from tilegym.backend.implementation import REFERENCE, Declines, ForeignImplementation, Implementation
from tilegym.backend.op import Op, get_op, registry
from tilegym.backend.plans import planned
from tilegym.backend.selector import AUTO, BUILT_IN, load_built_in_backends, unavailable_reason
from tilegym.backend.tracing import F, Flattening, define_library_op
from tilegym.backend.training import Training


def dispatch(name: str, fallback_backend: str = REFERENCE) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function an op: a call goes, less its `backend=` keyword, to an implementation registered for `name`.

    `fallback_backend` is asked before `pytorch`. The function's own body runs when no backend accepts the call.
    """
    _check_name("name", name)
    _check_name("fallback_backend", fallback_backend)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        op = get_op(name)
        if op.declaration is not None or op.spells:
            raise ValueError(f"{name!r} is a built-in op; use register_impl to give it another backend")
        op.body, op.fallback_backend = Implementation(f"{function.__name__}()", function), fallback_backend
        op.rank()

        @functools.wraps(function)
        def wrapper(*args: Any, backend: str | None = None, **kwargs: Any) -> Any:
            return op(backend, args, kwargs)

        return publish(op, wrapper)

    return decorate


def built_in(
    op: Op,
    parameters: str,
    results: Callable[..., Any],
    *,
    training: Training | None = None,
    buckets: Buckets | None = None,
    returns_list: bool = False,
    records: Flattening | None = None,
) -> Callable[[F], F]:
    """Declare a built-in op. The decorated function is public: it checks its arguments, and calls `op` with them.

    Args:
        parameters: the `torch.library` schema of those arguments.
        results: allocates what a kernel would return for them.
        training: its autograd, if a kernel has its gradients.
        buckets: how tuning tables group its calls.
        records: how they become those of the schema, if some are records.
    """

    def decorate(function: F) -> F:
        defaults = {name: value for name, value in (function.__kwdefaults__ or {}).items() if name != "backend"}
        library_call = define_library_op(
            op.name, parameters, results, tuple(defaults), op.run, op.train, returns_list, records
        )
        op.declaration = Declaration(defaults, results, library_call, training, buckets)
        return publish(op, planned(function))

    return decorate


def register_impl(name: str, backend: str, *, declines: Declines | None = None) -> Callable[[F], F]:
    """Register the decorated function as `backend`'s implementation of the op `name`. The last one wins.

    It takes the op's checked arguments. So does `declines`, which returns why it cannot serve them, or None.
    """
    _check_name("name", name)
    _check_name("backend", backend)
    if backend == AUTO:
        raise ValueError(f"backend: {AUTO!r} is the choice between backends, and cannot be registered")

    def decorate(function: F) -> F:
        load_built_in_backends()  # now, or loading them later would replace this one
        op = get_op(name)
        if op.declaration is None:
            op.add(Implementation(backend, function, declines))
        else:
            op.add(ForeignImplementation(backend, function, declines, op.declaration.option_defaults))
        return function

    return decorate


def has_backend_impl(name: str, backend: str) -> bool:
    """Whether `backend` implements the op, even if it cannot run on this machine."""
    return backend in get_available_backends_for_op(name)


def get_available_backends_for_op(name: str) -> list[str]:
    """The backends that implement the op, in order of registration."""
    _load_all_backends()
    return list(registry[name].served_by()) if name in registry else []


def get_registry_info() -> dict[str, dict[str, str]]:
    """`{op: {backend: "module.function"}}`."""
    _load_all_backends()
    return {
        name: {backend: _describe(found) for backend, found in op.served_by().items()} for name, op in registry.items()
    }


def print_registry_info() -> None:
    """Print `get_registry_info()` as a table."""
    rows = [(name, *entry) for name, backends in get_registry_info().items() for entry in backends.items()]
    print(format_table(("op", "backend", "implementation"), rows))


def _load_all_backends() -> None:
    load_built_in_backends()
    for backend in plug_ins().keys() - BUILT_IN.keys():
        unavailable_reason(backend)


def publish(op: Op, function: F) -> F:
    function._tilegym_op_name = op.name  # type: ignore[attr-defined]
    op.function = function
    return function


def _describe(function: Callable[..., Any]) -> str:
    return f"{function.__module__}.{function.__name__}" if hasattr(function, "__name__") else repr(function)


def _check_name(argument: str, value: object) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{argument}: expected a str, got {type(value).__name__}")
