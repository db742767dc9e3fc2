"""What a library's file makes of a layer, and the checks that they share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tilegym._quantized import QuantizedWeight

REQUANTIZE = "use a format that docs/quantization.md lists"

_findings = WeakIdKeyDictionary()  # by tensor: its version, and what was found in its values


class UnknownVariant(Exception):
    """The layer is left to its library. The message follows the layer's name, and `remedy` is for the user."""

    def __init__(self, reason: str, remedy: str = REQUANTIZE) -> None:
        super().__init__(reason)
        self.remedy = remedy


class Stored(NamedTuple):
    weight: QuantizedWeight
    bias: Tensor | None = None
    has_fp8_inputs: bool = False  # the checkpoint quantises activations too
    compute_dtype: torch.dtype | None = None  # if the library casts the input to it, and the result back


class StoredExperts(NamedTuple):
    gate_up: Stored
    down: Stored
    options: tuple[tuple[str, Any], ...]  # of `fused_moe`


def tensor(module: Any, name: str) -> Tensor:
    """A frozen parameter or buffer. Detached, so that its memory lasts whatever becomes of the module."""
    x = module._parameters.get(name)  # `getattr` finds it only after an exception
    if x is None:
        x = getattr(module, name, None)
    if type(x) not in (Tensor, nn.Parameter):
        raise UnknownVariant(f"has {'no' if x is None else f'a {type(x).__name__} as its'} {name}")
    return x.detach()


def bias_of(module: Any) -> Tensor | None:
    """Not detached, as it may be trained."""
    bias = module._parameters["bias"] if "bias" in module._parameters else getattr(module, "bias", None)
    if bias is not None and type(bias) not in (Tensor, nn.Parameter):
        raise UnknownVariant(f"has a {type(bias).__name__} as its bias")
    return bias


def scaled_by_block(name: str, codes: Tensor, scales: Tensor, block: Any, width: int) -> QuantizedWeight:
    """With no `block`, there is a scale for each row, or one for all."""
    if block is not None:
        return QuantizedWeight(name, codes, scales, tuple(block))
    if scales.numel() not in (1, rows := codes.shape[0]):
        raise UnknownVariant(f"has scales of shape {list(scales.shape)}")
    return QuantizedWeight(name, codes, scales.reshape(-1, 1).expand(rows, 1), (1, width))


def is_true_of(x: Tensor, test: Callable[[Tensor], Any]) -> bool:
    """Looking at values waits for the device, so the answer is kept until they change. A tensor has one `test`."""
    if x.is_meta:
        raise UnknownVariant("is offloaded", "load the model on one device")
    version = (x.data_ptr(), x.is_inference() or x._version)
    if x not in _findings or _findings[x][0] != version:
        _findings[x] = version, bool(test(x))
    return _findings[x][1]
