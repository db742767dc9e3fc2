"""What the engine cannot do exactly takes transformers' own loop, and `report` says why."""

import copy
import functools

import numpy as np
import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

import tilegym
from tests.generation.helpers import EVERYTHING, LONGROPE, assert_same_output, both, prompt, why_not_fast
from tests.helpers import DEVICE
from tests.transformers.models import CACHE, stock_and_patched, tiny_model


def assert_takes_the_ordinary_loop(stock, patched, reason, **options):
    options = {**prompt(5, 3), "max_new_tokens": 4, **EVERYTHING, **options}
    with tilegym.record_calls() as calls:
        actual = patched.generate(**options)
    assert_same_output(actual, stock.generate(**options))
    assert "attention_step" not in {op for op, _ in calls}
    assert calls
    assert reason in why_not_fast(patched)


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        (
            "does not take assistant_ensemble_weight",
            lambda: {
                **prompt(5),
                "assistant_model": tilegym.patch(tiny_model("llama")),
                "assistant_ensemble_weight": 0.9,
            },
        ),
        ("use_cache", lambda: {"use_cache": False}),
        ("attentions", lambda: {"output_attentions": True}),
        ("does not take is_causal", lambda: {"is_causal": False}),
        ("own", lambda: {"custom_generate": transformers.GenerationMixin._sample}),
    ],
)
def test_a_call_that_the_engine_cannot_serve(reason, options):
    stock, patched = stock_and_patched("llama")
    assert_takes_the_ordinary_loop(stock, patched, reason, **options())
    both(stock, patched, **prompt(5))


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Marked(torch.nn.Parameter):
    pass


def hook(model):
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, out: 2 * out)


def subclass(model):
    model.model.layers[1].self_attn.o_proj.__class__ = Doubled


def offload(model):
    layer = model.model.layers[0].mlp.up_proj
    add_hook_to_module(layer, AlignDevicesHook(execution_device=DEVICE, offload=True))


def weight_subclass(model):
    model.lm_head.weight = Marked(model.lm_head.weight)


def other_forward(model):
    embedding = model.model.embed_tokens
    embedding.forward = functools.partial(lambda original, ids: 2 * original(ids), embedding.forward)


def remove_mlp(model):
    model.model.layers[0].mlp = torch.nn.Identity()


def swap_layers(model):
    layers = model.model.layers
    layers[0], layers[1] = layers[1], layers[0]


class Steered(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *args, **kwargs):
        return self.layer(*args, **kwargs) + 1


def wrap_layer(model):
    model.model.layers[1] = Steered(model.model.layers[1])


def own_inputs(model):
    model.prepare_inputs_for_generation = functools.partial(type(model).prepare_inputs_for_generation, model)


def own_prefill(model):
    model._prefill = functools.partial(type(model)._prefill, model)


def wrap_body(model):
    class Wrapped(Steered):
        def forward(self, *args, **kwargs):
            return self.layer(*args, **kwargs)

    model.model = Wrapped(model.model)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (hook, "model.layers.1.mlp has a hook"),
        (subclass, "o_proj is a tests.generation.test_ordinary_loop.Doubled"),
        (offload, "up_proj"),
        (weight_subclass, "lm_head.weight is a Marked"),
        (other_forward, "embed_tokens has a forward from other code"),
        (remove_mlp, "model.layers.0.mlp is not wholly patched"),
        (swap_layers, "has the layer_idx 1"),
        (wrap_layer, "model.layers.1 is not wholly patched"),
        (own_inputs, "prepare_inputs_for_generation"),
        (own_prefill, "replaced _prefill"),
        (wrap_body, "not laid out as transformers has them"),
    ],
)
def test_a_model_changed_after_a_fast_call(change, reason):
    stock, patched = stock_and_patched("llama")
    both(stock, patched, **prompt(5, 3))
    change(stock)
    change(patched)
    assert reason in why_not_fast(patched)
    assert_takes_the_ordinary_loop(stock, patched, reason)


@pytest.mark.parametrize("switch", ["rms_norm", "rope", "mlp", "attention", "moe"])
def test_a_part_that_is_switched_off_stays_off(switch):
    stock, patched = stock_and_patched("qwen3_moe")
    assert_takes_the_ordinary_loop(stock, tilegym.patch(patched, **{switch: False}), "not wholly patched")


