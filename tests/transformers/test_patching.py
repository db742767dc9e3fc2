"""Patching is per model and reversible, and leaves the rest of the ecosystem working."""

import copy
import functools
import gc
import importlib.metadata
import io
import pickle
import pkgutil
import subprocess
import sys
import weakref

import accelerate
import peft
import pytest
import torch
import transformers

import tilegym
from tests.helpers import DEVICE
from tests.transformers.models import (
    assert_same,
    each_family,
    each_family_only_if_thorough,
    ops_called,
    stock_and_patched,
    tiny_config,
    tiny_model,
    tokens,
)

pytestmark = pytest.mark.usefixtures("kernels")

OP_OF_SWITCH = {
    "rms_norm": "rms_norm",
    "rope": "rope",
    "mlp": "gated_linear",
    "attention": "attention",
    "moe": "fused_moe",
}


@each_family
def test_unpatch_leaves_no_trace(family):
    model, ids = tiny_model(family), tokens(1, 6)
    logits, attributes = model(ids).logits, [set(vars(module)) for module in model.modules()]
    assert tilegym.patch(tilegym.patch(model)) is model
    left_alone = [part.name for part in tilegym.report(model).parts if part.left_alone or not part.swapped]
    assert left_alone == []
    assert tilegym.unpatch(model) is model
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert ops_called(model) == set()
    assert torch.equal(model(ids).logits, logits)


@pytest.mark.parametrize("switch", OP_OF_SWITCH)
def test_each_switch_and_a_second_call_replaces_the_first(switch):
    _, model = stock_and_patched("qwen2_moe")
    tilegym.patch(model, **{switch: False})
    assert ops_called(model) == set(OP_OF_SWITCH.values()) - {OP_OF_SWITCH[switch]}
    part = tilegym.report(model)[switch]
    assert (part.swapped, part.notes) == (0, ("not switched on",))


def test_the_switch_for_recurrences():
    _, model = stock_and_patched("qwen3_5_text")
    swapped = ops_called(model)
    assert swapped - ops_called(tilegym.patch(model, recurrence=False)) == {"causal_conv1d", "chunk_gated_delta_rule"}
    assert "linear_attn is not wholly patched" in tilegym.report(model)["fast_generate"].notes[0]


def test_a_model_that_shares_the_config_is_untouched():
    config = tiny_config("qwen3_moe")
    first, second = (transformers.Qwen3MoeForCausalLM(config).to(DEVICE) for _ in range(2))
    tilegym.patch(first)
    assert ops_called(second) == set()
    assert first.config is first.model.config is first.model.layers[0].self_attn.config
    assert first.config is config
    assert config._attn_implementation == "sdpa"


def test_patching_only_the_decoder_with_a_static_cache():
    stock, ids = tiny_model("qwen3"), tokens(1, 6)
    stock.set_attn_implementation("sdpa")
    patched = copy.deepcopy(stock)
    tilegym.patch(patched.model)
    options = {
        "max_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
        "cache_implementation": "static",
    }
    assert_same(*(torch.stack(model.generate(ids, **options).logits) for model in (patched, stock)))


def test_weights_are_neither_copied_nor_renamed(tmp_path):
    model, ids = tiny_model("qwen2_moe"), tokens(1, 6)
    logits, before = model(ids).logits, {name: value.data_ptr() for name, value in model.state_dict().items()}
    tilegym.patch(model)(ids)
    assert {name: value.data_ptr() for name, value in model.state_dict().items()} == before
    assert not [value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value)]
    model.save_pretrained(tmp_path)
    assert "tilegym" not in (tmp_path / "config.json").read_text()
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)(ids).logits, logits)


