"""Tiny checkpoints that each library wrote, and that library's own dequantisation."""

import copy
import functools
import json
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations import finegrained_fp8, mxfp4
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import tilegym
from tests.helpers import DEVICE, dev_module
from tests.transformers.models import tiny_model
from tilegym.bench.checkpoints import through_float8
from tilegym.transformers.quantizers import libraries

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "moe_intermediate_size": 64}

_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 64}
_FP8, _BY_TOKEN = {"num_bits": 8, "type": "float"}, {"strategy": "token", "dynamic": True}
_BY_GROUP = {"strategy": "group", "group_size": 64, "dynamic": True}
SCHEMES = {
    "w4a16": {"weights": _INT4 | {"group_size": 128}},
    "w4a16-asymmetric": {"weights": _INT4 | {"symmetric": False, "group_size": 32}},
    "w4a16-channel": {"weights": {"num_bits": 4, "strategy": "channel"}},
    "w8a16": {"weights": {"num_bits": 8, "strategy": "channel"}},
    "w8a16-asymmetric": {"weights": _INT4 | {"num_bits": 8, "symmetric": False}},
    "w8a16-bytes": {"weights": {"num_bits": 8, "strategy": "channel"}, "format": "naive-quantized"},
    "fp8-weights": {"weights": _FP8 | {"strategy": "tensor"}},
    "fp8-dynamic": {"weights": _FP8 | {"strategy": "channel"}, "input_activations": _FP8 | _BY_TOKEN},
    "fp8-block": {
        "weights": _FP8 | {"strategy": "block", "block_structure": [64, 64]},
        "input_activations": _FP8 | _BY_GROUP,
    },
}
UNKNOWN_SCHEMES = {
    "w3a16": {"weights": _INT4 | {"num_bits": 3}},
    "w8a8": {"weights": {"num_bits": 8, "strategy": "channel"}, "input_activations": {"num_bits": 8} | _BY_TOKEN},
    "outputs": {"weights": _INT4, "output_activations": {"num_bits": 8} | _BY_TOKEN},
}
BITSANDBYTES = ("nf4", "nf4-double", "fp4", "fp4-double")
TORCHAO = ("torchao-int8", "torchao-int8-groups", "torchao-float8")
FORMATS = (*BITSANDBYTES, *SCHEMES, *TORCHAO, "block-fp8", "block-fp8-experts", "mxfp4")

_FAMILIES = {"block-fp8-experts": "qwen3_moe", "mxfp4": "gpt_oss"}
_folder = tempfile.TemporaryDirectory()


def load(name, family=None, dtype=torch.float32, **options):
    family = family or _FAMILIES.get(name, "qwen2")
    if name == "mxfp4":
        options = {"quantization_config": tilegym.transformers.packed_mxfp4(), **options}
    return load_from(checkpoint(name, family), dtype, **options)


def load_from(path, dtype=torch.float32, **options):
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):  # it widens the weights on a CPU
        model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype, device_map=DEVICE, **options)
    model.generation_config.disable_compile = True
    for module in model.modules():  # some CPUs would have them repacked, in bf16
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


@functools.cache
def checkpoint(name, family):
    path = Path(_folder.name, name, family)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = dense_model(family)
    if name in SCHEMES | UNKNOWN_SCHEMES:
        compress(model, path, {"all": {"targets": ["Linear"], **(SCHEMES | UNKNOWN_SCHEMES)[name]}})
        return path
    model.save_pretrained(path / "dense")
    if name == "mxfp4":
        _rewrite(path, _as_mxfp4, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]})
    elif name.startswith("block-fp8"):
        _rewrite(path, _as_block_fp8, {"quant_method": "fp8", "weight_block_size": [64, 64]})
    else:
        load_from(path / "dense", quantization_config=_config(name)).save_pretrained(path)
    return path


def dense_model(family):
    sizes = SIZES | ({"q_lora_rank": 64, "kv_lora_rank": 64} if family == "deepseek_v2" else {})
    sizes |= {"shared_expert_intermediate_size": 64} if family == "qwen2_moe" else {}
    sizes |= {"hidden_size_per_layer_input": 64} if family == "gemma4_text" else {}
    model = tiny_model(family, **sizes).cpu()
    with torch.no_grad():  # as the layers are wider than usual
        for name, weight in model.named_parameters():
            weight.mul_(0.5 if weight.ndim > 1 and "embed" not in name else 1)
    return model


def compress(model, path, groups, ignore=("lm_head",), **options):
    """Round to nearest, with the library's own scales."""
    library, quantization = dev_module("compressed_tensors"), dev_module("compressed_tensors.quantization")
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore), **options)
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():
        for name in {"k_scale", "v_scale"} & layer._parameters.keys():
            getattr(layer, name).data.fill_(0.02)
        if hasattr(layer, "weight_scale"):
            args, scales = layer.quantization_scheme.weights, layer.weight_scale
            down, across = scales.shape if scales.ndim == 2 else (1, 1)
            blocks = layer.weight.detach().unflatten(1, (across, -1)).unflatten(0, (down, -1))
            found = quantization.utils.calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
            for target, values in zip((scales, layer.weight_zero_point), found, strict=True):
                target.data.copy_(values.reshape(target.shape))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(path)
    compressor.update_config(path)