def test_switched_off():
    stock, patched = stock_and_patched("llama")
    assert_takes_the_ordinary_loop(stock, tilegym.patch(patched, fast_generate=False), "not switched on")


@pytest.mark.parametrize("mask", [[1, 0, 1, 1, 1], [1, 1, 1, 0, 0]])
def test_a_window_across_padding(mask):
    given = {"attention_mask": torch.tensor([mask, [1] * 5], device=DEVICE)}
    assert_takes_the_ordinary_loop(*stock_and_patched("mistral"), "reaches across padding", **given)


def test_a_window_that_only_the_cache_heeds():
    assert_takes_the_ordinary_loop(*stock_and_patched("llama", sliding_window=3), "holds only 3 of the tokens")


@pytest.mark.parametrize(("rope", "lengths"), [({}, (9, 9)), ({"rope_parameters": LONGROPE}, (6, 6))])
def test_hidden_states_where_phi3_drops_its_cache(rope, lengths):
    models = stock_and_patched("phi3", original_max_position_embeddings=8, **copy.deepcopy(rope))
    assert_takes_the_ordinary_loop(*models, "new cache after 8", **prompt(*lengths), output_hidden_states=True)


def test_autocast_to_another_dtype():
    _, patched = stock_and_patched("llama")
    with torch.autocast(DEVICE, torch.bfloat16):
        patched.generate(**prompt(3), max_new_tokens=2)
    assert "autocast" in why_not_fast(patched)


def test_dropout_in_training_mode():
    _, patched = stock_and_patched("llama", attention_dropout=0.5)
    assert not why_not_fast(patched)
    assert "dropout" in why_not_fast(patched.train())


def test_another_generate_is_left_alone():
    model = tiny_model("llama")
    model.generate = own = functools.partial(type(model).generate, model)
    assert "other code has replaced its generate" in why_not_fast(tilegym.patch(model))
    assert tilegym.unpatch(model).generate is own


def test_a_class_with_its_own_generate_after_patching():
    stock, patched = stock_and_patched("llama")

    class Own(type(patched)):
        def generate(self, **options):
            return super().generate(**options)

    patched.__class__ = Own
    assert_takes_the_ordinary_loop(stock, patched, "other code has replaced its generate")


def test_each_cause_is_warned_of_once_with_its_remedy(caplog):
    _, patched = stock_and_patched("llama")
    for options in ({}, *[{"use_cache": False}] * 2, *[{"output_attentions": True}] * 2):
        patched.generate(**prompt(3), **options, max_new_tokens=2)
    cache, attentions = (record.getMessage() for record in caplog.records if record.name == "tilegym")
    assert "use_cache=True" in cache
    assert "leave out output_attentions" in attentions


def in_place(model):
    model.model.layers[1].mlp.down_proj.weight.mul_(3)


def an_array(model):
    model.model.vocab_size = np.zeros(3)


def other_scale(model):
    model.model.layers[1].self_attn.scaling = 2.0


def other_weight(model):
    model.model.norm.weight = torch.nn.Parameter(2 * model.model.norm.weight)


@pytest.mark.parametrize("change", [hook, an_array, in_place, other_scale, other_weight, remove_mlp])
@pytest.mark.parametrize(("by", "beams"), [("streamer", 1), ("logits_processor", 1), ("logits_processor", 2)])
def test_a_model_changed_in_the_middle_of_a_call(by, beams, change):
    class Changing:
        def __init__(self, model):
            self.model, self.calls = model, 0

        def put(self, *_):
            self.calls += 1
            if self.calls == 4:
                change(self.model)

        def end(self):
            pass

        def __call__(self, ids, scores):
            self.put()
            return scores

    models, given = stock_and_patched("gemma2"), {**prompt(5, 3), "max_new_tokens": 8, "num_beams": beams, **EVERYTHING}
    expected, actual = (x.generate(**given, **{by: Changing(x) if by == "streamer" else [Changing(x)]}) for x in models)
    assert_same_output(actual, expected)
    assert actual[CACHE].get_seq_length() == 12
    assert why_not_fast(models[1])
