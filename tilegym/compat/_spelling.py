"""Making a function over our ops answer to the dispatcher under NVIDIA's name for it."""

import functools
from collections.abc import Callable
from typing import Any, cast

from tilegym.backend.dispatcher import publish
from tilegym.backend.op import get_op
from tilegym.backend.selector import get_current_backend
from tilegym.backend.tracing import F


def spelling_of(*ops: str) -> Callable[[F], F]:
    """A backend has the decorated function if it has all of `ops`, or if a user registers one under this name.

    The function takes `backend=`. A user's gets the other arguments as they were given, when its backend is asked for.
    """

    def decorate(function: F) -> F:
        spelled = get_op(function.__name__)
        spelled.spells = tuple(map(get_op, ops))

        @functools.wraps(function)
        def call(*args: Any, backend: str | None = None, **kwargs: Any) -> Any:
            own = spelled.implementations.get(get_current_backend() if backend is None else backend)
            if own is not None and (backend is not None or own.refusal(args, kwargs) is None):
                return spelled(backend, args, kwargs)
            return function(*args, backend=backend, **kwargs)

        return cast(F, publish(spelled, call))

    return decorate
