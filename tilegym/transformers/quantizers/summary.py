"""The `weight` of a layer that compressed-tensors has packed.

The library unpacks a model before it runs, so other code expects values there. It would take bare codes for them.
"""

import dis
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from tilegym import ops
from tilegym.transformers.quantizers import libraries
from tilegym.transformers.quantizers.compressed_tensors import is_packed

# What models do with the weight of a layer that they do not call, such as a router's. None of these writes.
_READS = frozenset(("T", "t", "to", "type", "float", "clamp"))
_PRODUCTS = frozenset(("linear", "matmul"))


class WeightSummary:
    """It has the unpacked weight's shape and dtype, unpacks a copy for a reader, and refuses to be changed."""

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
        return getattr(dequantize(self._layer()), name) if name in _READS else _refuse(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            _refuse(name)
        super().__setattr__(name, value)

    def __matmul__(self, other: Tensor) -> Tensor:
        return dequantize(self._layer()) @ other

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ not in _PRODUCTS:
            _refuse(function.__name__)

        def values(x: Any) -> Any:
            return dequantize(x._layer()) if isinstance(x, cls) else x

        return function(*map(values, args), **{name: values(x) for name, x in (kwargs or {}).items()})


def attach(layer: nn.Module) -> None:
    """FP8 and int8 codes are the parameter `weight`, which this hides. accelerate needs to find offloaded ones."""
    if (codes := layer._parameters.get("weight")) is None or not codes.is_meta:
        vars(layer)["weight"] = WeightSummary(layer)


def attach_where_read(model: nn.Module) -> None:
    """To the packed layers whose weight the model's own code names. Elsewhere `get_parameter` goes on finding codes."""
    kinds: set[Any] = set(map(type, model.modules()))
    names = frozenset().union(*map(_owners_of_weights, kinds))
    for path, layer in model.named_modules():
        if is_packed(layer) and path.removesuffix(".base_layer").rpartition(".")[2] in names:
            attach(layer)


@functools.lru_cache(1024)
def _owners_of_weights(kind: type) -> frozenset[str]:
    """Each `name` of a `.name.weight` in the class's methods, but for those that make the weights."""
    names: set[str] = set()
    for key, method in (item for base in kind.__mro__ for item in vars(base).items()):
        function = inspect.unwrap(method) if inspect.isfunction(method) else None
        if inspect.isfunction(function) and "weight" in function.__code__.co_names and "init" not in key.split("_"):
            steps = (step for step in dis.get_instructions(function) if step.opname != "EXTENDED_ARG")
            pairs = itertools.pairwise(step.argval if step.opname == "LOAD_ATTR" else None for step in steps)
            names.update(name for name, then in pairs if name and then == "weight")
    return frozenset(names)


def dequantize(layer: Any) -> Tensor:
    if layer.quantization_status != "compressed":
        return layer.weight
    stored: Any = libraries.read(layer)
    return ops.dequantize(stored.weight, layer.weight_scale.dtype)


def _refuse(name: str) -> NoReturn:
    raise AttributeError(f"a packed weight has no {name!r}; to unpack it, call tilegym.unpatch and run the model")
