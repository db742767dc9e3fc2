"""Which library has quantised a module, and what the module holds."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import nn

from tilegym._originals import has_original_forward, home_of
from tilegym._quantized import FORMATS, QuantizedWeight
from tilegym.backend.dispatcher import has_backend_impl
from tilegym.backend.selector import AUTO, get_current_backend, is_backend_available
from tilegym.backend.tracing import run_while_tracing
from tilegym.ops._quantized_checks import check_weight
from tilegym.transformers.quantizers import (
    bitsandbytes,
    compressed_experts,
    compressed_tensors,
    finegrained_fp8,
    gptqmodel,
    mxfp4,
    torchao,
)
from tilegym.transformers.quantizers.stored import Stored, StoredExperts, UnknownVariant

# By the start of the name of the module in which a layer's class was written.
_LIBRARIES = {
    "bitsandbytes.nn.": bitsandbytes,
    "gptqmodel.nn_modules.qlinear": gptqmodel,
    "transformers.integrations.compressed_tensors": compressed_tensors,
    "transformers.integrations.finegrained_fp8": finegrained_fp8,
    "transformers.integrations.mxfp4": mxfp4,
    compressed_experts.__name__: compressed_experts,
    mxfp4.__name__: mxfp4,
}
_OUR_LAYERS = (compressed_experts.PackedExperts, mxfp4.PackedExperts)


def library_of(module: nn.Module) -> ModuleType | None:
    """Quick, as it is asked of every projection on every call of `generate`."""
    if compressed_tensors.SCHEME in vars(module):
        return compressed_tensors
    for parameter in module._parameters.values():
        if parameter is not None and type(parameter) is not nn.Parameter and _is_torchaos(type(parameter)):
            return torchao
    name = _library_name(type(module))
    return None if name is None else _LIBRARIES[name]


def read(module: nn.Module, is_thorough: bool = False) -> Stored | StoredExperts:
    """Raises `UnknownVariant` unless the ops would multiply by what the library does.

    Checking every shape takes as long as the reading. `patch` does it, and so does each op before it launches.
    """
    library: Any = library_of(module)
    if library is None:  # a layer that was quantised when the model was patched
        raise UnknownVariant("is no longer quantised", "patch the model again")
    if not has_own_code(type(module)):
        raise UnknownVariant("has a class with a forward from other code", "put the library's own code back")
    try:
        stored = library.read(module)
        for weight in weights_of(stored):
            if weight.codes.dtype is not FORMATS[weight.format].storage:  # as after `model.half()`
                raise UnknownVariant(f"has its codes in {weight.codes.dtype}")
            if is_thorough:
                check_weight("weight", weight, None)
    except (AttributeError, KeyError, TypeError, ValueError) as error:  # as another release may lay it out
        raise UnknownVariant(f"is laid out in another way ({error})") from error
    return stored


def weights_of(stored: Stored | StoredExperts) -> tuple[QuantizedWeight, ...]:
    return (stored.weight,) if isinstance(stored, Stored) else (stored.gate_up.weight, stored.down.weight)


def has_own_code(kind: Any) -> bool:
    """For a class of a library's, or `nn.Linear`."""
    return _is_own_forward(kind, kind.forward)


def is_known_code(kind: type) -> bool:
    return _library_name(kind) is not None and has_own_code(kind)


def is_worth_taking(module: nn.Module, device: torch.device) -> bool:
    """Whether our ops should run the layer there. The reference unpacks on every call, so a library is faster."""
    return type(module) in _OUR_LAYERS or _has_kernels(get_current_backend(), device.type)


@run_while_tracing
def _has_kernels(backend: str, device: str) -> bool:
    if backend != AUTO:
        return has_backend_impl("quantized_linear", backend)
    if device == "cuda":
        return _has_cutile_on_a_gpu()
    return not torch.cuda.is_available() and is_backend_available("cutile")  # under its emulator


@functools.cache
def _has_cutile_on_a_gpu() -> bool:
    return is_backend_available("cutile")


@run_while_tracing
def _is_torchaos(kind: type) -> bool:
    return kind.__module__.startswith("torchao.")


@run_while_tracing
def _library_name(kind: type) -> str | None:
    return _name_among_libraries(kind.__module__)


@functools.lru_cache(1024)
def _name_among_libraries(home: str) -> str | None:
    return next((name for name in _LIBRARIES if home.startswith(name)), None)


@run_while_tracing
def _is_own_forward(kind: Any, forward: Any) -> bool:
    return has_original_forward(kind) or home_of(forward).startswith(kind.__module__.partition(".")[0] + ".")
