"""Holding off the hook with which compressed-tensors unpacks a model at its first forward pass.

A model that is unpacked in part could not be saved. So all its layers stay packed, or the hook runs as it would have.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from tilegym.transformers.quantizers import libraries, summary, swapping
from tilegym.transformers.quantizers.compressed_tensors import is_packed

_HANDLE = "ct_decompress_hook"  # on the model, until the hook has run


class HeldHook:
    def __init__(self, unpack: Callable[..., None]) -> None:
        self.unpack = unpack

    def __call__(self, model: nn.Module, args: Any) -> None:
        """`.to()` changes all layers alike, so the first stands for them."""
        layer: Any = _first_packed(model)
        if layer is None:  # only its experts are quantised
            return
        if swapping.obstacle(layer) or not libraries.is_worth_taking(layer, layer.weight_scale.device):
            self.unpack(model, args)


def hold(model: nn.Module) -> None:
    for owner, key in _hooks(model):
        if all(map(swapping.is_swapped, filter(is_packed, owner.modules()))):
            owner._forward_pre_hooks[key] = HeldHook(owner._forward_pre_hooks[key])
            summary.attach_where_read(owner)


def release(model: nn.Module) -> None:
    for owner, key in _hooks(model):
        if isinstance(hook := owner._forward_pre_hooks[key], HeldHook):
            owner._forward_pre_hooks[key] = hook.unpack


def is_held(hook: object) -> bool:
    return isinstance(hook, HeldHook)


def _first_packed(module: nn.Module) -> nn.Module | None:
    for each in module.modules():
        if is_packed(each):
            return each
    return None


def _hooks(model: nn.Module) -> Iterator[tuple[nn.Module, int]]:
    return ((module, key) for module in model.modules() if (key := _key_of_hook(module)) is not None)


def _key_of_hook(module: nn.Module) -> int | None:
    key = getattr(vars(module).get(_HANDLE), "id", None)
    return key if key in module._forward_pre_hooks else None