def bitsandbytes_config(name):
    dev_module("bitsandbytes")
    kind, _, double = name.partition("-")
    options = {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": bool(double)}
    return transformers.BitsAndBytesConfig(load_in_4bit=True, **options)


def _config(name):
    if name in BITSANDBYTES:
        return bitsandbytes_config(name)
    ao = dev_module("torchao.quantization")
    configs = {
        "torchao-int8": lambda: ao.Int8WeightOnlyConfig(version=2),
        "torchao-int8-groups": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(64), version=2),
        "torchao-float8": ao.Float8WeightOnlyConfig,
        "torchao-w8a8": lambda: ao.Int8DynamicActivationInt8WeightConfig(version=2),
    }
    return transformers.TorchAoConfig(configs[name]())


def _rewrite(path, convert, quantization_config):
    tensors = {}
    for name, x in load_file(path / "dense/model.safetensors").items():
        tensors |= convert(name, x) or {name: x}
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    config = json.loads((path / "dense/config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | {"quantization_config": quantization_config}))


def _as_block_fp8(name, x):
    """Each expert on its own, as published checkpoints have them."""
    quantizer = mock.Mock(quantization_config=transformers.FineGrainedFP8Config(weight_block_size=(64, 64)))
    return name.endswith("_proj.weight") and finegrained_fp8.Fp8Quantize(quantizer)._quantize_one(name, x)


def _as_mxfp4(name, x):
    """transformers' quantiser needs a kernel from the Hub, so these are random bytes under gpt-oss's names."""
    if not name.endswith(("gate_up_proj", "down_proj")):
        return None
    shape, generator = (len(x), x.shape[2], x.shape[1] // 32), torch.Generator().manual_seed(sum(name.encode()))
    draw = functools.partial(torch.randint, dtype=torch.uint8, generator=generator)
    return {f"{name}_blocks": draw(256, (*shape, 16)), f"{name}_scales": draw(120, 123, shape)}


def dequantized(module):
    """By parameter, what the library makes of a module's weights. In float64, or fp32 if it has no more."""
    kind, weight = type(module).__name__, module._parameters.get("weight")
    if kind == "Linear4bit":
        state = copy.copy(weight.quant_state)
        state.dtype = torch.float32
        return {"weight": dev_module("bitsandbytes.functional").dequantize_4bit(weight.data, state)}
    if hasattr(module, "weight_scale"):
        scheme, tensors = module.quantization_scheme, dict(module.named_parameters())
        compressor = dev_module("compressed_tensors").BaseCompressor.get_value_from_registry(scheme.format)
        tensors["weight_scale"] = tensors["weight_scale"].double()
        return {"weight": compressor.decompress(tensors, scheme)["weight"]}
    if type(weight).__module__.startswith("torchao"):
        return {"weight": weight.dequantize(torch.float32)}
    if kind == "FP8Linear":
        return {"weight": _dequantize_fp8(weight, module.weight_scale_inv)}
    tensors, names = module._parameters, ("gate_up_proj", "down_proj")
    if kind == "FP8Experts":
        return {x: torch.stack([*map(_dequantize_fp8, tensors[x], tensors[f"{x}_scale_inv"])]) for x in names}
    if kind == "PackedExperts":
        convert = functools.partial(mxfp4.convert_moe_packed_tensors, dtype=torch.float64)
        return {x: convert(tensors[f"{x}_blocks"].data, tensors[f"{x}_scales"].data) for x in names}
    return {}


def _dequantize_fp8(codes, scales):
    return finegrained_fp8.Fp8Dequantize(None)._dequantize_one(codes.detach(), scales.detach(), torch.float64)


def dense_twin(model, dtype=torch.float32):
    """A stock model with the weights that the library dequantises."""
    config = copy.deepcopy(model.config)
    del config.quantization_config
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    twin = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options).to(model.device).eval()
    twin.generation_config.disable_compile = True
    with torch.no_grad():
        for name, module in twin.named_modules():
            source = model.get_submodule(name)
            known = dequantized(source)
            for key, target in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                target.copy_(known[key] if key in known else getattr(source, key))
    return twin


def round_inputs_like(model, *twins):
    """Where the model's checkpoint has FP8 activations, the dense twins get them too."""
    for path, layer in model.named_modules():
        stored = libraries.library_of(layer) and libraries.read(layer, is_thorough=True)
        for twin in twins if getattr(stored, "has_fp8_inputs", False) else ():
            twin.get_submodule(path).register_forward_pre_hook(functools.partial(through_float8, stored.weight))
