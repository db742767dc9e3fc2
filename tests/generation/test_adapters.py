"""PEFT's LoRA on the engine gives PEFT's own results."""

import copy

import peft
import pytest
import torch

import tilegym
from tests.generation.helpers import EVERYTHING, assert_same_output, both, generate_fast, prompt, why_not_fast
from tests.generation.test_batching import alone, answers
from tests.generation.test_ordinary_loop import assert_takes_the_ordinary_loop
from tests.transformers.models import each_family, tiny_model, tokens
from tilegym.engine import graphs
from tilegym.testing import relative_error
from tilegym.transformers.generation.state import state_of_model

# These two are not multiplied as a layer is: one is absorbed into the queries, and one runs in the model's own code.
LEFT_TO_PEFT = ["kv_b_proj", "per_layer_model_projection"]


def lora(**options):
    usual = {"r": 4, "lora_alpha": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.LoraConfig(**{**usual, "target_modules": ["q_proj", "v_proj", "up_proj", "down_proj"], **options})


def adapted(family="llama", *others, sizes=(), **options):
    stock = peft.get_peft_model(tiny_model(family, **dict(sizes)), lora(**options))
    for name, config in zip("bcd", others, strict=False):
        stock.add_adapter(name, config)
    with torch.no_grad():
        for name, weight in stock.named_parameters():
            if "magnitude" in name:
                weight.mul_(torch.rand_like(weight) + 0.5)
    return stock.eval(), tilegym.patch(copy.deepcopy(stock))


@each_family
def test_on_every_projection(family):
    layers = {name for name, module in tiny_model(family).named_modules() if type(module) is torch.nn.Linear}
    targets = [name for name in layers if "vision" not in name and not name.endswith((*LEFT_TO_PEFT, "lm_head"))]
    models = adapted(family, target_modules=targets)
    if models[0].peft_config["default"].target_parameters:  # before 0.22, PEFT takes an MLP's names for the experts'
        models = adapted(family, target_modules=[name for name in targets if ".mlp." not in name])
    both(*models, **prompt(6, 6), max_new_tokens=4)


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "rank_pattern": {"v_proj": 7}, "alpha_pattern": {"up_proj": 9}},
        {"target_modules": ["lm_head", "o_proj"], "lora_dropout": 0.5},
        {"lora_bias": True},
        {"use_dora": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_options(options, has_bias):
    both(*adapted(sizes={"attention_bias": has_bias, "mlp_bias": has_bias}, **options), **prompt(6, 3))


def test_dora_on_layers_that_the_engine_splits():
    both(*adapted("phi3", target_modules=["qkv_proj", "gate_up_proj"], use_dora=True), **prompt(6, 3))


def test_adapters_in_fp32_on_a_model_in_bf16():
    exact, _ = adapted()
    stock, given = copy.deepcopy(exact), {**prompt(6), "max_new_tokens": 4, **EVERYTHING}
    for name, weight in stock.named_parameters():
        weight.data = weight.data if "lora_" in name else weight.data.bfloat16()
    output = generate_fast(tilegym.patch(copy.deepcopy(stock)), **given)
    theirs, expected = (model(output.sequences[:, :-1]).logits[:, 5:] for model in (stock, exact))
    assert relative_error(torch.stack(output.logits, 1), expected) < 2 * relative_error(theirs, expected)


def train(model):
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data.mul_(1.1)


CHANGES = [
    train,
    lambda model: model.set_adapter("b"),
    lambda model: model.base_model.set_adapter(["default", "b"]),
    lambda model: model.base_model.disable_adapter_layers(),
    lambda model: model.base_model.enable_adapter_layers(),
    lambda model: model.set_adapter("default"),
]
MERGES = [lambda model: model.merge_adapter(), lambda model: model.unmerge_adapter()]


@pytest.mark.parametrize("use_dora", [False, True])
def test_changes_between_calls_are_seen_and_cost_no_second_capture(use_dora, monkeypatch):
    models, given = adapted("llama", lora(r=2, target_modules=["v_proj", "o_proj"]), use_dora=use_dora), prompt(6, 3)
    both(*models, **given)
    engines = state_of_model(models[1].get_base_model()).idle
    changes, variants = CHANGES if use_dora else CHANGES + MERGES, []  # merging DoRA may give a layer a new weight
    for turn in range(3):
        if turn == 2:
            monkeypatch.setattr(graphs, "capture", lambda *_: pytest.fail("a graph was captured"))
        for change in changes:
            for model in models:
                change(model)
            both(*models, **given, max_new_tokens=3)
            variants.append(engines[0].runner.variant)
    assert variants == 3 * variants[: len(changes)]
    assert state_of_model(models[1].get_base_model()).idle == engines


def test_dora_merged_and_unmerged():
    models, given = adapted(use_dora=True), prompt(6, 3)
    for change in (train, *MERGES):
        for model in models:
            change(model)
        both(*models, **given, max_new_tokens=3)


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"prefill_chunk_size": 2}, {"output_hidden_states": True}], ids=str
)
def test_another_adapter_for_each_row(options):
    models = adapted("qwen2", lora(r=2, target_modules=["v_proj", "o_proj", "lm_head"]), lora(r=3))
    ids = tokens(1, 7).repeat(4, 1)  # equal, yet not to be shared
    for names in (
        ["b", "__base__", "default", "b"],
        ["default", "b", "b", "b"],
        ["c", "b", "c", "b"],
        ["__base__"] * 4,
    ):
        both(*models, input_ids=ids, adapter_names=names, max_new_tokens=4, **options)
    both(*models, input_ids=ids)


