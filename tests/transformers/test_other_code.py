"""What the caller or another library changes, before or after `patch`, has the effect that it has on a stock model."""

import copy
import functools
import pkgutil
import types

import peft
import pytest
import torch
import transformers
from transformers import masking_utils

import tilegym
from tests.generation.helpers import EVERYTHING, assert_same_output, both, prompt
from tests.transformers.models import CACHE, assert_same, ops_called, stock_and_patched, tiny_model, tokens

pytestmark = pytest.mark.usefixtures("kernels")


def assert_alike(stock, patched):
    given, ids = prompt(7, 4), tokens(1, 6)
    assert_same(*(model(**given).logits[:, -4:] for model in (patched, stock)))
    assert_same(*(model(ids).logits for model in (patched, stock)))
    assert_same_output(*(model.generate(**given, max_new_tokens=3, **EVERYTHING) for model in (patched, stock)))


def scale(function):
    """Its result, or the first of them, times 1.5."""

    @functools.wraps(function, updated=())
    def scaled(*args, **kwargs):
        result = function(*args, **kwargs)
        return (1.5 * result[0], *result[1:]) if isinstance(result, tuple) else 1.5 * result

    return scaled


def see_all(_):
    return lambda inputs_embeds, **_: inputs_embeds.new_zeros(1, 1, 1, 1)


def scaled_registry(_):
    return types.SimpleNamespace(get_interface=lambda name, eager: scale(eager))


def in_model(family, name):
    return f"transformers.models.{family}.modeling_{family}.{name}"


def test_a_setting_changed_through_an_earlier_reference():
    stock, patched = tiny_model("mistral"), tiny_model("mistral")
    patched.load_state_dict(stock.state_dict())
    config = patched.config
    both(stock, tilegym.patch(patched), **prompt(7))
    stock.config.sliding_window = config.sliding_window = 2
    assert_alike(stock, patched)


@pytest.mark.parametrize(
    ("family", "target", "change"),
    [
        *(("llama", in_model("llama", name), scale) for name in ("apply_rotary_pos_emb", "rotate_half", "repeat_kv")),
        *(("llama", in_model("llama", f"Llama{name}.forward"), scale) for name in ("RMSNorm", "MLP", "Attention")),
        ("llama", in_model("llama", "LlamaDecoderLayer.forward"), scale),
        ("llama", in_model("llama", "eager_attention_forward"), scale),
        ("llama", in_model("llama", "create_causal_mask"), see_all),
        (
            "llama",
            "transformers.masking_utils.causal_mask_function",
            lambda _: lambda b, h, q, k: (k <= q) & (k > q - 3),
        ),
        ("llama", in_model("llama", "create_causal_mask"), lambda _: lambda **_: None),
        ("llama", in_model("llama", "create_causal_mask"), lambda _: masking_utils.create_bidirectional_mask),
        (
            "llama",
            "transformers.masking_utils.sdpa_mask",
            lambda stock: lambda **x: stock(**x).logical_or(torch.tensor(True)),
        ),
        ("llama", in_model("llama", "ALL_ATTENTION_FUNCTIONS"), scaled_registry),
        ("llama", "transformers.activations.SiLUActivation.forward", scale),
        ("llama", "torch.nn.Linear.forward", scale),
        ("mixtral", in_model("mixtral", "MixtralExperts.forward"), scale),
        ("qwen3_5_text", in_model("qwen3_5", "l2norm"), scale),
        ("qwen3_5_text", in_model("qwen3_5", "causal_conv1d_fn"), scale),
        ("qwen3_5_text", in_model("qwen3_5", "apply_mask_to_padding_states"), scale),
    ],
    ids=lambda value: value.rpartition("modeling_")[2] if isinstance(value, str) else "",
)
def test_code_that_is_replaced_after_patching_and_then_put_back(family, target, change, monkeypatch):
    (stock, patched), ids = stock_and_patched(family), tokens(1, 6)
    with tilegym.use_backend("pytorch"):
        before, called = patched(ids).logits, ops_called(patched)
        with monkeypatch.context() as patches:
            patches.setattr(target, change(pkgutil.resolve_name(target)))
            assert not torch.allclose(stock(ids).logits, before, atol=1e-4)
            assert_alike(stock, patched)
        assert torch.equal(patched(ids).logits, before)
        assert ops_called(patched) == called


@pytest.mark.parametrize("name", ["rotate_half", "LlamaRMSNorm.forward"])
def test_a_compiled_model_notices(name, monkeypatch):
    (stock, patched), ids, target = (
        stock_and_patched("llama", num_hidden_layers=1),
        tokens(1, 6),
        in_model("llama", name),
    )
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="eager", fullgraph=True)
    compiled(ids, use_cache=False)
    monkeypatch.setattr(target, scale(pkgutil.resolve_name(target)))
    assert_same(compiled(ids, use_cache=False).logits, stock(ids).logits)


