"""What the census of text models cannot show of the long tail: images, later turns, and a step in a graph."""

import copy
import functools
from unittest import mock

import pytest
import torch
import transformers

import tilegym
from tests.generation.helpers import EVERYTHING, assert_same_cache, assert_same_output, both, prompt, why_not_fast
from tests.helpers import DEVICE, tensor
from tests.transformers import census, models
from tests.transformers.models import CACHE, IMAGE_TOKEN, assert_same, assert_same_gradients
from tests.transformers.test_qwens_and_gemmas import enlarge_weights, labels_of
from tests.transformers.test_self_check import real_config
from tilegym.engine import step
from tilegym.engine.batch import Feed, pack
from tilegym.engine.rehearsal import _one_of_each_kind
from tilegym.engine.runner import Runner
from tilegym.transformers import self_check
from tilegym.transformers.families import FAMILIES, family_of
from tilegym.transformers.generation.reader import Reader
from tilegym.transformers.support import weightless_model
from tilegym.tuning import precompile


@pytest.fixture(autouse=True)
def _on_the_reference():
    with tilegym.use_backend("pytorch"):
        yield


def tiny(kind, **changes):
    config_kind, settings = census.tiny_settings(kind)
    stock = census.build(config_kind, settings | changes).to(DEVICE)
    stock.generation_config.update(eos_token_id=None, disable_compile=True)
    return stock, tilegym.patch(copy.deepcopy(stock))


def small_prompt(*lengths):
    given = prompt(*lengths)
    return given | {"input_ids": given["input_ids"] % 64}


def mistral3_config(text):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"model_type": "pixtral", "head_dim": 8, "image_size": 16, "patch_size": 2}
    settings = {**models._SIZES, "model_type": text, "sliding_window": models.WINDOW}
    if text == "ministral3":
        rope = transformers.AutoConfig.for_model(text).rope_parameters
        settings["rope_parameters"] = rope | {"original_max_position_embeddings": 4}
    return transformers.Mistral3Config(text_config=settings, vision_config=vision, image_token_index=IMAGE_TOKEN)


@pytest.mark.parametrize("text", ["mistral", "ministral3"])
def test_mistral3_trains_and_generates_with_images(text):
    stock = transformers.AutoModelForImageTextToText.from_config(mistral3_config(text), attn_implementation="eager")
    enlarge_weights(stock.to(DEVICE).eval())
    patched, inputs = tilegym.patch(copy.deepcopy(stock)), prompt(11, 8)
    both(stock, patched, **inputs, max_new_tokens=3)
    inputs["input_ids"][0, 2:6] = inputs["input_ids"][1, 6:8] = IMAGE_TOKEN
    inputs |= {"pixel_values": torch.randn(2, 3, 8, 8, device=DEVICE), "image_sizes": tensor([[8, 8], [4, 8]])}
    both(stock, patched, **inputs, max_new_tokens=3)

    ours, theirs = (model.train()(**inputs, labels=labels_of(inputs)) for model in (patched, stock))
    assert not isinstance(ours.logits, torch.Tensor)
    assert_same(ours.loss, theirs.loss)
    (ours.loss + theirs.loss).backward()
    assert_same_gradients(patched, stock)


def test_a_vision_model_can_be_compiled_ahead():
    model = precompile.hollow_model(mistral3_config("mistral"), torch.float32, "cpu")
    with tilegym.record_calls() as calls:
        precompile.answer(model, 1, 3)
    assert calls["attention_step", "pytorch"]


@pytest.mark.parametrize("kind", ["deepseek_v3", "cohere2", "phi", "starcoder2"])
def test_a_later_turn_goes_on_from_stocks_cache(kind):
    stock, patched = tiny(kind)
    given, options = small_prompt(9, 6), {**EVERYTHING, "max_new_tokens": 3, "do_sample": False}
    first = stock.generate(**given, **options)
    ids = torch.cat((first.sequences, given["input_ids"][:, -2:]), 1)
    options["attention_mask"] = mask = torch.nn.functional.pad(given["attention_mask"], (0, 5), value=1)
    ours, theirs = (
        model.generate(ids, **options, **{CACHE: copy.deepcopy(first[CACHE])}) for model in (patched, stock)
    )
    assert not why_not_fast(patched)
    assert_same_output(ours, theirs)
    assert_same_cache(ours[CACHE], theirs[CACHE], mask)


@pytest.mark.parametrize(
    ("kind", "setting", "cause"),
    [
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave"),
        ("cohere", {"use_qk_norm": True}, "LayerNorm of q and k"),
        ("phi", {"qk_layernorm": True}, "LayerNorm of q and k"),
        ("starcoder2", {"hidden_act": "relu"}, "activation"),
    ],
)
def test_a_setting_that_the_engine_lacks_takes_the_ordinary_loop(kind, setting, cause):
    (stock, patched), options = tiny(kind, **setting), {**small_prompt(6, 4), **EVERYTHING, "max_new_tokens": 2}
    assert_same_output(patched.generate(**options), stock.generate(**options))
    assert cause in why_not_fast(patched)