def test_too_few_adapter_names_are_refused():
    with pytest.raises(ValueError, match="Length of `adapter_names`"):
        adapted()[1].generate(**prompt(3, 3), adapter_names=["default"], max_new_tokens=2)


def on_a_layer(change):
    return lambda model: change(model.get_submodule("base_model.model.model.layers.0.self_attn.v_proj"))


MID_CALL = {
    "switched": CHANGES[1],
    "disabled": CHANGES[3],
    "merged": MERGES[0],
    "scaled": on_a_layer(lambda layer: layer.scale_layer(3.0)),
    "new scales": on_a_layer(lambda layer: setattr(layer, "scaling", {"default": 2.0})),
    "new weight": on_a_layer(lambda layer: setattr(layer.lora_B.default, "weight", layer.lora_B.b.weight)),
    "new layer": on_a_layer(lambda layer: layer.lora_A.update({"default": layer.lora_A.b})),
    "hook": on_a_layer(lambda layer: layer.lora_dropout.default.register_forward_hook(lambda _, __, x: 2 * x)),
    "forward": on_a_layer(lambda layer: setattr(layer.lora_A.default, "forward", layer.lora_A.b.forward)),
    "its own forward": on_a_layer(lambda layer: setattr(layer, "forward", layer.base_layer.forward)),
}


@pytest.mark.parametrize("change", MID_CALL.values(), ids=MID_CALL)
def test_a_change_in_the_middle_of_a_call(change):
    def changing(model):
        return [lambda ids, scores: (ids.shape[1] == 7 and change(model), scores)[1]]

    models, given = adapted("llama", lora()), {**prompt(5), "max_new_tokens": 6, **EVERYTHING}
    expected, actual = (model.generate(**given, logits_processor=changing(model)) for model in models)
    assert_same_output(actual, expected)


def test_continuous_batching():
    (stock, patched), prompts = adapted(), [tokens(length).tolist() for length in (5, 20)]
    assert answers(patched, prompts) == [alone(stock.get_base_model(), ids) for ids in prompts]
    assert not why_not_fast(patched)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {"target_modules": ["embed_tokens"]}, "Embedding"),
        ("llama", {"modules_to_save": ["lm_head"]}, "ModulesToSaveWrapper"),
        ("deepseek_v2", {"target_modules": LEFT_TO_PEFT}, "kv_b_proj has an adapter"),
        ("gemma4_text", {"target_modules": LEFT_TO_PEFT}, "per_layer_model_projection has an adapter"),
    ],
)
def test_what_is_left_to_peft(family, options, reason):
    assert_takes_the_ordinary_loop(*adapted(family, **options), reason)


def test_dropout_another_variant_and_other_code(monkeypatch):
    _, patched = adapted(lora_dropout=0.1)
    assert "dropout in its adapter" in why_not_fast(patched.train())
    assert "ALoraLinearVariant" in why_not_fast(adapted(alora_invocation_tokens=[3])[1])
    forward = peft.tuners.lora.Linear.forward
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", lambda *args: 2 * forward(*args))
    assert_takes_the_ordinary_loop(*adapted(), "peft.tuners.lora.layer.Linear")
