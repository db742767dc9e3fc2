"""compressed-tensors' integers and FP8, and its FP8 as transformers holds it with `use_optimized_inference`.

The library has no product of packed weights. A hook unpacks the whole model at its first forward pass.
"""

from typing import Any

from torch import nn

from tilegym._quantized import QuantizedWeight
from tilegym.transformers.quantizers.stored import Stored, UnknownVariant, bias_of, scaled_by_block, tensor

NAME = "compressed-tensors"
SCHEME = "quantization_scheme"  # on each module that it has quantised

_BYTES = {"int": "int8", "float": "e4m3"}
_UNPACKED_FORMATS = ("naive-quantized", "int-quantized", "float-quantized")  # a code in each byte


def is_packed(module: nn.Module) -> bool:
    """If so, the library cannot run it."""
    return isinstance(module, nn.Linear | nn.Embedding) and vars(module).get("quantization_status") == "compressed"


def read(layer: Any) -> Stored:
    if type(layer).__name__ == "CompressedTensorsFP8Linear":
        codes, scales = tensor(layer, "weight"), tensor(layer, "weight_scale")
        return Stored(scaled_by_block("e4m3", codes, scales, None, layer.in_features), bias_of(layer), True)
    if type(layer) is not nn.Linear:
        raise UnknownVariant("quantises its cache" if hasattr(layer, "kv_cache") else f"is a {type(layer).__name__}")
    scheme, status = vars(layer)[SCHEME], vars(layer).get("quantization_status")
    inputs = scheme.input_activations if vars(layer).get("quantization_enabled", True) else None
    if scheme.output_activations is not None:
        raise UnknownVariant(f"quantises its outputs to {_name(scheme.output_activations)}")
    if inputs is not None and not _name(inputs) == _name(scheme.weights) == "float8":
        raise UnknownVariant(f"quantises its inputs to {_name(inputs)}")
    if status != "compressed":
        raise UnknownVariant("is not packed", "load a compressed checkpoint, and patch it before it runs")
    return Stored(_packed_weight(layer, scheme), bias_of(layer), inputs is not None)


def _packed_weight(layer: Any, scheme: Any) -> QuantizedWeight:
    args, width = scheme.weights, layer.in_features
    if scheme.format == "pack-quantized" and _name(args) in ("int4", "int8"):
        name, codes = f"uint{args.num_bits}", tensor(layer, "weight_packed")
    elif scheme.format in _UNPACKED_FORMATS and _name(args) in ("int8", "float8"):
        name, codes = _BYTES[args.type], tensor(layer, "weight")
    else:
        raise UnknownVariant(f"holds {_name(args)} in the format {getattr(scheme.format, 'value', scheme.format)}")
    if args.actorder in ("group", "dynamic") or "weight_g_idx" in layer._parameters:
        raise UnknownVariant("has its groups in activation order")
    blocks = {"tensor": None, "channel": None, "group": (1, args.group_size), "block": args.block_structure}
    # Only these two pack their zero points.
    if args.strategy not in (blocks if args.symmetric else ("group", "channel")):
        raise UnknownVariant(f"has {'scales' if args.symmetric else 'zero points'} by {args.strategy}")
    weight = scaled_by_block(name, codes, tensor(layer, "weight_scale"), blocks[args.strategy], width)
    if weight.shape != (layer.out_features, width):
        raise UnknownVariant(f"is sharded, or has rows of {width} that do not fill their words")
    return weight if args.symmetric else weight._replace(zeros=tensor(layer, "weight_zero_point"))


def _name(args: Any) -> str:
    return "no weights" if args is None else f"{getattr(args.type, 'value', args.type)}{args.num_bits}"
