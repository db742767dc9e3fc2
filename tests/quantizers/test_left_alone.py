"""What is left to its library, and named."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

import tilegym
from tests.generation.helpers import EVERYTHING, assert_same_output, prompt, why_not_fast
from tests.helpers import ON_GPU, dev_module
from tests.quantizers.checkpoints import SCHEMES, checkpoint, compress, dense_model, load, load_from
from tests.transformers.models import assert_same, tokens
from tilegym.testing import relative_error


def assert_left_alone(make, cause):
    stock, model, given = make(), tilegym.patch(make()), {**prompt(5), "max_new_tokens": 3, **EVERYTHING}
    row = tilegym.report(model)["quantized"]
    assert row.left_alone
    assert cause in "; ".join(row.notes)
    assert why_not_fast(model)
    actual, expected = model.generate(**given), stock.generate(**given)
    # Where activations are quantised, a rounding that falls the other way is a large step.
    assert relative_error(actual.logits[0], expected.logits[0]) < (2e-2 if "quantises" in cause else 2e-5)
    return model


@pytest.mark.parametrize(
    ("name", "cause"),
    [("w3a16", "int3"), ("w8a8", "inputs to int8"), ("outputs", "outputs to int8"), ("torchao-w8a8", "inputs to int8")],
)
def test_other_schemes(name, cause, reference):
    assert_left_alone(lambda: load(name), f"quantises its {cause}" if " " in cause else cause)


def test_a_quantised_cache_is_kept_beside_packed_weights(tmp_path, reference):
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    compress(
        dense_model("llama"), tmp_path, {"all": {"targets": ["Linear"], **SCHEMES["w4a16"]}}, kv_cache_scheme=cache
    )
    model = assert_left_alone(lambda: load_from(tmp_path), "quantises its cache")
    assert hasattr(model.model.layers[0].mlp.up_proj, "weight_packed")
    keys = model(tokens(1, 4), use_cache=True).to_tuple()[1].layers[0].keys / 0.02
    assert_same(keys, keys.to(torch.float8_e4m3fn).float())


def test_bitsandbytes_blocks_that_straddle_rows(reference):
    bnb = dev_module("bitsandbytes")

    def make():
        model = load("nf4")
        layer = model.model.layers[1].mlp.up_proj
        dense = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        layer.weight = bnb.nn.Params4bit(dense, blocksize=256, quant_type="nf4").to(dense.device)
        return model

    assert_left_alone(make, "blocks of 256 that straddle its rows of 128")


def test_bitsandbytes_layout_for_the_cpu(reference):
    model = load("nf4").cpu()
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data, _ = dev_module("bitsandbytes.functional")._convert_weight_packed_for_cpu(
        weight.data, weight.quant_state
    )
    assert "repacked for the CPU" in tilegym.report(tilegym.patch(model))["quantized"].notes[0]


def test_bitsandbytes_8_bits(reference):
    config, path = transformers.BitsAndBytesConfig(load_in_8bit=True), checkpoint("nf4", "qwen2") / "dense"
    model = tilegym.patch(load_from(path, quantization_config=config))
    row = tilegym.report(model)["quantized"]
    assert (row.swapped, row.notes) == (0, ("left to bitsandbytes: a layer is a Linear8bitLt",))


def test_the_hubs_layout_of_mxfp4_is_never_read(reference):
    model = dense_model("gpt_oss")
    model.model.layers[0].mlp.experts = Mxfp4GptOssExperts(model.config)
    assert tilegym.report(tilegym.patch(model))["quantized"].swapped == 0
    assert "layout of the Hub's kernels" in why_not_fast(model)


def test_packed_mxfp4_needs_such_a_checkpoint():
    with pytest.raises(ValueError, match="not quantised"):
        load_from(checkpoint("mxfp4", "gpt_oss") / "dense", quantization_config=tilegym.transformers.packed_mxfp4())


@pytest.mark.parametrize("missing", ["down_proj_blocks", "gate_up_proj_scales", "down_proj_bias"])
def test_packed_mxfp4_leaves_no_junk_for_a_missing_tensor(missing, tmp_path):
    shutil.copy((source := checkpoint("mxfp4", "gpt_oss")) / "config.json", tmp_path)
    tensors = load_file(source / "model.safetensors")
    del tensors[f"model.layers.1.mlp.experts.{missing}"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=f"nothing for .*{missing}.*without packed_mxfp4"):
        load_from(tmp_path, quantization_config=tilegym.transformers.packed_mxfp4())


def test_packed_mxfp4_refuses_other_families(tmp_path):
    model = dense_model("qwen3_moe")
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no quantised experts of gpt-oss"):
        load_from(tmp_path, quantization_config=tilegym.transformers.packed_mxfp4())


def test_packed_mxfp4_saves_an_ordinary_checkpoint(tmp_path):
    model, ids = load("mxfp4"), tokens(1, 5)
    model.save_pretrained(tmp_path)
    widened = load_from(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True)).float()
    assert_same(model(ids).logits, widened(ids).logits)


def test_the_switch(reference):
    model = tilegym.patch(load("nf4"), quantized=False)
    assert tilegym.report(model)["quantized"].notes == ("not switched on",)
    assert "not patched" in why_not_fast(model)


@pytest.mark.skipif(ON_GPU, reason="it is about a machine with no kernels")
@pytest.mark.parametrize("name", ["nf4", "w4a16"])
def test_with_no_kernels_the_library_is_faster(name):
    stock, model, given = load(name), tilegym.patch(load(name)), {**prompt(5), "max_new_tokens": 3, **EVERYTHING}
    assert tilegym.report(model)["quantized"].notes == ("with no kernel on cpu, its library runs it",)
    with tilegym.record_calls() as calls:
        assert_same_output(model.generate(**given), stock.generate(**given))
    assert not [op for op, _ in calls if "quantize" in op]
