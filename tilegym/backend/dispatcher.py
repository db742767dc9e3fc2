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

    Args:
        name: the op's name for `register_impl`.
        fallback_backend: is asked before `pytorch`.

    Returns:
        A decorator. The function's own body runs when no backend accepts the call.

    Raises:
        TypeError: a name is no str.
        ValueError: `name` is a built-in op.

    Example:
        >>> @tilegym.dispatch("double")
        ... def double(x):
        ...     return x + x
        >>> double(torch.ones(2))
        tensor([2., 2.])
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
    """Register the decorated function as a backend's implementation of an op. The last one wins.

    Args:
        name: the op.
        backend: any name but "auto". A new one makes a new backend.
        declines: returns why the function cannot serve a call, or None. Both take the op's checked arguments.

    Returns:
        A decorator, which returns the function as it is.

    Raises:
        TypeError: a name is no str.
        ValueError: the backend is "auto".

    Example:
        >>> @tilegym.register_impl("relu", "mine", declines=lambda x: "on the CPU only" if x.is_cuda else None)
        ... def relu(x):
        ...     return x.clamp(min=0)
        >>> ops.relu(torch.tensor([-1.0, 2.0]), backend="mine")
        tensor([0., 2.])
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
    """Whether `backend` implements the op `name`, even if it cannot run on this machine.

    Returns:
        False also for an unknown op or backend.

    Example:
        >>> tilegym.has_backend_impl("attention", "pytorch")
        True
    """
    return backend in get_available_backends_for_op(name)


def get_available_backends_for_op(name: str) -> list[str]:
    """The backends that implement the op `name`, even those that cannot run on this machine.

    Returns:
        Their names in order of registration, and none for an unknown op.

    Example:
        >>> "pytorch" in tilegym.get_available_backends_for_op("softmax")
        True
    """
    _load_all_backends()
    return list(registry[name].served_by()) if name in registry else []


def get_registry_info() -> dict[str, dict[str, str]]:
    """Where each op's implementations are.

    Returns:
        `{op: {backend: "module.function"}}`.

    Example:
        >>> tilegym.get_registry_info()["softmax"]["pytorch"]
        'tilegym.kernels.pytorch.softmax.softmax'
    """
    _load_all_backends()
    return {
        name: {backend: _describe(found) for backend, found in op.served_by().items()} for name, op in registry.items()
    }


def print_registry_info() -> None:
    """Print `get_registry_info()` as a table.

    Example:
        >>> tilegym.print_registry_info()
        op ... backend ... implementation...
    """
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