def test_a_loaded_model_stays_patched_through_train_and_eval(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    had_hub_kernels = model.use_kernels
    tilegym.patch(model).train().eval()
    assert ops_called(model) == {"rms_norm", "rope", "attention", "gated_linear"}
    assert tilegym.unpatch(model).use_kernels == had_hub_kernels


@each_family_only_if_thorough
def test_every_family_survives_pickling_and_offloading(family):
    (stock, patched), ids = stock_and_patched(family), tokens(1, 6)
    model = pickle.loads(pickle.dumps(patched))
    # As `from_pretrained` does it. `cpu_offload` would copy the mapping through which Gemma 4's layers share keys.
    offloading = {"offload": True, "weights_map": model.state_dict(), "skip_keys": model._skip_keys_device_placement}
    accelerate.hooks.attach_align_device_hook(model, torch.device(DEVICE), **offloading)
    assert "attention" in ops_called(model)
    assert_same(model(ids).logits, stock(ids).logits)


def test_a_deep_copy_uses_its_own_weights():
    stock, patched = stock_and_patched("qwen2_moe")
    twin, ids = copy.deepcopy(patched), tokens(1, 6)
    for parameter in patched.parameters():
        parameter.zero_()
    tilegym.unpatch(patched)
    assert ops_called(twin) == set(OP_OF_SWITCH.values())
    assert_same(twin(ids).logits, stock(ids).logits)


def test_a_pickled_model_runs_in_a_new_process():
    stock, patched = (model.cpu() for model in stock_and_patched("gemma2"))
    ids, saved = tokens(1, 6).cpu(), io.BytesIO()
    torch.save((patched, ids, stock(ids).logits), saved)
    program = (
        "import io, sys, torch\n"
        "model, ids, logits = torch.load(io.BytesIO(sys.stdin.buffer.read()), weights_only=False)\n"
        "torch.testing.assert_close(model(ids).logits, logits)"
    )
    subprocess.run([sys.executable, "-c", program], input=saved.getvalue(), check=True)


@pytest.mark.parametrize("patch_first", [True, False], ids=["before", "after"])
def test_offloading_with_accelerate(patch_first):
    stock, ids = tiny_model("qwen2_moe"), tokens(1, 6)
    model = copy.deepcopy(stock)
    steps = [tilegym.patch, lambda model: accelerate.cpu_offload(model, torch.device(DEVICE))]
    for step in steps if patch_first else reversed(steps):
        step(model)
    assert ops_called(model) == {"rms_norm", "rope", "attention", "gated_activation", "fused_moe"}
    assert_same(model(ids).logits, stock(ids).logits)
    assert ops_called(tilegym.unpatch(model)) == set()
    assert_same(model(ids).logits, stock(ids).logits)


def test_lora_adapters_are_not_bypassed():
    config = peft.LoraConfig(target_modules=["gate_proj", "q_proj"], init_lora_weights=False)
    stock, ids = peft.get_peft_model(tiny_model("qwen2"), config), tokens(1, 6)
    patched = tilegym.patch(copy.deepcopy(stock))
    assert_same(patched(ids).logits, stock(ids).logits)
    assert tilegym.report(patched)["mlp"].notes == ()
    config = peft.LoraConfig(target_modules=["gate_proj"], use_dora=True)
    assert "adapter" in tilegym.report(tilegym.patch(peft.get_peft_model(tiny_model("qwen2"), config)))["mlp"].notes[0]


@pytest.mark.parametrize("target", ["up_proj", "act_fn"])
def test_hooks_inside_the_mlp_still_run(target):
    models, ids = stock_and_patched("llama"), tokens(1, 6)
    for model in models:
        model.model.layers[0].mlp.get_submodule(target).register_forward_hook(lambda _, args, out: 2 * out)
    assert_same(*(model(ids).logits for model in models))


def test_another_librarys_forward_is_left_alone():
    model = tiny_model("llama")
    theirs = model.model.norm.forward = lambda x: x
    tilegym.patch(model)
    assert tilegym.report(model)["rms_norm"] == tilegym.transformers.PartReport(
        "rms_norm", 4, 1, ("other code has replaced its forward",)
    )
    assert tilegym.unpatch(model).model.norm.forward is theirs


@pytest.mark.parametrize(
    ("target", "parts"),
    [
        ("LlamaMLP.forward", ["mlp"]),
        ("LlamaAttention.forward", ["rope", "attention"]),
        ("apply_rotary_pos_emb", ["rope"]),
    ],
)
def test_a_process_wide_change_is_left_alone(target, parts, monkeypatch):
    path = f"transformers.models.llama.modeling_llama.{target}"
    original = pkgutil.resolve_name(path)
    monkeypatch.setattr(path, functools.wraps(original, updated=())(lambda *args, **kwargs: original(*args, **kwargs)))
    _, model = stock_and_patched("llama")
    assert [part.name for part in tilegym.report(model).parts if part.left_alone] == parts


def test_a_config_that_asks_for_attention_weights_still_saves(tmp_path):
    model = tiny_model("llama")
    model.config.output_attentions = True
    tilegym.patch(model).save_pretrained(tmp_path)
    assert len(model(tokens(1, 3)).attentions) == 2


def test_a_data_parallel_replica_uses_its_own_weights():
    norm = stock_and_patched("llama")[1].model.norm
    replica = norm._replicate_for_data_parallel()
    replica.weight = torch.zeros_like(norm.weight)
    assert not replica(norm.weight[None]).any()


def test_unpatch_works_under_a_later_wrapper():
    _, model = stock_and_patched("llama")
    inner = model.model.norm.forward
    model.model.norm.forward = lambda x: inner(x)
    assert ops_called(tilegym.unpatch(model)) == set()


def test_an_unknown_activation_is_left_alone():
    _, model = stock_and_patched("qwen2_moe", hidden_act="relu")
    assert ops_called(model) == {"rms_norm", "rope", "attention"}
    assert tilegym.report(model)["moe"].notes == ("there is no kernel for ReLU",)


def test_a_deleted_model_is_freed_at_once():
    model = tilegym.patch(tiny_model("qwen2_moe"))
    model.generate(tokens(1, 3), max_new_tokens=2)
    watched = [weakref.ref(x) for x in (model, *model.parameters())]
    gc.disable()
    try:
        del model
        assert not any(reference() is not None for reference in watched)
    finally:
        gc.enable()


def test_a_method_outlives_the_last_reference_to_its_model():
    stock, ids = tiny_model("llama"), tokens(1, 3)
    generate, forward = tilegym.patch(copy.deepcopy(stock)).generate, tilegym.patch(copy.deepcopy(stock)).forward
    assert generate(ids, max_new_tokens=3).tolist() == stock.generate(ids, max_new_tokens=3).tolist()
    assert tilegym.report(generate.__self__.module()) == tilegym.report(tilegym.patch(copy.deepcopy(stock)))
    assert_same(forward(ids).logits, stock(ids).logits)


def test_refusals(monkeypatch):
    t5 = transformers.T5Model(transformers.T5Config(num_layers=1, d_model=8, num_heads=1, vocab_size=8))
    with pytest.raises(ValueError, match="'t5' is not supported"):
        tilegym.patch(t5)
    for not_a_model in ("Qwen/Qwen2-7B", torch.nn.Linear(1, 1)):
        with pytest.raises(TypeError, match="expected a transformers model"):
            tilegym.patch(not_a_model)
    model = tiny_model("llama")
    with pytest.raises(TypeError, match="rope: expected a bool"):
        tilegym.patch(model, rope="no")
    with pytest.raises(ValueError, match="expected a qwen2 model"):
        tilegym.transformers.apply_tilegym_kernel_to_qwen2(model=model)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "5.9.0")
    with pytest.raises(ImportError, match=r"5\.17 or later"):
        tilegym.patch(model)
    assert ops_called(model) == set()


def test_a_quantisers_experts_keep_their_setting():
    model = tiny_model("mixtral")
    setting, model.model.layers[1].mlp.experts = model.config._experts_implementation, torch.nn.Identity()
    row = tilegym.report(tilegym.patch(model))["moe"]
    assert (row.swapped, row.left_alone, model.config._experts_implementation) == (0, 2, setting)
    assert "Identity" in row.notes[0]


def test_layers_that_are_compiled_one_by_one_share_a_graph():
    (stock, patched), ids, graphs = stock_and_patched("llama", num_hidden_layers=3), tokens(1, 6), []
    torch.compiler.reset()

    def count(graph, _):
        graphs.append(graph)
        return graph

    for layer in patched.model.layers:
        layer.compile(fullgraph=True, backend=count)
    assert_same(patched(ids, use_cache=False).logits, stock(ids).logits)
    assert len(graphs) == 1


def test_export():
    (stock, patched), ids = stock_and_patched("llama", num_hidden_layers=1), tokens(1, 6)
    exported = torch.export.export(patched, (ids,), {"use_cache": False}).module()
    assert_same(exported(ids, use_cache=False).logits, stock(ids).logits)
