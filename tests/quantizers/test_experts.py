"""compressed-tensors' experts, loaded with `packed_experts()`."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import tilegym
from tests.generation.helpers import EVERYTHING, both, generate_fast, prompt
from tests.quantizers.checkpoints import (
    SCHEMES,
    UNKNOWN_SCHEMES,
    compress,
    dense_model,
    dequantized,
    load_from,
    round_inputs_like,
)
from tests.quantizers.test_formats import assert_same_bytes, median_error
from tests.transformers.models import assert_same, tokens
from tilegym.transformers import packed_experts

_BY_TENSOR = SCHEMES["fp8-weights"]["weights"]
ALL = SCHEMES | UNKNOWN_SCHEMES | {"fp8-static": {"weights": _BY_TENSOR, "input_activations": _BY_TENSOR}}
ALL["w4a16"] = {"weights": SCHEMES["w4a16"]["weights"] | {"group_size": 32}}
KNOWN = [name for name in ALL if name not in UNKNOWN_SCHEMES]


def write(path, name, family="qwen3_moe", targets=("Linear",), ignore=(), **groups):
    """A checkpoint with a layer for each expert's matrices, as published. Returns its dequantised twin."""
    model = dense_model(family)
    twin = copy.deepcopy(model)
    names = ("w1", "w3", "w2") if family in ("mixtral", "lfm2_moe") else ("gate_proj", "up_proj", "down_proj")
    places = [key for key, _ in model.named_modules() if key.endswith(".experts")]
    for key in places:
        joined = model.get_submodule(key)
        matrices = zip(*joined.gate_up_proj.chunk(2, 1), joined.down_proj, strict=True)
        experts = [nn.ModuleDict(dict(zip(names, map(linear, each), strict=True))) for each in matrices]
        model.set_submodule(key, nn.ModuleList(experts))
    compress(model, path, {"all": {"targets": list(targets), **ALL[name]}, **groups}, ignore=("lm_head", *ignore))

    def weight(layer):
        return dequantized(layer).get("weight", layer._parameters.get("weight")).float()

    for key, layer in twin.named_modules():
        if key in places:
            gate, up, down = (torch.stack([weight(each[x]) for each in model.get_submodule(key)]) for x in names)
            layer.gate_up_proj.data, layer.down_proj.data = torch.cat((gate, up), 1), down
        elif type(layer) is nn.Linear:
            layer.weight.data = weight(model.get_submodule(key))
    return twin


def linear(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight.detach().clone()
    return layer


def load_packed(path, dtype=torch.float32):
    return load_from(path, dtype, quantization_config=packed_experts())


def assert_runs_as(twin, model):
    ids = tokens(2, 5)
    row = tilegym.report(tilegym.patch(model))["quantized"]
    assert (row.left_alone, row.notes) == (0, ())
    with tilegym.record_calls() as calls:
        assert_same(model(ids).logits, twin.to(model.device)(ids).logits)
    assert "dequantize" in {op for op, _ in calls}
    both(twin, model, **prompt(3, 6), max_new_tokens=3)


@pytest.mark.parametrize(
    ("name", "family"),
    [(name, "qwen3_moe") for name in KNOWN] + [("w4a16", x) for x in ("mixtral", "qwen2_moe", "deepseek_v2", "olmoe")],
)
def test_they_run_packed_and_save_what_was_loaded(name, family, tmp_path, reference):
    twin, model = write(tmp_path, name, family), load_packed(tmp_path)
    assert_runs_as(twin, model)
    model.save_pretrained(tmp_path / "saved")
    assert_same_bytes(load_file(tmp_path / "saved/model.safetensors"), load_file(tmp_path / "model.safetensors"))
    config = json.loads((tmp_path / "saved/config.json").read_text())
    assert config["quantization_config"]["quant_method"] == "compressed-tensors"
    assert_runs_as(twin, load_packed(tmp_path / "saved"))


@pytest.mark.parametrize("name", ["w4a16", "fp8-dynamic"])
@pytest.mark.parametrize("scope", [{"targets": ["re:.*experts.*"]}, {"ignore": [r"re:.*layers\.0\.mlp.*"]}], ids=str)
def test_only_some_layers_are_quantised(name, scope, tmp_path, reference):
    assert_runs_as(write(tmp_path, name, "olmoe", **scope), load_packed(tmp_path))


def test_an_unpatched_model_gives_what_transformers_own_does(tmp_path):
    write(tmp_path, "w4a16")
    ids = tokens(1, 5)
    widened = load_from(tmp_path, quantization_config=transformers.CompressedTensorsConfig(dequantize=True))
    assert_same(load_packed(tmp_path)(ids).logits, widened.float()(ids).logits)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x == "w4a16-asymmetric" else pytest.mark.thorough) for x in KNOWN]
)
def test_the_kernels_in_bf16(name, tmp_path, kernels):
    exact, model = write(tmp_path, name), tilegym.patch(load_packed(tmp_path, torch.bfloat16))
    round_inputs_like(model, exact)
    with tilegym.record_calls() as calls:
        output = generate_fast(model, **prompt(5, 5), max_new_tokens=3, **EVERYTHING)
    assert {backend for op, backend in calls if op == "quantized_moe"} in ({"cutile"}, {"cuda"}, {"cutile", "cuda"})
    expected, theirs = (
        exact.to(model.device, x)(output.sequences).logits[:, 4:-1] for x in (torch.float32, model.dtype)
    )
    assert median_error(torch.stack(output.logits, 1), expected) < 2 * median_error(theirs, expected)


