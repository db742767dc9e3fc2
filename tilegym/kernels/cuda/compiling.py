"""From a `.cu` file to a cubin, through NVRTC and a cache on disk."""

import functools
import hashlib
import importlib
import io
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilegym._cache import cache_folder, write_atomically
from tilegym.logger import warn_once

Macros = tuple[tuple[str, object], ...]

SOURCES = Path(__file__).parent
# sm_90a has what only Hopper has. What comes from NVRTC's own cache has no log.
_OPTIONS = {"arch": "sm_90a", "std": "c++17", "ptxas_options": "-v", "no_cache": True}
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_importing = threading.Lock()


@functools.cache
def cuda_core() -> Any:
    """It rearranges its own modules as it loads, so a second thread could find it half made."""
    with _importing:
        return importlib.import_module("cuda.core")


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def build(file: str, macros: Macros) -> tuple[bytes, str]:
    """The cubin, and what the compiler has to say of its registers and its pipelining."""
    core, path, log = cuda_core(), SOURCES / file, io.StringIO()
    defined = [(name, str(value)) for name, value in macros]
    # Headers are sought beside the program's name. With no folder in it, that would be the current one.
    options = core.ProgramOptions(name=str(path), define_macro=defined, **_OPTIONS)
    cubin = core.Program(path.read_text(), "c++", options).compile("cubin", logs=log)
    return bytes(cubin.code), log.getvalue()


def cached_cubin(file: str, macros: Macros) -> bytes:
    headers = [path.read_bytes() for path in sorted(SOURCES.glob("*.cuh"))]
    key = repr(((SOURCES / file).read_bytes(), headers, macros, _OPTIONS, nvrtc_version()))
    return from_cache(Path(file).stem, key, lambda: build(file, macros)[0])


def from_cache(name: str, key: str, make: Callable[[], bytes]) -> bytes:
    """A file in the cache is a checksum and then the cubin, because the driver may run a damaged one."""
    path = cache_folder() / "cubins" / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.bin"
    try:
        stored = path.read_bytes()
    except OSError:
        pass  # writing it will show whether there is more to that than a miss
    else:
        if stored[:_CHECKSUM_BYTES] == hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest():
            return stored[_CHECKSUM_BYTES:]
        _warn_of(path.parent)
    cubin = make()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(cubin).digest() + cubin)
    except OSError:
        _warn_of(path.parent)
    return cubin


def _warn_of(folder: Path) -> None:
    warn_once(f"the kernel cache {folder} is damaged or cannot be written; kernels that it lacks are compiled again")
