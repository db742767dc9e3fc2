"""Holding off the hook with which compressed-tensors unpacks a model at its first forward pass.

A model that is unpacked in part could not be saved. So all its layers stay packed, or the hook runs as it would have.
"""

import copy
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any

from torch import nn

from tilegym.transformers.quantizers import libraries, summary, swapping
from tilegym.transformers.quantizers.compressed_tensors import is_packed

_HANDLE = "ct_decompress_hook"  # on the model, until the hook has run


class HeldHook:
    def __init__(self, unpack: Callable[..., None], has_float_codes: bool) -> None:
        self.unpack, self.has_float_codes = unpack, has_float_codes

    def __call__(self, model: nn.Module, args: Any) -> None:
        """`.to()` moves all layers alike, and casts only float codes. So the first with those stands for all."""
        layer: Any = _first(model, _has_float_codes if self.has_float_codes else is_packed)
        if layer is None:  # only its experts are quantised
            return
        if swapping.obstacle(layer) or not libraries.is_worth_taking(layer, layer.weight_scale.device):
            self.unpack(model, args)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HeldHook":
        """The hook marks the config in its closure as unpacked. A copy's would mark the original's, which is saved."""
        unpack = self.unpack
        if isinstance(unpack, FunctionType) and unpack.__closure__:
            cells = tuple(CellType(copy.deepcopy(cell.cell_contents, memo)) for cell in unpack.__closure__)
            unpack = FunctionType(unpack.__code__, unpack.__globals__, None, unpack.__defaults__, cells)
        return HeldHook(unpack, self.has_float_codes)


def hold(model: nn.Module) -> None:
    for owner, key in _hooks(model):
        if all(map(swapping.is_swapped, filter(is_packed, owner.modules()))):
            has_float_codes = _first(owner, _has_float_codes) is not None
            owner._forward_pre_hooks[key] = HeldHook(owner._forward_pre_hooks[key], has_float_codes)
            summary.attach_where_read(owner)


def release(model: nn.Module) -> None:
    for owner, key in _hooks(model):
        if isinstance(hook := owner._forward_pre_hooks[key], HeldHook):
            owner._forward_pre_hooks[key] = hook.unpack


def is_held(hook: object) -> bool:
    return isinstance(hook, HeldHook)


def _first(module: nn.Module, test: Callable[[nn.Module], bool]) -> nn.Module | None:
    for each in module.modules():
        if test(each):
            return each
    return None


def _has_float_codes(module: nn.Module) -> bool:
    codes = module._parameters.get("weight") if is_packed(module) else None
    return codes is not None and codes.is_floating_point()


def _hooks(model: nn.Module) -> Iterator[tuple[nn.Module, int]]:
    return ((module, key) for module in model.modules() if (key := _key_of_hook(module)) is not None)


def _key_of_hook(module: nn.Module) -> int | None:
    key = getattr(vars(module).get(_HANDLE), "id", None)
    return key if key in module._forward_pre_hooks else None
