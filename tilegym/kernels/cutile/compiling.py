"""Compiling cuTile kernels ahead of their first launch: several at once, and each for any length of input.

cuTile holds one lock through a whole compile. Only its front end needs that: most of the time goes to tileiras, which
is another process. It has no public way to release the lock.

Only this file uses cuTile's private names. `tests/test_internals.py` says which of them a new release has moved.
"""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import cuda.tile as ct
from cuda.tile import _compile
from cuda.tile._cext import default_tile_context
from cuda.tile.compilation import ArrayConstraint, CallingConvention, KernelSignature, TupleConstraint

from tilegym.backend.launching import StartCompile, state

Capability = tuple[int, int]

_this_thread = threading.local()
_run_tileiras = _compile.compile_cubin


class Variant(ct.kernel):
    """A `ct.kernel` whose launches find what was compiled ahead."""

    takes_any_length = False

    def __init__(self, function: Callable[..., None], **hints: int | None) -> None:
        super().__init__(function, **hints)
        self._compiled_ahead: dict[tuple[str, Capability], Any] = {}

    def compile_ahead(self, start: StartCompile, arguments: tuple[Any, ...], capability: Capability) -> None:
        signature = KernelSignature.from_kernel_args(self, arguments, CallingConvention.cutile_python_v3())
        if (key := (self.for_any_length(signature).symbol, capability)) not in self._compiled_ahead:
            start((self, key), lambda: self.compile_beside_others(signature, capability))

    def compile_beside_others(self, signature: KernelSignature, capability: Capability) -> None:
        general = self.for_any_length(signature)
        _this_thread.shares_lock = True
        try:
            self._compiled_ahead[general.symbol, capability] = super()._compile(
                general, default_tile_context, capability
            )
        finally:
            _this_thread.shares_lock = False

    def for_any_length(self, signature: KernelSignature) -> KernelSignature:
        parameters = list(map(_for_any_length, signature.parameters))
        return KernelSignature(parameters, signature.calling_convention).with_mangled_symbol(self._pyfunc.__name__)

    def _compile(self, signature: KernelSignature, context: Any, capability: Capability | None = None) -> Any:
        general = self.for_any_length(signature)
        key = (general.symbol, capability or ct._cext.get_compute_capability())
        if self.takes_any_length and key not in self._compiled_ahead:
            self._compiled_ahead[key] = super()._compile(general, context, capability)
        ahead = self._compiled_ahead.get(key)
        return ahead or super()._compile(general if state.for_any_length else signature, context, capability)


class AnyLengthVariant(Variant):
    """It is always compiled as it would be ahead."""

    takes_any_length = True


def load_driver() -> None:
    """Raises if there is none, or it is too old."""
    ct._cext.get_driver_version()


class AlignedTableVariant(Variant):
    """Its int32 matrices keep their alignment when it is compiled ahead, as it reads them by TMA."""

    def for_any_length(self, signature: KernelSignature) -> KernelSignature:
        parameters = [
            dataclasses.replace(x, shape_constant=None, shape_divisible_by=1)
            if isinstance(x, ArrayConstraint) and (x.dtype, x.ndim) == (ct.int32, 2)
            else _for_any_length(x)
            for x in signature.parameters
        ]
        return KernelSignature(parameters, signature.calling_convention).with_mangled_symbol(self._pyfunc.__name__)


class PackedVariant(AnyLengthVariant):
    """Its integer matrices are quantised weights or dropout's masks, and keep their alignment as floats do."""

    def for_any_length(self, signature: KernelSignature) -> KernelSignature:
        parameters = [_for_any_length(x, has_codes=True) for x in signature.parameters]
        return KernelSignature(parameters, signature.calling_convention).with_mangled_symbol(self._pyfunc.__name__)


def _for_any_length(parameter: Any, has_codes: bool = False) -> Any:
    """cuTile specialises on whether each size divides by 16. That pays only along a dense axis of floats.

    The other axes count tokens or sequences, and so does every axis of a mask.
    """
    if isinstance(parameter, TupleConstraint):
        return TupleConstraint([_for_any_length(item, has_codes) for item in parameter.items])
    if not isinstance(parameter, ArrayConstraint):
        return parameter
    is_data = parameter.dtype in (ct.float16, ct.bfloat16, ct.float32, ct.float8_e4m3fn, ct.float8_e5m2)
    is_data = is_data or (has_codes and parameter.ndim > 1)
    axes = zip(parameter.shape_divisible_by, parameter.stride_constant, strict=True)
    divisors = [divisor if is_data and stride == 1 else 1 for divisor, stride in axes]
    alignment: dict[str, Any] = {} if is_data else {"stride_divisible_by": 1, "base_addr_divisible_by": 1}
    return dataclasses.replace(parameter, shape_constant=None, shape_divisible_by=divisors, **alignment)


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
