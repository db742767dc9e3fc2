"""What PEFT needs of a layer that compressed-tensors has packed, as it knows only the unpacked ones."""

from torch import nn

from tilegym.transformers import methods
from tilegym.transformers.quantizers import summary

_MARK = "W_q"  # PEFT asks a layer that has this to `dequantize` itself, for DoRA's norms


def prepare(layer: nn.Module) -> None:
    vars(layer)[_MARK] = summary.WeightSummary(layer)
    methods.attach(layer, "dequantize", summary.dequantize)
    # A merge would round the adapter to int8, and add that to the codes. torch has no such sum for FP8.
    if (codes := layer._parameters.get("weight")) is None or not codes.is_floating_point():
        summary.attach(layer)


def restore(layer: nn.Module) -> None:
    for name in (_MARK, "weight"):
        if isinstance(vars(layer).get(name), summary.WeightSummary):
            del vars(layer)[name]
    methods.detach(layer, "dequantize")
