"""bitsandbytes' NF4 and FP4. Its blocks run along the flattened weight, so each row has to hold whole ones."""

from typing import Any

import torch

from tilegym._quantized import NestedScales, QuantizedWeight
from tilegym.transformers.quantizers.stored import Stored, UnknownVariant, bias_of

NAME = "bitsandbytes"


def read(layer: Any) -> Stored:
    if type(layer).__name__ not in ("Linear4bit", "LinearNF4", "LinearFP4"):
        raise UnknownVariant(f"is a {type(layer).__name__}", "load it with load_in_4bit=True")
    weight = layer._parameters.get("weight")
    if weight is None or (state := vars(weight).get("quant_state")) is None:
        raise UnknownVariant("is sharded, or not quantised yet", "load the model on one device")
    if vars(state).get("packing_format_for_cpu"):
        raise UnknownVariant("has been repacked for the CPU", "load the model on a GPU")
    if state.quant_type not in ("nf4", "fp4"):
        raise UnknownVariant(f"has the type {state.quant_type}")
    rows, width, block = layer.out_features, layer.in_features, state.blocksize
    if width % block:
        raise UnknownVariant(f"has blocks of {block} that straddle its rows of {width}")
    if (codes := weight.detach()).dtype is not torch.uint8:  # `bnb_4bit_quant_storage` may be any
        codes = codes.view(torch.uint8)
    is_whole = 2 * codes.numel() == state.absmax.numel() * block == rows * width
    if state.shape != (rows, width) or not is_whole or not codes.is_contiguous():
        raise UnknownVariant("is sharded or transposed", "load the model on one device")
    inner = state.state2 if state.nested else None
    nested = None if inner is None else NestedScales(inner.code, inner.absmax, state.offset, inner.blocksize)
    codes, scales = codes.view(rows, -1), state.absmax.view(rows, -1)
    packed = QuantizedWeight("codebook4", codes, scales, (1, block), codebook=state.code, nested=nested)
    return Stored(packed, bias_of(layer), compute_dtype=layer.compute_dtype)
