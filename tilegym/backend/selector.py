"""Which backends exist, which of them can run here, and which one the user chose."""

import contextlib
import importlib
import importlib.util
import os
import threading
from collections.abc import Iterator
from types import ModuleType

import torch

from tilegym._torch_internals import checkpoint_frame
from tilegym._versions import plug_ins
from tilegym.backend.implementation import REFERENCE
from tilegym.backend.plug_ins import problem_of
from tilegym.backend.tracing import run_while_tracing

AUTO = "auto"

# The order of "auto" where nothing was measured. Importing a module registers its implementations, and its
# `unavailable_reason()` says if they can run.
BUILT_IN = {name: f"tilegym.kernels.{name}" for name in ("cutile", "triton", "cuda", "tilecpp", REFERENCE)}
ONLY_BY_NAME = ("tilecpp",)  # it is about as fast as cuTile and needs nvcc, so neither "auto" nor a fallback takes it

_PACKAGES = {"cutile": "cuda-tile", "triton": "triton", "cuda": "cuda-core", "tilecpp": "cuda-core"}

_ENVIRONMENT_VARIABLES = ("TILEGYM_BACKEND", "CUTILE_TUTORIALS_BACKEND")

known_backends = dict.fromkeys(BUILT_IN)  # an ordered set, which registration extends
are_built_ins_loaded = False


class _ThreadChoice(threading.local):  # not a ContextVar, which breaks torch.compile(fullgraph=True)
    def __init__(self) -> None:
        self.backend: str | None = None


_thread = _ThreadChoice()
_process_backend = next(filter(None, (os.environ.get(name, "").strip() for name in _ENVIRONMENT_VARIABLES)), AUTO)


def environment_flag(variable: str) -> bool:
    """Read an on/off variable. A value that is neither is an error, never a silent "off"."""
    value = os.environ.get(variable, "").strip().lower()
    if value in ("1", "true", "yes", "on"):
        return True
    if value in ("", "0", "false", "no", "off"):
        return False
    raise ValueError(f"{variable}={value!r}: expected 1, true, yes, on, 0, false, no or off")


def load(backend: str) -> ModuleType | str:
    """Import a built-in backend. Returns its module, or why it cannot be imported."""
    try:
        return importlib.import_module(BUILT_IN[backend])
    except ImportError as error:
        return f"{error}; `pip install {_PACKAGES[backend]}` provides its language, on the systems that have it"


@run_while_tracing
def load_built_in_backends() -> None:
    global are_built_ins_loaded
    for backend in BUILT_IN:
        load(backend)
    are_built_ins_loaded = True


def is_known(backend: str) -> bool:
    return backend in known_backends or backend in plug_ins()


def all_backends() -> list[str]:
    return list(dict.fromkeys([*known_backends, *(name for name in plug_ins() if name != AUTO)]))


def check_known(backend: str) -> None:
    if backend != AUTO and not is_known(backend):
        named_by = [name for name in _ENVIRONMENT_VARIABLES if os.environ.get(name, "").strip() == backend]
        source = f" (from {named_by[0]})" if named_by else ""
        raise ValueError(f"unknown backend {backend!r}{source}; expected one of {[AUTO, *all_backends()]}")


def unavailable_reason(backend: str) -> str | None:
    """Why a known backend cannot run on this machine, or None if it can."""
    if backend not in BUILT_IN:
        if backend == AUTO or backend not in plug_ins():
            return None
        load_built_in_backends()  # first, or the plug-in's failure would take them back too
        return problem_of(backend)
    module = load(backend)
    return module if isinstance(module, str) else module.unavailable_reason()


def is_backend_available(backend: str) -> bool:
    """Whether `set_backend(backend)` would succeed.

    Returns:
        False also for an unknown name.

    Example:
        >>> tilegym.is_backend_available("pytorch"), tilegym.is_backend_available("abacus")
        (True, False)
    """
    return backend == AUTO or (is_known(backend) and unavailable_reason(backend) is None)


@run_while_tracing
def assert_backend_available(backend: str) -> None:
    """Make sure that `backend` can run on this machine.

    Raises:
        ValueError: it is unknown or cannot run here. The message says why.

    Example:
        >>> tilegym.backend.assert_backend_available("abacus")
        Traceback (most recent call last):
        ValueError: unknown backend 'abacus'; expected one of ['auto', ...]
    """
    check_known(backend)
    if reason := unavailable_reason(backend):
        raise ValueError(f"backend {backend!r} is not available: {reason}")


def get_available_backends() -> set[str]:
    """The backends that can run on this machine.

    Returns:
        Their names, without "auto".

    Example:
        >>> "pytorch" in tilegym.get_available_backends()
        True
    """
    return set(filter(is_backend_available, all_backends()))


def get_available_triton_backend() -> str:
    """Which Triton compiler is in use.

    Returns:
        "nvt" for its Tile IR backend, if that is installed and `ENABLE_TILE=1`; otherwise "oait".

    Example:
        >>> tilegym.backend.get_available_triton_backend() in ("nvt", "oait")
        True
    """
    wanted = os.environ.get("ENABLE_TILE") == "1" and importlib.util.find_spec("triton")
    return "nvt" if wanted and importlib.util.find_spec("triton.backends.tileir") else "oait"


def get_current_backend() -> str:
    """The backend that a call without `backend=` asks for in this thread.

    Returns:
        That of the innermost `use_backend`, or else of `set_backend` or `TILEGYM_BACKEND`, or else "auto".

    Example:
        >>> with tilegym.use_backend("pytorch"):
        ...     tilegym.get_current_backend()
        'pytorch'
    """
    return _thread.backend or _process_backend


def set_backend(backend: str) -> None:
    """Choose the backend for the whole process.

    Args:
        backend: "auto", or one of `get_available_backends()`.

    Raises:
        ValueError: it is unknown or cannot run here.

    Example:
        >>> tilegym.set_backend("pytorch")
        >>> tilegym.get_current_backend()
        'pytorch'
        >>> tilegym.set_backend("auto")
    """
    global _process_backend
    assert_backend_available(backend)
    _process_backend = backend


@contextlib.contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Choose the backend for this thread within a `with` block, backward passes included.

    Args:
        backend: "auto", or one of `get_available_backends()`.

    Raises:
        ValueError: it is unknown or cannot run here.

    Example:
        >>> with tilegym.use_backend("pytorch"):
        ...     ops.softmax(torch.zeros(2))
        tensor([0.5000, 0.5000])
    """
    assert_backend_available(backend)
    hold_for_recomputation()
    # Reentrant checkpoints run forward passes within backward, which on a GPU would be another thread's.
    matters = backend != _process_backend and not torch.compiler.is_compiling()
    with (
        chosen_backend(backend),
        torch.autograd.set_multithreading_enabled(False) if matters else contextlib.nullcontext(),
    ):
        yield


def hold_for_recomputation() -> None:
    """Within an activation checkpoint, make its second forward pass start on the backend that is current now.

    That pass has to save the same tensors as the first, and each backend saves different ones.
    """
    frame = None if torch.compiler.is_compiling() else checkpoint_frame()
    if frame is not None and not hasattr(frame, "_tilegym_held"):
        frame._tilegym_held = True
        frame.recompute_fn = chosen_backend(get_current_backend())(frame.recompute_fn)


@contextlib.contextmanager
def chosen_backend(backend: str) -> Iterator[None]:
    """`use_backend` without its checks, to go back to a backend that was current."""
    previous, _thread.backend = _thread.backend, backend
    try:
        yield
    finally:
        _thread.backend = previous