@pytest.mark.parametrize(
    ("name", "scope", "message"),
    [
        ("w3a16", {}, "holds int3"),
        ("w8a8", {}, "inputs to int8"),
        ("w4a16", {"ignore": ["re:.*down_proj"]}, "only in part"),
        ("w4a16", {"ignore": ["re:.*experts.*"]}, "no quantised experts"),
    ],
)
def test_what_it_cannot_read_is_refused(name, scope, message, tmp_path):
    write(tmp_path, name, **scope)
    with pytest.raises(ValueError, match=f"{message}.*without packed_experts"):
        load_packed(tmp_path)


@pytest.mark.parametrize(("family", "target"), [("qwen3_moe", r"re:.*experts\.1\..*"), ("mixtral", "re:.*w2")])
def test_zero_points_of_only_some_are_not_dropped(family, target, tmp_path):
    write(tmp_path, "w4a16", family, some={"targets": [target], **SCHEMES["w4a16-asymmetric"]})
    with pytest.raises(ValueError, match=r"weight_zero_point belongs to another scheme.*without packed_experts"):
        load_packed(tmp_path)


def test_the_down_projections_may_have_their_own_scheme(tmp_path, reference):
    twin = write(tmp_path, "w4a16", some={"targets": ["re:.*down_proj"], **SCHEMES["w4a16-asymmetric"]})
    assert_runs_as(twin, load_packed(tmp_path))


@pytest.mark.parametrize(
    ("family", "kind", "message"),
    [("deepseek_v4", "DeepseekV4Experts", "gate of its own"), ("muse_spark", "MuseSparkExperts", "norm after it")],
)
def test_experts_that_compute_more_are_refused(family, kind, message, tmp_path, monkeypatch):
    experts = getattr(pytest.importorskip(f"transformers.models.{family}.modeling_{family}"), kind)
    init = Qwen3MoeSparseMoeBlock.__init__

    def init_with_those(block, config):
        init(block, config)
        config = copy.copy(config)
        config.swiglu_limit, config.post_norm_eps = 1.0, 1e-6
        config.moe_hidden_size, config.intermediate_size = config.hidden_size, config.moe_intermediate_size
        block.experts = experts(config)

    write(tmp_path, "w4a16")
    monkeypatch.setattr(Qwen3MoeSparseMoeBlock, "__init__", init_with_those)
    with pytest.raises(ValueError, match=f"{message}.*without packed_experts"):
        load_packed(tmp_path)


def test_missing_tensors_and_a_dense_checkpoint_are_refused(tmp_path):
    write(tmp_path, "w4a16").save_pretrained(tmp_path / "dense")
    tensors = load_file(file := tmp_path / "model.safetensors")
    kept = {key: x.clone() for key, x in tensors.items() if not key.endswith("down_proj.weight_scale")}
    save_file(kept, file, {"format": "pt"})
    with pytest.raises(ValueError, match=r"nothing for .*down_proj_scale"):
        load_packed(tmp_path)
    with pytest.raises(ValueError, match="not quantised"):
        load_packed(tmp_path / "dense")
