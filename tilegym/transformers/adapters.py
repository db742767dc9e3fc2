"""PEFT's LoRA layers in a forward pass: read anew on every call, and run as `weights/training.py` has it.

A layer with a hook, several active adapters or any variant of LoRA is called as it is.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilegym._torch_internals import has_hooks, is_any_autocast_enabled, is_traced
from tilegym.nn._fusion import is_plain_linear, is_watched
from tilegym.transformers.forwards import StandIn
from tilegym.transformers.generation.lora import is_layer
from tilegym.transformers.quantizers import swapping
from tilegym.weights import training
from tilegym.weights.adapters import LowRank
from tilegym.weights.dense import Dense
from tilegym.weights.projection import Projection, Weight
from tilegym.weights.quantized import Quantized
from tilegym.weights.training_stage import Stage

_AUTOCAST_TAKES = (torch.float16, torch.bfloat16, torch.float32)


class _Input(NamedTuple):
    x: Tensor
    device: torch.device
    dtype: torch.dtype  # of the products
    is_autocast: bool


class _Group(NamedTuple):
    """Layers that take one input."""

    projections: tuple[Projection, ...]
    casts_back: bool  # bitsandbytes gives a result the dtype of its input, even under autocast


def project(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)`."""
    results = project_together((layer,), x)
    return layer(x) if results is None else results[0]


def project_together(layers: Sequence[nn.Module], x: Tensor) -> Sequence[Tensor] | None:
    """Each layer's result, or None if they are better called."""
    if (given := _read_input(layers, x)) is None or (group := _read_group(layers, given, x.shape[-1])) is None:
        return None
    return _train(given, group.casts_back, Stage(group.projections))


def run_mlp(x: Tensor, gate: nn.Module, up: nn.Module, down: nn.Module, activation: str) -> Tensor | None:
    """`down(activation(gate(x)) * up(x))`, or None. A hook on `down` could change what the gate keeps for backward."""
    if has_hooks(down) or (given := _read_input((gate, up), x)) is None:
        return None
    if (first := _read_group((gate, up), given, x.shape[-1])) is None:
        return None
    gating = Stage(first.projections, activation)
    if (second := _read_group((down,), given, first.projections[0].weight.out_features)) is None:
        return down(*_train(given, first.casts_back, gating))
    return _train(given, first.casts_back and second.casts_back, gating, Stage(second.projections))[0]


def read_stages(x: Tensor, groups: Sequence[tuple[Sequence[nn.Module], str | None]]) -> tuple[Stage, ...] | None:
    """For a chain of groups, each of layers that share an input, and an activation. None unless all have adapters."""
    if (given := _read_input(groups[0][0], x)) is None or given.dtype is not x.dtype:
        return None
    stages, features = [], x.shape[-1]
    for layers, activation in groups:
        if (group := _read_group(layers, given, features)) is None:
            return None
        stages.append(Stage(group.projections, activation))
        features = group.projections[0].weight.out_features
    return tuple(stages)


def without_idle_adapter(layer: Any) -> nn.Module:
    """The layer within, if its adapters are disabled or merged."""
    return layer.base_layer if _is_bare_lora(layer) and _active_adapters(layer) == [] else layer


def stand_ins(module: nn.Module) -> dict[str, "Layer"]:
    """For the module's LoRA layers, by name."""
    children = () if is_traced() else module._modules.items()
    return {name: Layer(child, project) for name, child in children if child is not None and is_layer(child)}


class Layer(StandIn):
    """Takes a layer's place in its parent's `forward`, which may also read its attributes."""

    def __init__(self, layer: nn.Module, run: Callable[[nn.Module, Tensor], Tensor]) -> None:
        self.original, self._run = layer, run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self.original, *args) if len(args) == 1 and not kwargs else self.original(*args, **kwargs)


def _train(given: _Input, casts_back: bool, *stages: Stage) -> Sequence[Tensor]:
    if given.x.dtype is given.dtype:
        return training.train(given.x, *stages)
    results = training.train(given.x.to(given.dtype), *stages)
    return [result.to(given.x.dtype) for result in results] if casts_back else results


