"""What PEFT needs of a layer that compressed-tensors has packed, as it knows only the unpacked ones."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from tilegym import ops
from tilegym.transformers import methods
from tilegym.transformers.quantizers import libraries

_MARK = "W_q"  # PEFT asks a layer that has this to `dequantize` itself, for DoRA's norms


class WeightSummary:
    """The `weight` of a layer that has none. It is enough to make an adapter for it."""

    requires_grad, ndim = False, 2

    def __init__(self, layer: nn.Module) -> None:
        self._layer: Any = weakref.ref(layer)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightSummary, (self._layer(),)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._layer().out_features, self._layer().in_features))

    @property
    def device(self) -> torch.device:
        return self._layer().weight_scale.device

    @property
    def dtype(self) -> torch.dtype:
        return self._layer().weight_scale.dtype

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a packed weight has no {name!r}; to unpack it, call tilegym.unpatch and run the model")


def prepare(layer: nn.Module) -> None:
    vars(layer)[_MARK] = summary = WeightSummary(layer)
    methods.attach(layer, "dequantize", _dequantize)
    if not hasattr(layer, "weight"):
        vars(layer)["weight"] = summary


def restore(layer: nn.Module) -> None:
    for name in (_MARK, "weight"):
        if isinstance(vars(layer).get(name), WeightSummary):
            del vars(layer)[name]
    methods.detach(layer, "dequantize")


def _dequantize(layer: Any) -> Tensor:
    if layer.quantization_status != "compressed":
        return layer.weight
    stored: Any = libraries.read(layer)
    return ops.dequantize(stored.weight, layer.weight_scale.dtype)
