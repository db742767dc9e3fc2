"""Reading PEFT's LoRA layers. PEFT itself is never imported: its classes are known by name."""

import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilegym._originals import home_of
from tilegym.transformers.generation.obstacles import Obstacle
from tilegym.weights.adapters import LowRank, dora_gains
from tilegym.weights.projection import Projection

MERGE = "merge the adapter with merge_and_unload()"

_LAYER, _DORA = ("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.dora", "DoraLinearLayer")
_DORA_VARIANT = ("peft.tuners.lora.variants", "DoraLinearVariant")
_NO_ADAPTER = "__base__"
_LAYERS = {  # the others add the same to a quantised layer
    _LAYER,
    ("peft.tuners.lora.bnb", "Linear4bit"),
    ("peft.tuners.lora.torchao", "TorchaoLoraLinear"),
    ("peft.tuners.lora.gptq", "GPTQLoraLinear"),
    ("peft.tuners.lora.awq", "AwqLoraLinear"),
}

# A layer's attributes that decide what it adds. PEFT sets them anew, or changes the last two in place.
switches_of = operator.attrgetter("_disable_adapters", "_active_adapter", "scaling", "merged_adapters")
changed_in_place = operator.attrgetter("scaling", "merged_adapters")

# By DoRA's module. A graph reads them by address, so each call writes them anew in place.
_gains: weakref.WeakKeyDictionary[nn.Module, Tensor] = weakref.WeakKeyDictionary()


def is_layer(module: nn.Module) -> bool:
    return _is_layer(type(module))


def is_known_code(kind: type) -> bool:
    return _is_layer(kind) or _is_pefts_own(kind, _DORA)


def is_choice_hook(hook: object) -> bool:
    """PEFT hands `adapter_names` to each layer through one."""
    function = hook.func if isinstance(hook, functools.partial) else None
    return getattr(function, "__name__", "") == "_adapter_names_pre_forward_hook" and home_of(function).startswith(
        "peft."
    )


def choices_of_rows(model: nn.Module) -> list[int] | None:
    """In a call with `adapter_names`: the `number` of each row's adapter, or -1."""
    layer = next(filter(is_layer, model.modules()), None) if "peft_config" in vars(model) else None
    if layer is None or (names := _names_of_rows(layer)) is None:
        return None
    numbers = _numbers(names)
    return [numbers.get(name, -1) for name in names]


def read_adapters(layer: Any, base: Projection, name_of: Callable[[nn.Module], str]) -> tuple[LowRank, ...]:
    """Those that its `forward` would add at present. What PEFT would refuse is left to it."""
    names = _names_of_rows(layer)
    if layer.merged and (layer.disable_adapters or names is not None):
        raise Obstacle(f"{name_of(layer)} is merged, and the call would undo that", "call unmerge_adapter() first")
    if layer.disable_adapters or layer.merged:
        return ()
    wanted = [(name, None) for name in layer.active_adapters] if names is None else list(_numbers(names).items())
    return tuple(_read(layer, name, number, base, name_of) for name, number in wanted if name in layer.lora_A)


def _read(layer: Any, name: str, number: int | None, base: Projection, name_of: Callable[[nn.Module], str]) -> LowRank:
    down, up, dropout, variant = (
        layer.lora_A[name],
        layer.lora_B[name],
        layer.lora_dropout[name],
        layer.lora_variant.get(name),
    )
    values = base.weight.values
    device = (values if isinstance(values, Tensor) else values.codes).device
    if type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or (dropout.training and dropout.p)):
        remedy = "call model.eval(), or give TRL disable_dropout=True"
        raise Obstacle("the model is in training mode, with dropout in its adapter", remedy)
    if not (type(down) is type(up) is nn.Linear and down.bias is None):
        raise Obstacle(f"{name_of(layer)} has an adapter with layers of its own", MERGE)
    for x in (down.weight, up.weight) if up.bias is None else (down.weight, up.weight, up.bias):
        if type(x) is not nn.Parameter or (x.device, x.dtype) != (device, down.weight.dtype):
            raise Obstacle(f"the adapter of {name_of(layer)} is sharded, offloaded or of mixed dtypes", MERGE)
    if down.weight.itemsize == 1:  # `load_adapter` gives it the dtype of a float8 layer
        raise Obstacle(f"the adapter of {name_of(layer)} is {down.weight.dtype}", "load it with PeftModel")
    bias = None if up.bias is None else up.bias.detach()
    adapter = LowRank(down.weight.detach(), up.weight.detach(), float(layer.scaling[name]), bias, number=number)
    if variant is None:
        return adapter
    if not _is_pefts_own(type(variant), _DORA_VARIANT) or number is not None or bias is not None:
        raise Obstacle(f"{name_of(layer)} has a {type(variant).__name__}, which the engine cannot stand in for", MERGE)
    dora = layer.lora_magnitude_vector[name]
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        gains = dora_gains(base.weight, adapter, dora.weight.to(device))
        if dora not in _gains or (_gains[dora].device, _gains[dora].shape) != (gains.device, gains.shape):
            _gains[dora] = gains
        return adapter._replace(gains=_gains[dora].copy_(gains))


def _names_of_rows(layer: nn.Module) -> list[str] | None:
    hooks: list[Any] = [hook for hook in layer._forward_pre_hooks.values() if is_choice_hook(hook)]
    return hooks[-1].keywords["adapter_names"] if hooks else None


def _numbers(names: list[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(sorted(set(names) - {_NO_ADAPTER}))}


def _is_layer(kind: Any) -> bool:
    return (kind.__module__, kind.__name__) in _LAYERS and home_of(kind.forward) in (kind.__module__, _LAYER[0])


def _is_pefts_own(kind: Any, path: tuple[str, str]) -> bool:
    return (kind.__module__, kind.__name__) == path and home_of(kind.forward) == path[0]
