"""Compiling cuTile kernels ahead of their first launch, and several at once.

cuTile holds one lock through a whole compile. Only its front end needs that: most of the time goes to tileiras, which
is another process. It has no public way to let go, so this is the one place that leans on its insides.
"""

import threading
from collections.abc import Callable
from typing import Any

import cuda.tile as ct
from cuda.tile import _compile
from cuda.tile._cext import default_tile_context
from cuda.tile.compilation import CallingConvention, KernelSignature

from tilegym.backend.launching import StartCompile

_this_thread = threading.local()
_run_tileiras = _compile.compile_cubin


class Variant(ct.kernel):
    """A `ct.kernel` whose launches find what was compiled ahead."""

    def __init__(self, function: Callable[..., None], **hints: int | None) -> None:
        super().__init__(function, **hints)
        self._compiled: dict[tuple[str, tuple[int, int]], Any] = {}

    def compile_ahead(self, start: StartCompile, arguments: tuple[Any, ...], capability: tuple[int, int]) -> None:
        signature = KernelSignature.from_kernel_args(self, arguments, CallingConvention.cutile_python_v3())
        if (signature.symbol, capability) not in self._compiled:
            start((self, signature.symbol, capability), lambda: self.compile_beside_others(signature, capability))

    def compile_beside_others(self, signature: KernelSignature, capability: tuple[int, int]) -> None:
        _this_thread.shares_lock = True
        try:
            self._compile(signature, default_tile_context, capability)
        finally:
            _this_thread.shares_lock = False

    def _compile(self, signature: KernelSignature, context: Any, capability: tuple[int, int] | None = None) -> Any:
        capability = capability or ct._cext.get_compute_capability()
        key = (signature.with_mangled_symbol(self._pyfunc.__name__).symbol, capability)
        if key not in self._compiled:
            self._compiled[key] = super()._compile(signature, context, capability)
        return self._compiled[key]


def _run_tileiras_unlocked(*args: Any, **kwargs: Any) -> Any:
    """The same for all but the threads that compile ahead."""
    if not getattr(_this_thread, "shares_lock", False):
        return _run_tileiras(*args, **kwargs)
    _compile._compiler_lock.release()
    try:
        return _run_tileiras(*args, **kwargs)
    finally:
        _compile._compiler_lock.acquire()


_compile.compile_cubin = _run_tileiras_unlocked