def test_a_replaced_class(monkeypatch):
    _, patched = stock_and_patched("llama")
    patched(tokens(1, 3))
    monkeypatch.setattr(in_model("llama", "DynamicCache"), kind := type("Own", (transformers.DynamicCache,), {}))
    assert type(patched(tokens(1, 3))[CACHE]) is kind


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_no_mask_means_what_it_does_to_the_stock_attention(attention):
    stock, ids = tiny_model("qwen3"), tokens(1, 6)
    stock.set_attn_implementation(attention)
    models = tilegym.patch(copy.deepcopy(stock)), stock
    assert_same(*(model(ids, attention_mask={"full_attention": None}).logits for model in models))


def test_a_function_from_another_family(monkeypatch):
    models = stock_and_patched("gemma")
    monkeypatch.setattr(
        in_model("gemma", "apply_rotary_pos_emb"), pkgutil.resolve_name(in_model("cohere", "apply_rotary_pos_emb"))
    )
    assert_alike(*models)


@pytest.mark.parametrize("where", ["registry", "torch"])
def test_a_replaced_sdpa(where, monkeypatch):
    stock = tiny_model("llama")
    stock.set_attn_implementation("sdpa")
    patched, registry = tilegym.patch(copy.deepcopy(stock)), transformers.AttentionInterface._global_mapping
    assert "attention" in ops_called(patched)
    if where == "registry":
        monkeypatch.setitem(registry, "sdpa", scale(registry["sdpa"]))
    else:
        monkeypatch.setattr(
            torch.nn.functional, "scaled_dot_product_attention", scale(torch._C._nn.scaled_dot_product_attention)
        )
    assert_alike(stock, patched)


def test_an_implementation_chosen_after_patching():
    stock, patched = stock_and_patched("mixtral")
    patched.set_attn_implementation("sdpa")
    patched.set_experts_implementation("batched_mm")
    assert ops_called(patched) == {"rms_norm", "rope"}
    assert_alike(stock, patched)


def test_an_attention_with_a_forward_of_its_own_gets_the_stock_mask():
    models = stock_and_patched("llama")
    for model in models:
        attention = model.model.layers[1].self_attn
        attention.forward = types.MethodType(scale(type(attention).forward), attention)
    assert_alike(*models)


@pytest.mark.parametrize("where", ["layers.1", "layers.1.self_attn"])
def test_a_hook_that_edits_the_mask(where):
    def hide_a_key(_, args, kwargs):
        mask = kwargs["attention_mask"].clone()
        mask[..., 4] = -1e9
        return args, kwargs | {"attention_mask": mask}

    models = stock_and_patched("llama")
    for model in models:
        model.model.get_submodule(where).register_forward_pre_hook(hide_a_key, with_kwargs=True)
    assert_alike(*models)


def test_a_hook_on_the_experts_activation():
    models = stock_and_patched("mixtral")
    for model in models:
        model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda _, args, out: 2 * out)
    assert_alike(*models)


def test_a_replaced_loss(monkeypatch):
    models, ids = stock_and_patched("llama"), tokens(1, 6)
    target = "transformers.loss.loss_utils.fixed_cross_entropy"
    monkeypatch.setattr(target, scale(pkgutil.resolve_name(target)))
    with torch.enable_grad():
        assert_same(*(model.train()(ids, labels=ids).loss for model in models))


@pytest.mark.parametrize("saved", ["self_attn", "mlp"])
@pytest.mark.parametrize("then", [tilegym.unpatch, functools.partial(tilegym.patch, attention=False), tilegym.patch])
def test_modules_that_peft_has_copied(then, saved):
    config = peft.LoraConfig(target_modules=["lm_head"], modules_to_save=[saved])
    stock, patched = stock_and_patched("qwen2_moe")
    adapted = peft.get_peft_model(patched, config)
    assert_alike(stock, adapted)
    assert_alike(stock, then(adapted.merge_and_unload()))


@pytest.mark.parametrize("patch_first", [True, False], ids=["before", "after"])
def test_a_lora_on_the_experts_parameters(patch_first):
    def adapted(model):
        torch.manual_seed(1)
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False)
        )

    base = tiny_model("mixtral")
    stock = adapted(copy.deepcopy(base))
    patched = adapted(tilegym.patch(base)) if patch_first else tilegym.patch(adapted(base))
    assert "fused_moe" in ops_called(patched)
    assert tilegym.report(patched)["moe"] == tilegym.transformers.PartReport("moe", 2, 0, ())
    assert_alike(stock, patched)
