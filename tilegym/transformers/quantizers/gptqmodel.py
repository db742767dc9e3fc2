"""GPTQ's and AWQ's packing, in those of gptqmodel's layers that keep the checkpoint's layout.

Its other layers, such as Marlin's, reorder the same buffers in place after loading. Only their class tells.
"""

from typing import Any

import torch

from tilegym._quantized import QuantizedWeight
from tilegym.transformers.quantizers.stored import Stored, UnknownVariant, bias_of, is_true_of, tensor

NAME = "gptqmodel"

_GPTQ = ("TorchLinear", "TritonV2Linear")
_AWQ = ("AwqTorchLinear", "AwqGEMMLinear", "AwqGEMMTritonLinear")
_KEEP_LAYOUT = 'load it with GPTQConfig(4, backend="torch") or AwqConfig(backend="torch_awq")'


def read(layer: Any) -> Stored:
    kind, state = type(layer).__name__, vars(layer)
    if kind not in (*_GPTQ, *_AWQ):
        raise UnknownVariant(f"is a {kind}, which has a layout of its own", _KEEP_LAYOUT)
    if layer.bits not in ((4, 8) if kind in _GPTQ else (4,)) or state.get("planar"):
        raise UnknownVariant(f"has codes of {layer.bits} bits")
    if layer.adapter is not None or state.get("online_full_had") or state.get("online_partial_had"):
        raise UnknownVariant("has an adapter or a rotation of gptqmodel's")
    # These layers subtract the zeros as they hold them: the loader has added 1 to those of a v1 checkpoint.
    codes, scales, zeros = (tensor(layer, name).T for name in ("qweight", "scales", "qzeros"))
    name = f"uint{layer.bits}" if kind in _GPTQ else "awq4"
    weight = QuantizedWeight(name, codes, scales, (1, layer.group_size), zeros)
    if codes.dtype != torch.int32 or weight.shape != (layer.out_features, layer.in_features):
        raise UnknownVariant(f"is padded, or packed in {codes.dtype}")
    if kind in _GPTQ and not is_true_of(layer.g_idx, lambda groups: _are_in_order(groups, layer)):
        raise UnknownVariant("has its groups in activation order")
    return Stored(weight, bias_of(layer))


def _are_in_order(groups: torch.Tensor, layer: Any) -> bool:
    return torch.equal(groups.long(), torch.arange(layer.in_features, device=groups.device) // layer.group_size)
