"""Giving a quantised layer our `forward`. It reads the layer on every call, and falls back on the library's."""

import types
from typing import Any

import torch
from torch import Tensor, nn

from tilegym._originals import home_of
from tilegym._torch_internals import has_hooks
from tilegym.backend.tracing import run_while_tracing
from tilegym.transformers import forwards, methods
from tilegym.transformers.quantizers import compressed_tensors, libraries, peft
from tilegym.transformers.quantizers.products import mix_experts, packed_weight, project
from tilegym.transformers.quantizers.stored import Stored, StoredExperts, UnknownVariant
from tilegym.weights.projection import Weight

_SWAPPED = "_tilegym_quantized"
_STOCK = "_tilegym_library_forward"  # the function that was on the instance, or None


def swap(module: nn.Module) -> None:
    state, slot = vars(module), forwards.slot_of(module)
    state.update({_SWAPPED: True, _STOCK: getattr(state.get(slot), "__func__", None)})
    methods.attach(module, "forward", _forward, slot)
    if compressed_tensors.is_packed(module):
        peft.prepare(module)


def restore(module: nn.Module) -> None:
    state, slot = vars(module), forwards.slot_of(module)
    peft.restore(module)
    state.pop(_SWAPPED, None)
    if _STOCK not in state or not methods.is_ours(state.get(slot)):  # if wrapped, ours now hands each call over
        return
    stock = state.pop(_STOCK)
    methods.detach(module, slot)
    if stock is not None or slot != "forward":
        state[slot] = types.MethodType(stock or type(module).forward, module)


def is_swapped(module: nn.Module) -> bool:
    return _SWAPPED in vars(module)


def obstacle(module: nn.Module) -> str | None:
    """Why it is left to its library."""
    library: Any = libraries.library_of(module)
    try:
        libraries.read(module, is_thorough=True)
    except UnknownVariant as variant:
        return f"left to {getattr(library, 'NAME', 'torch')}: a layer {variant}"
    own = getattr(vars(module).get(forwards.slot_of(module)), "__func__", None)
    is_librarys = library is compressed_tensors and _is_from_compressed_tensors(own)
    return "other code has replaced its forward" if forwards.is_foreign(module) and not is_librarys else None


@run_while_tracing
def _is_from_compressed_tensors(function: Any) -> bool:
    return home_of(function).startswith("compressed_tensors.")


def limit(module: nn.Module) -> str | None:
    """Why a swapped layer runs on its library's code at present."""
    if obstacle(module):
        return None
    device = libraries.weights_of(libraries.read(module))[0].codes.device
    return (
        None if libraries.is_worth_taking(module, device) else f"with no kernel on {device.type}, its library runs it"
    )


def bare_layer(module: nn.Module, x: Tensor) -> Stored | None:
    """What it holds, if calling it on `x` would do nothing but our product with that. Then it may be fused away."""
    if torch.compiler.is_compiling() or not is_swapped(module) or has_hooks(module):
        return None
    if not methods.is_ours(vars(module).get("forward")) or not _takes(module, x):
        return None
    try:
        stored = libraries.read(module)
    except UnknownVariant:
        return None
    return stored if isinstance(stored, Stored) else None


def bare_weight(module: nn.Module, x: Tensor) -> Weight | None:
    """The weight of such a layer, if it has no bias and computes in the dtype of `x`."""
    stored = bare_layer(module, x)
    if stored is not None and stored.bias is None and stored.compute_dtype in (None, torch.float32, x.dtype):
        return packed_weight(stored, x.dtype)
    return None


def _forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    if not args and len(kwargs) == 1:
        args, kwargs = tuple(kwargs.values()), {}
    if is_swapped(module) and args and not kwargs and _takes(module, args[0]):
        try:
            stored = libraries.read(module)
        except UnknownVariant as variant:
            if compressed_tensors.is_packed(module):
                raise RuntimeError(f"a packed layer {variant}; tilegym.unpatch(model) lets its library try") from None
        else:
            return mix_experts(stored, *args) if isinstance(stored, StoredExperts) else project(stored, *args)
    return (vars(module).get(_STOCK) or type(module).forward)(module, *args, **kwargs)


def _takes(module: Any, x: Tensor) -> bool:
    if compressed_tensors.is_packed(module):
        return True
    # torch.compile follows a library's tensor subclass only through that library's code.
    if torch.compiler.is_compiling() and type(module._parameters.get("weight")) not in (nn.Parameter, type(None)):
        return False
    return libraries.is_worth_taking(module, x.device)
