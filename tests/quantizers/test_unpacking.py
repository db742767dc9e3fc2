"""compressed-tensors unpacks a model at its first forward pass. A patched one stays packed."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import tilegym
from tests.generation.helpers import both, prompt
from tests.helpers import DEVICE
from tests.quantizers.checkpoints import (
    SCHEMES,
    UNKNOWN_SCHEMES,
    compress,
    dense_model,
    dense_twin,
    dequantized,
    load,
    load_from,
)
from tests.transformers.models import assert_same, tokens

pytestmark = pytest.mark.usefixtures("reference")


def count_packed(model):
    return sum(name.endswith("weight_packed") for name in model.state_dict())


def test_it_is_held_off_until_unpatch():
    stock, model, ids = load("w4a16"), load("w4a16"), tokens(1, 5)
    attributes = [set(vars(module)) for module in model.modules()]
    assert_same(tilegym.patch(tilegym.patch(model))(ids).logits, stock(ids).logits)
    assert (count_packed(stock), count_packed(model)) == (0, 14)
    assert [set(vars(module)) for module in tilegym.unpatch(model).modules()] == attributes
    assert torch.equal(model(ids).logits, stock(ids).logits)
    assert count_packed(model) == 0


def test_a_copy_is_on_its_own():
    model = tilegym.patch(load("w4a16"))
    copied = copy.deepcopy(model)
    tilegym.unpatch(model)(tokens(1, 5))
    both(model, copied, **prompt(5), max_new_tokens=3)
    assert (count_packed(model), count_packed(copied)) == (0, 14)


def test_a_model_is_saved_as_packed_when_its_copy_has_unpacked(tmp_path):
    model, ids = tilegym.patch(load("w4a16")), tokens(1, 5)
    expected = tilegym.unpatch(copy.deepcopy(model))(ids).logits
    model.save_pretrained(tmp_path)
    assert_same(load_from(tmp_path)(ids).logits, expected)


@pytest.mark.parametrize("name", ["w4a16", "fp8-weights"])
def test_a_cast_after_patching(name):
    """It makes float8 codes another dtype, which only the library reads."""
    stock, model, ids = load(name).double(), tilegym.patch(load(name)).double(), tokens(1, 5)
    assert_same(model(ids).logits, stock(ids).logits)


def test_a_cast_of_mixed_formats(tmp_path):
    """It leaves the first layers' integers as they are."""
    groups = {
        "first": {"targets": ["re:.*self_attn.*_proj"], **SCHEMES["w4a16"]},
        "later": {"targets": ["re:.*mlp.*_proj"], **SCHEMES["fp8-weights"]},
    }
    compress(dense_model("llama"), tmp_path, groups)
    model, ids = tilegym.patch(load_from(tmp_path)), tokens(1, 5)
    expected = model(ids).logits
    assert count_packed(model) == 8
    assert_same(model.to(torch.float32)(ids).logits, expected)


def test_one_unknown_layer_has_all_unpacked(tmp_path):
    groups = {
        "known": {"targets": ["re:.*self_attn.*_proj"], **SCHEMES["w4a16"]},
        "unknown": {"targets": ["re:.*up_proj"], **UNKNOWN_SCHEMES["w3a16"]},
    }
    compress(dense_model("llama"), tmp_path, groups)
    model = tilegym.patch(load_from(tmp_path))
    assert (tilegym.report(model)["quantized"].swapped, tilegym.report(model)["quantized"].left_alone) == (8, 2)
    ids = tokens(1, 5)
    assert_same(model(ids).logits, load_from(tmp_path)(ids).logits)
    assert count_packed(model) == 0


def test_mixed_formats_and_a_quantised_head(tmp_path):
    groups = {
        "a": {"targets": ["re:.*(q|gate)_proj", "lm_head"], **SCHEMES["w4a16"]},
        "b": {"targets": ["re:.*(k|down)_proj"], **SCHEMES["w8a16"]},
    }
    compress(dense_model("llama"), tmp_path, groups, ignore=())
    model, ids = load_from(tmp_path), tokens(2, 5)
    twin = dense_twin(model)
    both(twin, tilegym.patch(model), **prompt(5), max_new_tokens=3)
    assert_same(model.train()(ids, labels=ids).loss, twin(ids, labels=ids).loss)
    assert count_packed(model) == 9


@pytest.mark.parametrize("name", ["w4a16", "fp8-weights", "nf4", "mxfp4"])
def test_torch_compile(name):
    model, ids = load(name), tokens(1, 5)
    twin = dense_twin(model)
    torch.compiler.reset()
    with torch.no_grad():
        actual = torch.compile(tilegym.patch(model), backend="eager", fullgraph=True)(ids, use_cache=False)
    assert_same(actual.logits, twin(ids).logits)


def test_a_model_that_has_run_is_left_as_it_is():
    model, ids = load("w4a16"), tokens(1, 5)
    expected = model(ids).logits
    assert_same(tilegym.patch(model)(ids).logits, expected)
    assert tilegym.report(model)["quantized"].notes == ("left to compressed-tensors: a layer is not packed",)


def test_a_router_that_reads_its_layers_weight_gets_no_bare_codes(tmp_path):
    sizes = {"vocab_size": 97, "hidden_size": 64, "num_layers": 1, "ffn_hidden_size": 64, "num_attention_heads": 4}
    sizes |= {"n_routed_experts": 4, "zero_expert_num": 4, "moe_topk": 2, "expert_ffn_hidden_size": 32}
    sizes |= dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "head_dim"), 16)
    dense = transformers.LongcatFlashForCausalLM(transformers.LongcatFlashConfig(**sizes, initializer_range=0.1))
    compress(dense, tmp_path, {"all": {"targets": ["re:.*(classifier|o_proj)"], **SCHEMES["fp8-weights"]}})
    model, ids = tilegym.patch(load_from(tmp_path)), tokens(1, 5)
    assert_same(model(ids, use_cache=False).logits, load_from(tmp_path)(ids, use_cache=False).logits)
    assert tilegym.report(model)["quantized"].notes == ()


@pytest.mark.parametrize("name", ["w4a16", "w8a16-bytes"])
def test_a_packed_weight_is_read_as_its_values_and_never_written(name):
    layer = tilegym.patch(load(name)).model.layers[0].mlp.up_proj
    expected, x = dequantized(layer)["weight"].float(), torch.randn(3, 128, device=DEVICE)
    for use in (lambda w: F.linear(x, weight=w), lambda w: w @ x.T, lambda w: x @ w.T, lambda w: w.to(x.dtype)):
        assert_same(use(layer.weight), use(expected))
    for change in (lambda w: w.zero_(), lambda w: torch.clamp_(w, 0), lambda w: setattr(w, "data", expected)):
        with pytest.raises(AttributeError, match=r"tilegym\.unpatch"):
            change(layer.weight)


def test_fp8_codes_that_the_model_does_not_read_stay_in_view():
    model = tilegym.patch(load("fp8-weights"))
    assert all(model.get_parameter(name) is x for name, x in model.named_parameters())
