"""Backends of other packages. An entry point's name is the backend's, and loading it registers the implementations.

One is loaded only when it is named or listed, so no other call pays for its imports or suffers from its faults.
"""

import functools

from tilegym._versions import plug_ins
from tilegym.backend.op import load_built_in_backends, registry


def problem_of(backend: str) -> str | None:
    """Why a plug-in cannot run: it failed to load, or its module's `unavailable_reason()` says so."""
    loaded = _load(backend)
    if isinstance(loaded, BaseException):
        return _failure(backend, loaded)
    try:
        return getattr(loaded, "unavailable_reason", lambda: None)()
    except Exception as error:
        return _failure(backend, error)


@functools.cache
def _load(backend: str) -> object:
    """What a plug-in registered before it failed is taken back."""
    load_built_in_backends()
    before = {name: dict(op.implementations) for name, op in registry.items()}
    try:
        return plug_ins()[backend].load()
    except (Exception, SystemExit) as error:
        for name, op in registry.items():
            op.implementations = before.get(name, {})
            op.rank()
        return error


def _failure(backend: str, error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"its plug-in, {plug_ins()[backend].value}, failed: {type(error).__name__}: {first_line}"
