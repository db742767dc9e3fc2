"""Loading a compressed-tensors checkpoint with its experts packed, through transformers' registry of quantisers."""

import re
from typing import Any

import transformers
from torch import nn
from transformers.core_model_loading import (
    MergeModulelist,
    SplitModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import register_quantizer
from transformers.quantizers.quantizer_compressed_tensors import CompressedTensorsHfQuantizer
from transformers.utils.quantization_config import QuantizationMethod

from tilegym.transformers.quantizers.completeness import check_filled
from tilegym.transformers.quantizers.compressed_experts import PackedExperts, suffix_of
from tilegym.transformers.quantizers.compressed_tensors import SCHEME
from tilegym.transformers.quantizers.stored import UnknownVariant

_METHOD = "tilegym_compressed_tensors"
_REMEDY = "load it without packed_experts()"
# transformers 5.17 finds a pattern within a longer name too. Later ones do not, and would save the "$".
_END = "" if WeightRenaming("weight", "other").rename_source_key("weight_scale")[1] is None else "$"
_JOINED = ("gate_up_proj", "down_proj")
_EXPERTS_TENSOR = re.compile(r"(.*experts)\.\d+\.(\w+)\.(weight\w*)")


class CompressedTensorsConfig(transformers.CompressedTensorsConfig):
    """transformers takes options only from a config whose class has the name of the checkpoint's."""

    def __init__(self) -> None:
        super().__init__()
        self.quant_method = _METHOD

    def get_loading_attributes(self) -> dict[str, Any]:
        return {"quant_method": _METHOD, "dequantize": False, "use_optimized_inference": False}


@register_quantizer(_METHOD)
class PackedExpertsQuantizer(CompressedTensorsHfQuantizer):
    def __init__(self, quantization_config: Any, pre_quantized: bool = True) -> None:
        if not pre_quantized:
            raise ValueError("packed_experts() loads a compressed-tensors checkpoint, and this one is not quantised")
        quantization_config.quant_method = QuantizationMethod.COMPRESSED_TENSORS  # so what is saved is ordinary
        super().__init__(quantization_config, pre_quantized=True)
        self._tensor_names = {"weight"}  # of an expert's layers
        self._stack_names: set[str] = set()  # the model's, by name
        self._files: list[str] = []
        self._prefix = ""

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """The library is shown the layers of one expert, and so says which scheme they have and what they store."""
        places = {name: module for name, module in model.named_modules() if _is_gated_experts(module)}
        for name, dense in places.items():
            model.set_submodule(name, nn.ModuleList([_one_expert(dense)]))
        super()._process_model_before_weight_loading(model, **kwargs)
        for name, dense in places.items():
            layers = list(model.get_submodule(name)[0].values())
            is_quantized = any(SCHEME in vars(layer) for layer in layers)
            try:
                model.set_submodule(name, PackedExperts(dense, *layers) if is_quantized else dense)
            except UnknownVariant as variant:
                raise ValueError(f"an expert of {name} {variant}; {_REMEDY}") from None
            self._tensor_names.update(key for layer in layers for key, _ in layer.named_parameters())
            self._stack_names.update(key for key, _ in model.get_submodule(name).named_parameters(name))
        self._files, self._prefix = kwargs.get("checkpoint_files") or [], model.base_model_prefix
        if not any(isinstance(module, PackedExperts) for module in model.modules()):
            raise ValueError(f"the checkpoint's config names no quantised experts; {_REMEDY}")

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        """Each tensor of an expert's layers is stacked as their weights would be."""
        self._check_all_have_a_stack(weight_conversions)
        # In 5.17 saving takes the last pattern that is found in a name, and the weights' own is found in all.
        names, conversions = sorted(self._tensor_names, key=len), []
        for own in weight_conversions:
            conversions += [_for_tensor(own, name) for name in names] if _stacks(own) else [own]
        return conversions

    def _check_all_have_a_stack(self, conversions: list[Any]) -> None:
        """A scheme may name other experts than the first, or Mixtral's `w2`. Its zero points would be dropped."""
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        keys = (key for file in self._files for key in load_state_dict(file, map_location="meta"))
        found = {match.groups(): key for key in keys if (match := _EXPERTS_TENSOR.fullmatch(key))}
        self._files = []  # loading an adapter asks for the conversions again
        joined = dict.fromkeys((f"{key.rpartition('.')[0]}.{x}" for key in self._stack_names for x in _JOINED), True)
        for (place, layer, name), key in found.items():
            target, _ = rename_source_key(f"{place}.0.{layer}.weight", renamings, converters, self._prefix, joined)
            if target in joined and target + suffix_of(name) not in self._stack_names:
                raise ValueError(f"{key} belongs to another scheme than the one read for all experts; {_REMEDY}")

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        check_filled(model, PackedExperts, _REMEDY)


def _is_gated_experts(module: Any) -> bool:
    return "gate_up_proj" in module._parameters and not getattr(module, "is_transposed", True) and not module.has_bias


def _one_expert(dense: Any) -> nn.ModuleDict:
    (_, hidden, inner), like = dense.down_proj.shape, {"device": "meta", "dtype": dense.down_proj.dtype}
    sizes = {"gate_proj": (hidden, inner), "up_proj": (hidden, inner), "down_proj": (inner, hidden)}
    return nn.ModuleDict({name: nn.Linear(*size, bias=False, **like) for name, size in sizes.items()})


def _stacks(conversion: Any) -> bool:
    return isinstance(conversion, WeightConverter) and all(
        "experts.*." in source and source.endswith(".weight") for source in conversion.source_patterns
    )


def _for_tensor(conversion: Any, name: str) -> Any:
    sources = [f"{source.removesuffix('weight')}{name}{_END}" for source in conversion.source_patterns]
    targets = [target + suffix_of(name) for target in conversion.target_patterns]
    operations = [_Stack() if isinstance(each, MergeModulelist) else each for each in conversion.operations]
    own = WeightConverter(sources, targets, operations=operations)
    own.scope_prefix, own.base_model_prefix = conversion.scope_prefix, conversion.base_model_prefix
    return own


class _Stack(MergeModulelist):
    @property
    def reverse_op(self) -> Any:
        return _Unstack()


class _Unstack(SplitModulelist):
    """transformers 5.17's own drops every axis of one element, such as that of a scale per row."""

    def convert(self, input_dict: Any, source_patterns: Any, target_patterns: Any, **_: Any) -> dict[str, Any]:
        tensors: dict[str, Any] = {}
        for source, given in input_dict.items():
            stack = given[0] if isinstance(given, list) else given
            names = self.get_target_patterns(input_dict, source, target_patterns, len(stack))
            tensors.update(zip(names, stack.unbind(), strict=True))
        return tensors
