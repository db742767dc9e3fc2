"""transformers' own FP8 layers, with a scale for each block: Qwen3's and DeepSeek's checkpoints."""

from typing import Any

from tilegym._originals import is_original_method
from tilegym._quantized import QuantizedWeight
from tilegym.transformers.layers import activation_name, activation_of
from tilegym.transformers.quantizers.stored import (
    Stored,
    StoredExperts,
    UnknownVariant,
    bias_of,
    scaled_by_block,
    tensor,
)

NAME = "transformers' FP8"

_OTHER_GATINGS = ("limit", "swiglu_alpha", "gate_softcap", "up_softcap")
_KEEP_LAYOUT = (None, "auto", "eager", "grouped_mm", "batched_mm", "deepgemm")  # implementations of experts


def read(layer: Any) -> Stored | StoredExperts:
    if type(layer).__name__ == "FP8Experts":
        return _experts(layer)
    if type(layer).__name__ != "FP8Linear":
        raise UnknownVariant(f"is a {type(layer).__name__}")
    codes = tensor(layer, "weight")
    weight = scaled_by_block("e4m3", codes, tensor(layer, "weight_scale_inv"), layer.block_size, layer.in_features)
    return Stored(weight, bias_of(layer), has_fp8_inputs=True)


def _experts(module: Any) -> StoredExperts:
    state = vars(module)
    if "_apply_gate" in state or not is_original_method(type(module), "_apply_gate"):
        raise UnknownVariant("has an _apply_gate from other code", "put transformers' own code back")
    if not module.has_gate or module.has_bias or any(state.get(name) is not None for name in _OTHER_GATINGS):
        raise UnknownVariant("has experts with biases, limits or no gate")
    if state.get("_is_expert_parallel") or module.gate_up_proj.shape[0] != module.num_experts:
        raise UnknownVariant("is sharded", "load the model on one device")
    if (implementation := module.config._experts_implementation) not in _KEEP_LAYOUT:
        raise UnknownVariant(f"runs on {implementation!r} experts", "load it with the default experts_implementation")
    if (activation := activation_of(module)) is None:
        raise UnknownVariant(f"has {activation_name(module)}, for which there is no kernel", "use SiLU or GELU")
    return StoredExperts(
        _matrices(module, "gate_up_proj"), _matrices(module, "down_proj"), (("activation", activation),)
    )


def _matrices(module: Any, name: str) -> Stored:
    codes, scales = tensor(module, name), tensor(module, f"{name}_scale_inv")
    # With no blocks, the gate and up have a scale each.
    block = module.block_size or (codes.shape[1] // scales.shape[1], codes.shape[2])
    if name == "gate_up_proj" and module.intermediate_dim % block[0]:  # the loader stacks the scales of the two
        raise UnknownVariant(f"has experts of {module.intermediate_dim}, which is no whole number of blocks")
    return Stored(QuantizedWeight("e4m3", codes, scales, (block[0], block[1])), has_fp8_inputs=True)