_QUICK = ("deepseek_v3", "mistral3", "ministral3", "cohere2", "phi", "granitemoe", "qwen2_5_vl", "gemma3n_text")
_OFF_THE_ENGINE = ("qwen4", "embedding_gemma2")


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=() if kind in _QUICK else pytest.mark.thorough)
        for kind in FAMILIES
        if not kind.startswith(_OFF_THE_ENGINE) and (not kind.endswith("_text") or kind == "gemma3n_text")
    ],
)
def test_a_decoding_step_could_be_captured(kind, monkeypatch):
    """At the real sizes in bf16, on the meta device: there a read on the host fails, as does a tensor from the CPU."""
    monkeypatch.setattr(self_check, "verdicts", lambda *_: {})
    model = tilegym.patch(weightless_model(real_config({"model_type": kind}), dtype=torch.bfloat16))
    decoder = family_of(model).read_decoder(Reader(model, family_of(model).has))
    decoder = decoder._replace(layers=_one_of_each_kind(decoder.layers))
    memory = Runner(decoder).memory
    for pool in memory.pools:
        pool.limit = 2
    (sequence := memory.new_sequence()).reserve(1)
    memory.prepare()
    layout, buffer = pack([Feed(sequence, (0,))], memory, True, 0)
    batch, token = layout.unpack(buffer.to("meta")), torch.zeros(1, dtype=torch.int64, device="meta")
    with torch.no_grad():
        (logits,) = step.forward(decoder, batch, memory, token, [], False)
    assert (logits.shape, logits.dtype) == ((1, model.lm_head.out_features), torch.bfloat16)


@pytest.mark.parametrize("kind", ["gpt2", "opt", "falcon", "stablelm"])
@torch.no_grad()
def test_attention_weights_are_returned_where_the_layers_do_not_hand_the_option_down(kind):
    (stock, patched), inputs = tiny(kind), small_prompt(6, 6)
    if not tilegym.report(patched)["attention"].swapped:
        pytest.skip("this transformers does not run it through the attention interface")
    ours, theirs = (model(**inputs, output_attentions=True).attentions for model in (patched, stock))
    assert_same(torch.stack(ours), torch.stack(theirs))
    with tilegym.record_calls() as calls:
        patched(**inputs, output_hidden_states=True)
    assert calls["attention", "pytorch"] == len(theirs)


@torch.no_grad()
def test_a_compiled_model_returns_them_too():
    (stock, patched), inputs = tiny("stablelm", num_hidden_layers=1), small_prompt(6, 6) | {"use_cache": False}
    torch.compiler.reset()
    patched(**inputs, output_attentions=True)  # transformers cannot install its hooks while it is traced
    compiled = torch.compile(patched, fullgraph=True, backend="eager")
    assert_same(*(model(**inputs, output_attentions=True).attentions[0] for model in (compiled, stock)))


def packed_and_each_alone(stock, patched, **options):
    ids, positions = small_prompt(9)["input_ids"], tensor([[0, 1, 2, 3, 0, 0, 1, 2, 3]])
    alone = [stock(document, use_cache=False).logits for document in ids.split((4, 1, 4), 1)]
    return patched(ids, position_ids=positions, use_cache=False, **options).logits, torch.cat(alone, 1)


@pytest.mark.parametrize("kind", ["gpt_neox", "opt", "diffllama", "llama"])
@torch.no_grad()
def test_in_place_of_flash_attention_packed_documents_stay_apart(kind):
    """It is given no mask, and finds them in the positions. A decoder with another `forward` does not look for them."""
    stock, patched = tiny(kind)
    patched.config._attn_implementation = "flash_attention_2"
    if kind == "llama":
        tilegym.unpatch(patched).model.forward = functools.partial(type(patched.model).forward, patched.model)
    assert_same(*packed_and_each_alone(stock, tilegym.patch(patched)))


@torch.no_grad()
def test_in_place_of_flash_attention_documents_may_count_from_1():
    (stock, patched), ids = tiny("llama"), small_prompt(9)["input_ids"]
    patched.config._attn_implementation = "flash_attention_2"
    packed = tilegym.patch(patched)(ids, position_ids=tensor([[1, 2, 3, 4, 1, 2, 3, 4, 5]]))
    assert_same(packed.logits, torch.cat([stock(document).logits for document in ids.split((4, 5), 1)], 1))
    later = patched(ids[:, :2], position_ids=tensor([[6, 7]]), **{CACHE: packed[CACHE]})  # it starts no document
    assert not torch.allclose(later.logits, stock(ids[:, :2]).logits, atol=1e-3)


@torch.no_grad()
def test_layers_do_not_look_for_documents_after_the_decoder_has():
    """On the meta device a search could not end early, so it would hand the op its result."""
    patched = tiny("llama")[1]
    patched.config._attn_implementation = "flash_attention_2"
    with mock.patch.object(tilegym.ops, "attention", wraps=tilegym.ops.attention) as attention:
        tilegym.patch(patched).to("meta")(torch.zeros(1, 5, dtype=torch.int64, device="meta"), use_cache=True)
    assert {"segment_ids" in call.kwargs for call in attention.call_args_list} == {False}


@pytest.mark.parametrize("kind", ["opt", "stablelm", "nemotron", "persimmon", "olmo"])
@torch.no_grad()
def test_masks_are_reported_as_swapped_only_if_packed_documents_stay_apart(kind):
    stock, patched = tiny(kind)
    ours, alone = packed_and_each_alone(stock, patched, attention_mask=tensor([[1] * 9]))
    assert bool(tilegym.report(patched)["masks"].swapped) == torch.allclose(ours, alone, atol=1e-4)
