"""`apply_tilegym_kernel_to_<family>`, as programs for NVIDIA's TileGym call it."""

import inspect

import pytest
import torch
import transformers
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import tilegym
from tests.helpers import DEVICE
from tests.transformers.models import assert_same, each_family_if_thorough, layer_ops, ops_called, tiny_model, tokens
from tilegym.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_TILEGYM_FN, _apply_tilegym_kernel

POSITIONS = {
    **dict.fromkeys(("llama", "qwen2", "mistral", "phi3", "olmo3"), "swiglu attn model"),
    "qwen3": "swiglu attn gated_delta_rule model",
    "deepseek_v2": "swiglu attn moe model",
    "gemma3": "mlp attn model",
    "gpt_oss": "swiglu attn",
    "olmoe": "attn moe model",
    "lfm2_moe": "attn moe swiglu conv model",
}


def all_off(apply):
    return {name: False for name, each in inspect.signature(apply).parameters.items() if each.default is True}


@pytest.mark.parametrize("name", POSITIONS)
def test_the_order_of_the_parameters(name):
    parameters = inspect.signature(getattr(tilegym.transformers, f"apply_tilegym_kernel_to_{name}")).parameters.values()
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert positional == ["rope", "rms_norm", *POSITIONS[name].split(), "use_cutile"]


@each_family_if_thorough
@torch.no_grad()
def test_it_patches_a_given_model_or_those_built_later(family, tmp_path):
    apply = MODEL_TYPE_TO_APPLY_TILEGYM_FN[family]
    earlier, ids = tiny_model(family), tokens(1, 6)
    earlier.save_pretrained(tmp_path)
    try:
        apply(False)
        later = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    finally:
        apply(**all_off(apply))
    left_alone = {"rope", "add_rms_norm", *["fused_moe"] * (family == "gpt_oss")}
    assert ops_called(later) == layer_ops(family) - left_alone
    assert ops_called(earlier) == ops_called(tiny_model(family)) == set()
    assert_same(later(ids).logits, earlier(ids).logits)
    assert apply(model=earlier) is None
    assert "rope" in ops_called(earlier)


def test_by_model_type_it_takes_any_familys_switches(caplog):
    model = tiny_model("gemma2")
    _apply_tilegym_kernel("gemma2", model=model, swiglu=False, conv=True)
    assert ops_called(model) == {"rms_norm", "rope", "attention"}
    with pytest.raises(TypeError, match="swiglue"):
        _apply_tilegym_kernel("gemma2", model=model, swiglue=False)
    _apply_tilegym_kernel("gpt2")
    assert "no model is patched" in caplog.text


def test_a_float8_checkpoint_keeps_its_own_experts(tmp_path, monkeypatch):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    stock, apply = tiny_model("mixtral"), MODEL_TYPE_TO_APPLY_TILEGYM_FN["mixtral"]
    stock.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    tensors = {name: x.to(torch.float8_e4m3fn) if "_proj" in name else x for name, x in stock.state_dict().items()}
    stock.save_pretrained(tmp_path, state_dict=tensors)
    apply()
    try:
        model = type(stock).from_pretrained(tmp_path)
    finally:
        apply(**all_off(apply))
    assert model.config._experts_implementation != "tilegym"
    assert tilegym.report(model)["quantized"].left_alone == 0
    assert type(model.model.layers[0].mlp.experts).__name__ == "FP8Experts"
    assert tilegym.report(model)["attention"].swapped
