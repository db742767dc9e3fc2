"""Quantised checkpoints with random weights. They are made on the device, and transformers' own loaders read them."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilegym import ops
from tilegym.bench.peers.quantized import nf4_state
from tilegym.cases.case import DTYPE, normal
from tilegym.cases.quantized import weight_in
from tilegym.ops import QuantizedWeight
from tilegym.ops._quantized_inputs import round_to_fp8
from tilegym.transformers import packed_mxfp4

# Above a branch's, as in a trained model. Else one expert chosen otherwise, by rounding, changes all that follows.
EMBEDDING_STD = 8.0


def _as_packed_integers(name: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    return {f"{name}_packed": weight.codes, f"{name}_scale": weight.scales, f"{name}_shape": torch.tensor(weight.shape)}


def _as_float8(suffix: str, name: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    return {name: weight.codes, f"{name}_{suffix}": weight.scales}


def _as_mxfp4(name: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    return {f"{name}_blocks": weight.codes.unflatten(-1, (-1, 16)), f"{name}_scales": weight.scales}


def _as_nf4(name: str, weight: QuantizedWeight) -> dict[str, Tensor]:
    state = nf4_state(weight).as_dict(packed=True)
    return {name: weight.codes.view(-1, 1), **{f"{name}.{key}": x for key, x in state.items()}}


def _compressed_tensors(layout: str, **scheme: Any) -> dict[str, Any]:
    config = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "ignore": ["lm_head"]}
    return config | {"format": layout, "config_groups": {"all": {"targets": ["Linear"], "format": layout, **scheme}}}


class Format(NamedTuple):
    stored: Callable[[str, QuantizedWeight], dict[str, Tensor]]  # a weight's tensors, by their names in a checkpoint
    config: dict[str, Any]
    targets: tuple[str, ...] = ("_proj.weight",)
    has_fp8_inputs: bool = False


_FP8 = {"num_bits": 8, "type": "float"}
_NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
FORMATS = {
    "int4": Format(
        _as_packed_integers,
        _compressed_tensors("pack-quantized", weights={"num_bits": 4, "strategy": "group", "group_size": 128}),
    ),
    "nf4": Format(_as_nf4, {"quant_method": "bitsandbytes", "load_in_4bit": True, **_NF4}),
    "fp8": Format(
        functools.partial(_as_float8, "scale"),
        _compressed_tensors(
            "float-quantized",
            weights=_FP8 | {"strategy": "channel"},
            input_activations=_FP8 | {"strategy": "token", "dynamic": True},
        )
        | {"use_optimized_inference": True},  # with which the stock model runs on `torch._scaled_mm`
        has_fp8_inputs=True,
    ),
    "fp8-blocks": Format(
        functools.partial(_as_float8, "scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        has_fp8_inputs=True,
    ),
    "mxfp4": Format(_as_mxfp4, {"quant_method": "mxfp4"}, ("experts.gate_up_proj", "experts.down_proj")),
}


class Checkpoint:
    """All the models that it gives share its tensors."""

    def __init__(self, config: Any, format_name: str, device: str) -> None:
        self._config, self._format, self._device = config, FORMATS[format_name], device
        self._format_name = format_name
        self._weights: dict[str, Tensor | QuantizedWeight] = {}
        self._stored: dict[str, Tensor] = {}
        for name, empty in self._without_weights().named_parameters():
            with torch.device(device):
                weight = self._weights[name] = self._draw(name, empty.shape)
            self._stored |= {name: weight} if isinstance(weight, Tensor) else self._format.stored(name, weight)

    def load(self) -> Any:
        config = copy.deepcopy(self._config)
        config.quantization_config = copy.deepcopy(self._format.config)
        options = {"quantization_config": packed_mxfp4()} if self._format_name == "mxfp4" else {}
        return type(self._without_weights()).from_pretrained(
            None, config=config, state_dict=dict(self._stored), dtype=DTYPE, device_map=self._device, **options
        )

    def reference(self, dtype: torch.dtype) -> Any:
        """A dense model, which unpacks a weight only while it is used. In bf16 it has the format's float8 inputs."""
        model = self._without_weights().eval()
        model.set_experts_implementation("eager")
        with torch.device(self._device):
            model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
        for prefix, module in model.named_modules():
            empty = dict(module.named_parameters(recurse=False))
            own = {name: self._weights[f"{prefix}.{name}"] for name in empty}
            module.register_forward_pre_hook(functools.partial(_unpack, own, dtype))
            module.register_forward_hook(lambda module, *_, empty=empty: module._parameters.update(empty))
            weight = own.get("weight")
            if self._format.has_fp8_inputs and dtype == DTYPE and isinstance(weight, QuantizedWeight):
                module.register_forward_pre_hook(functools.partial(through_float8, weight))
        return model

    def _without_weights(self) -> Any:
        from transformers import AutoModelForCausalLM

        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(copy.deepcopy(self._config), dtype=DTYPE)

    def _draw(self, name: str, shape: torch.Size) -> Tensor | QuantizedWeight:
        if name.endswith(self._format.targets):  # transformers has gpt-oss's dense experts as `[E,K,N]`
            return weight_in(self._format_name, *(shape if len(shape) == 2 else (shape[0], shape[2], shape[1])))
        if name.endswith("norm.weight"):
            return torch.ones(shape, dtype=DTYPE)
        return normal(*shape, std=EMBEDDING_STD if "embed" in name else shape[-1] ** -0.5)


def _unpack(weights: dict[str, Tensor | QuantizedWeight], dtype: torch.dtype, module: nn.Module, _: Any) -> None:
    for name, weight in weights.items():
        dense: Any = (
            weight.to(dtype) if isinstance(weight, Tensor) else ops.dequantize(weight, dtype, backend="pytorch")
        )
        module._parameters[name] = dense.mT if dense.ndim == 3 else dense


def through_float8(weight: QuantizedWeight, module: nn.Module, args: tuple[Tensor]) -> Tensor:
    """A hook that rounds a layer's input as a checkpoint with float8 activations says."""
    return round_to_fp8(args[0], fp8_group=weight.block[1], backend="pytorch")