def _read_input(layers: Sequence[Any], x: Tensor) -> _Input | None:
    if not any(map(_is_bare_lora, layers)) or not (x.ndim > 1 and x.numel() and training.has_kernels(x)):
        return None
    device = x.device
    is_autocast = is_any_autocast_enabled() and torch.is_autocast_enabled(device.type)
    return _Input(x, device, torch.get_autocast_dtype(device.type) if is_autocast else x.dtype, is_autocast)


def _read_group(layers: Sequence[Any], given: _Input, features: int) -> _Group | None:
    """A small batch waits for this. So it reads a module's own dicts, which `Module.__getattr__` is slow to reach."""
    projections, casts_back, is_adapted = [], set(), False
    for layer in layers:
        is_lora = _is_bare_lora(layer)
        names = _active_adapters(layer) if is_lora else []
        base = _read_base(layer._modules["base_layer"] if is_lora else layer, given)
        if base is None or names is None or len(names) > 1:
            return None
        weight, bias, casts = base
        adapter = _read_adapter(layer, names[0], given, features) if names else None
        if names and adapter is None:
            return None
        projections.append(Projection(weight, bias, () if adapter is None else (adapter,)))
        casts_back.add(casts)
        is_adapted |= adapter is not None
    if len(casts_back) > 1 or not is_adapted:
        return None
    return _Group(tuple(projections), casts_back.pop())


def _is_bare_lora(layer: nn.Module) -> bool:
    """A tracer follows PEFT's own code."""
    if type(layer) is nn.Linear or is_traced():
        return False
    return is_layer(layer) and "forward" not in vars(layer) and not has_hooks(layer)


def _active_adapters(layer: Any) -> list[str] | None:
    """None if calling the layer would undo a merge."""
    if layer.merged:
        return None if layer.disable_adapters else []
    held = layer._modules["lora_A"]
    return [] if layer.disable_adapters else [name for name in layer.active_adapters if name in held]


def _read_base(layer: Any, given: _Input) -> tuple[Weight, Tensor | None, bool] | None:
    """A frozen layer's weight and bias, and whether it `casts_back`."""
    x, device, dtype, is_autocast = given
    if is_plain_linear(layer):
        weight = layer._parameters["weight"]
        suits = weight.device == device and (weight.dtype in _AUTOCAST_TAKES if is_autocast else weight.dtype is dtype)
        return (Dense(weight), _bias_of(layer), False) if suits and not weight.requires_grad else None
    stored = swapping.bare_layer(layer, x)
    if stored is None or stored.has_fp8_inputs or stored.compute_dtype not in (None, torch.float32, dtype):
        return None
    if stored.weight.scales.requires_grad:
        return None
    return Quantized(stored.weight, dtype), stored.bias, stored.compute_dtype is not None


def _read_adapter(layer: Any, name: str, given: _Input, features: int) -> LowRank | None:
    _, device, dtype, is_autocast = given
    held, scale = layer._modules, layer.scaling[name]
    first, second = held["lora_A"]._modules[name], held["lora_B"]._modules[name]
    dropout = held["lora_dropout"]._modules[name]
    if name in layer.lora_variant or not isinstance(scale, (int, float)) or is_watched(dropout):
        return None
    if type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or dropout.inplace or dropout.p == 1):
        return None
    if not (is_plain_linear(first) and is_plain_linear(second) and _bias_of(first) is _bias_of(second) is None):
        return None
    down, up = first._parameters["weight"], second._parameters["weight"]
    if down.shape[1] != features or not device == down.device == up.device:  # PEFT's code then raises
        return None
    # The products round their operands to 16 bits, as under autocast. Only bf16 has the range for that unasked.
    allowed = _AUTOCAST_TAKES if is_autocast else (dtype, torch.float32) if dtype is torch.bfloat16 else (dtype,)
    if down.dtype not in allowed or up.dtype not in allowed:
        return None
    return LowRank(down, up, float(scale), dropout=dropout.p if type(dropout) is nn.Dropout and dropout.training else 0)


def _bias_of(layer: Any) -> Tensor | None:
    own = layer._parameters
    return own.get("bias") if "bias" in own else layer.bias
