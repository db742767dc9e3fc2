"""torchao's int8 and float8: a plain `nn.Linear`, whose weight is a tensor subclass."""

from typing import Any

import torch
from torch import nn

from tilegym.transformers.quantizers.stored import Stored, UnknownVariant, bias_of, is_true_of, scaled_by_block

NAME = "torchao"

_FORMATS = {"Int8Tensor": "int8", "Float8Tensor": "e4m3"}


def read(layer: Any) -> Stored:
    if type(layer) is not nn.Linear:
        raise UnknownVariant(f"is a {type(layer).__name__}")
    weight = layer._parameters["weight"]
    if (name := _FORMATS.get(type(weight).__name__)) is None:
        raise UnknownVariant(f"holds a {type(weight).__name__}")
    state = vars(weight)
    codes, block, inputs = state["qdata"], state["block_size"], state["act_quant_kwargs"]
    if state.get("act_pre_scale") is not None:
        raise UnknownVariant("scales its inputs first")
    if inputs is not None and getattr(inputs, "float8_dtype", None) != torch.float8_e4m3fn:
        raise UnknownVariant(f"quantises its inputs to {getattr(inputs, 'float8_dtype', 'int8')}")
    if inputs is not None and (inputs.hp_value_lb, inputs.hp_value_ub) != (None, None):
        raise UnknownVariant("bounds its inputs' scales")
    is_per_tensor = state["scale"].numel() == 1
    packed = scaled_by_block(name, codes, state["scale"], None if is_per_tensor else block, layer.in_features)
    if (zeros := state.get("zero_point")) is not None and is_true_of(zeros, torch.any):  # symmetric ones are stored too
        packed = packed._replace(zeros=zeros)
    return Stored(packed, bias_of(layer), inputs is not None)
