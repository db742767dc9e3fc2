"""The newer Qwens and Gemmas equal the stock ones: with images and padding, in training and in generation."""

import copy
import types

import pytest
import torch
import transformers
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.gemma3n import modeling_gemma3n

import tilegym
from tests.generation.helpers import EVERYTHING, assert_same_output, both, prompt, why_not_fast
from tests.helpers import DEVICE, tensor, under_test
from tests.transformers import models
from tests.transformers.models import CACHE, IMAGE_TOKEN, assert_same, assert_same_gradients, on_kernels_alone, tokens
from tilegym.transformers import self_check, tower_attention

VIDEO_TOKEN = IMAGE_TOKEN + 1
VISION_START = AUDIO_TOKEN = IMAGE_TOKEN + 2  # in Qwen, and in Gemma

_SIZES = {**models._SIZES, "vocab_size": models.VOCABULARY + 2}
_EXPERTS = {**models._EXPERTS, "shared_expert_intermediate_size": 48}
_HYBRID = models.OPTIONS["qwen3_5_text"]
_INDEXED = {**_HYBRID, "layer_types": ["linear_attention", "indexed_attention"], "hc_lowrank": 8, "hc_count": 2}
_INDEXED |= {"indexer_head_dim": 16, "indexer_budget": 4, "indexer_compress_ratio": 2}
_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 16, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
_SHARED_KEYS = {**models.OPTIONS["gemma4_text"], "vocab_size_per_layer_input": _SIZES["vocab_size"]}


def _rope(*sections, **others):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **others}}


_PARTLY = _rope(2, 1, 1, partial_rotary_factor=0.5)
TEXT = {
    "qwen3_next": {**_HYBRID, **_EXPERTS, "mlp_only_layers": [1]},
    "qwen3_5_moe": {**_HYBRID, **_EXPERTS, **_PARTLY},
    "qwen3_5": {**_HYBRID, **_PARTLY},
    "qwen2_vl": _rope(2, 3, 3),
    "qwen2_5_vl": {**_rope(2, 3, 3), **models.OPTIONS["qwen2"]},
    "qwen3_vl": _rope(4, 2, 2),
    "qwen3_vl_moe": {**_rope(4, 2, 2), **models._EXPERTS, "mlp_only_layers": [0]},
    "qwen4": {**_INDEXED, **_PARTLY},
    "qwen4_moe": {**_INDEXED, **_PARTLY, **_EXPERTS, **_NGRAMS, "eos_token_id": 0},
    "vaultgemma": {**models.OPTIONS["gemma2"], "final_logit_softcapping": 3.0},
    "paligemma": {"model_type": "gemma"},
    "paligemma2": {"model_type": "gemma2", **models.OPTIONS["gemma2"], "final_logit_softcapping": 3.0},
    "gemma4_unified": _SHARED_KEYS,
    "gemma3n_text": {**_SHARED_KEYS, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0], "laurel_rank": 8},
    "embedding_gemma2_text": {**models._MIXED, "hidden_size_per_layer_input": 16, "embedding_dim": 32},
    "gemma3_text": {**models.OPTIONS["gemma3_text"], "use_bidirectional_attention": True},
}
ENCODERS = ("embedding_gemma2_text", "gemma3_text")
OFF_THE_ENGINE = ("qwen4", "qwen4_moe")
TEXT_ALONE = ("qwen3_next", "vaultgemma", "gemma3n_text", *ENCODERS)
DECODERS = [name for name in TEXT if name not in ENCODERS]
ON_THE_ENGINE = [name for name in DECODERS if name not in OFF_THE_ENGINE]
WITH_QWENS_TOWER = [name for name in TEXT if name.startswith("qwen") and name not in TEXT_ALONE]

_QWENS_TOWER = {"depth": 2, "num_heads": 2, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}
_QWENS_TOWER |= {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1], "num_position_embeddings": 16}
_QWENS_TOWER |= {"deepstack_visual_indexes": [0, 1]}


def config_of(name):
    kind, text = name.replace("paligemma2", "paligemma"), copy.deepcopy({**_SIZES, **TEXT[name]})
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks it")
    if name in TEXT_ALONE:
        return transformers.AutoConfig.for_model(kind, **text)
    own = {"image_token_id": IMAGE_TOKEN, "video_token_id": VIDEO_TOKEN, "vision_start_token_id": VISION_START}
    if kind == "paligemma":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        vision |= {"image_size": 8, "patch_size": 4, "vision_use_head": False}
        own = {"image_token_index": IMAGE_TOKEN, "projection_dim": 64, "hidden_size": 64}
    elif kind == "gemma4_unified":
        vision = {"patch_size": 2, "pooling_kernel_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16}
        vision |= {"mm_posemb_size": 8}
        own |= {"audio_config": {"audio_embed_dim": 8}, "audio_token_id": AUDIO_TOKEN}
    else:
        vision = _QWENS_TOWER | ({"embed_dim": 32, "hidden_size": 64} if kind == "qwen2_vl" else {})
    return transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(vision), **own)


@torch.no_grad()
def enlarge_weights(model):
    for key, parameter in model.named_parameters():
        parameter.add_(torch.randn_like(parameter) * (0.03 if "embed" in key else 0.15))


def stock_and_patched(name, attention="eager"):
    loader = transformers.AutoModelForCausalLM if name in TEXT_ALONE else transformers.AutoModelForImageTextToText
    loader = transformers.AutoModel if name in ENCODERS else loader
    model = loader.from_config(config_of(name), attn_implementation=attention, experts_implementation="eager")
    enlarge_weights(model)
    if name not in ENCODERS:
        model.generation_config.update(disable_compile=True, eos_token_id=None, pad_token_id=0)
    return model.to(DEVICE).eval(), tilegym.patch(copy.deepcopy(model))


def with_images(name):
    """Two rows, padded on the left, with an image each if the model takes any. Qwen's two differ in size."""
    inputs = prompt(15, 11)
    ids = inputs["input_ids"]
    if name in TEXT_ALONE:
        return inputs
    ids[0, 2:8] = ids[1, 6:10] = IMAGE_TOKEN
    if name in WITH_QWENS_TOWER:
        ids[0, 1] = ids[1, 5] = VISION_START
        images = {"pixel_values": torch.randn(40, 24, device=DEVICE), "image_grid_thw": tensor([[1, 6, 4], [1, 4, 4]])}
        return {**inputs, **images, "mm_token_type_ids": (ids == IMAGE_TOKEN).int()}
    ids[0, 6:8] = 5
    if name == "gemma4_unified":
        places = torch.cartesian_prod(*[torch.arange(2, device=DEVICE)] * 2).expand(2, -1, -1)
        images = {"pixel_values": torch.rand(2, 4, 48, device=DEVICE), "image_position_ids": places}
        return {**inputs, **images, "mm_token_type_ids": (ids == IMAGE_TOKEN).long()}
    is_answer = (torch.arange(15, device=DEVICE) > 12).long().expand(2, -1)
    return {**inputs, "pixel_values": torch.randn(2, 3, 8, 8, device=DEVICE), "token_type_ids": is_answer}


def labels_of(inputs):
    """No label is predicted from padding, where stock attention is arbitrary."""
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    return ids.masked_fill((mask.cumsum(1) < 2) | (ids == IMAGE_TOKEN), -100)


def left_alone(model):
    return {part.name for part in tilegym.report(model).parts if part.left_alone}


@pytest.mark.parametrize("name", DECODERS)
def test_logits_loss_and_gradients(name):
    (stock, patched), inputs = stock_and_patched(name), with_images(name)
    expected = {"gemma3n_text": {"mlp"}, **{key: {"attention", "rms_norm"} for key in ("qwen4", "qwen4_moe")}}
    assert left_alone(patched) == expected.get(name, set())
    is_real = inputs["attention_mask"] == 1
    assert_same(patched(**inputs).logits[is_real], stock(**inputs).logits[is_real])

    ours, theirs = (model.train()(**inputs, labels=labels_of(inputs)) for model in (patched, stock))
    assert not isinstance(ours.logits, torch.Tensor)
    assert_same(ours.loss, theirs.loss)
    (ours.loss + theirs.loss).backward()
    assert_same_gradients(patched, stock)


@pytest.mark.parametrize("name", ON_THE_ENGINE)
def test_generates_on_the_engine(name):
    stock, patched = stock_and_patched(name)
    both(stock, patched, **with_images(name), max_new_tokens=5)
    both(stock, patched, **prompt(7, 7), max_new_tokens=3)


@pytest.mark.parametrize("name", OFF_THE_ENGINE)
def test_generates_in_the_ordinary_loop_and_says_why(name):
    stock, patched = stock_and_patched(name)
    options = {**with_images(name), **EVERYTHING, "max_new_tokens": 4, "do_sample": False}
    assert_same_output(patched.generate(**options), stock.generate(**options))
    assert "it takes the ordinary loop: the engine has" in why_not_fast(patched)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "paligemma2"])
def test_beams_after_an_image(name):
    stock, patched = stock_and_patched(name)
    both(stock, patched, **with_images(name), num_beams=2, max_new_tokens=4)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_5_moe"])
def test_a_second_turn_keeps_the_images_offsets(name):
    inputs, more, answers = with_images(name), tokens(2, 3), []
    for model in stock_and_patched(name):
        first = model.generate(**inputs, **EVERYTHING, max_new_tokens=3, do_sample=False)
        assert model.model.rope_deltas.flatten().tolist() == [-3, -2]
        ids = torch.cat((first.sequences, more), 1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 6), value=1)
        options = {CACHE: first[CACHE], **EVERYTHING, "max_new_tokens": 3, "do_sample": False}
        answers.append(model.generate(ids, attention_mask=mask, **options))
    assert not why_not_fast(model)
    assert_same_output(*reversed(answers))


class _Patches(torch.nn.Conv2d):
    def forward(self, pixel_values, **_):
        return BaseModelOutputWithPooling(last_hidden_state=super().forward(pixel_values))


def test_gemma3n_with_an_image(monkeypatch):
    """Its tower, in which nothing is swapped, needs timm. A convolution takes its place."""

    def build(config):
        is_tower = config.model_type == "gemma3n_vision"
        return _Patches(3, 16, 4, 4) if is_tower else transformers.AutoModel.from_config(config)

    monkeypatch.setattr(modeling_gemma3n, "AutoModel", types.SimpleNamespace(from_config=build))
    vision = {"hidden_size": 16, "vocab_offset": IMAGE_TOKEN, "vocab_size": 2}
    audio = {"hidden_size": 16, "conf_num_hidden_layers": 1, "vocab_offset": IMAGE_TOKEN + 2, "vocab_size": 1}
    own = {"image_token_id": IMAGE_TOKEN, "vision_soft_tokens_per_image": 4}
    config = transformers.Gemma3nConfig(
        text_config=config_of("gemma3n_text"), vision_config=vision, audio_config=audio, **own
    )
    stock = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").to(DEVICE)
    enlarge_weights(stock)
    patched, inputs = tilegym.patch(copy.deepcopy(stock)), with_images("paligemma")
    assert left_alone(patched) == {"mlp"}
    ours, theirs = (model.train()(**inputs, labels=labels_of(inputs)).loss for model in (patched, stock))
    assert_same(ours, theirs)
    (ours + theirs).backward()
    assert_same_gradients(patched, stock)

    both(stock.eval(), patched.eval(), **inputs, max_new_tokens=4, pad_token_id=0)
    both(stock, patched, input_ids=tensor([[5, IMAGE_TOKEN + 1, IMAGE_TOKEN + 2, 7]]), max_new_tokens=3)


def test_gemma3n_gives_its_streams_from_the_ordinary_loop():
    options = {**prompt(5), **EVERYTHING, "output_hidden_states": True, "max_new_tokens": 2, "do_sample": False}
    stock, patched = stock_and_patched("gemma3n_text")
    assert_same(*(model.generate(**options).hidden_states[1][1] for model in (patched, stock)))
    assert "several residual streams" in why_not_fast(patched)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_next", "paligemma2"])
def test_a_model_with_no_head(name):
    stock, inputs = stock_and_patched(name)[0].model, with_images(name)
    for body, given in ((stock, inputs), (getattr(stock, "language_model", stock), prompt(15, 11))):
        patched, is_real = tilegym.patch(copy.deepcopy(body)), given["attention_mask"] == 1
        assert not left_alone(patched)
        assert_same(*(model(**given).last_hidden_state[is_real] for model in (patched, body)))


def test_packed_documents_with_images_get_what_they_get_alone():
    (stock, patched), inputs = stock_and_patched("qwen2_5_vl", "sdpa"), with_images("qwen2_5_vl")
    is_real, offsets = inputs["attention_mask"] == 1, tensor([0, 15, 26], torch.int32)
    positions = stock.model.get_rope_index(**inputs)[0][:, is_real][:, None]
    packed = {"input_ids": inputs["input_ids"][is_real][None], "position_ids": positions, "use_cache": False}
    packed |= {name: inputs[name] for name in ("pixel_values", "image_grid_thw")}
    expected = stock(**inputs).logits[is_real]
    assert_same(patched(**packed).logits[0], expected)
    assert_same(patched(**packed, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits[0], expected)


def test_a_video():
    (stock, patched), ids = stock_and_patched("qwen2_5_vl"), tokens(1, 14)
    ids[0, 1], ids[0, 2:10] = VISION_START, VIDEO_TOKEN
    video = {"pixel_values_videos": torch.randn(32, 24, device=DEVICE), "video_grid_thw": tensor([[2, 4, 4]])}
    video |= {"second_per_grid_ts": tensor([2.0]), "mm_token_type_ids": 2 * (ids == VIDEO_TOKEN).int()}
    both(stock, patched, input_ids=ids, attention_mask=torch.ones_like(ids), **video, max_new_tokens=4)


def test_gemma4_unified_with_a_sound_and_a_video():
    (stock, patched), ids = stock_and_patched("gemma4_unified"), tokens(1, 11)
    ids[0, 1:4], ids[0, 5:9] = AUDIO_TOKEN, VIDEO_TOKEN
    sound = {"input_features": torch.randn(1, 3, 8, device=DEVICE), "input_features_mask": tensor([[True] * 3])}
    both(stock, patched, input_ids=ids[:, :5], **sound, max_new_tokens=3)
    image = with_images("gemma4_unified")
    video = {"pixel_values_videos": image["pixel_values"][:1], "video_position_ids": image["image_position_ids"][:1]}
    if CACHE == "cache":
        video["num_frames_per_video"] = tensor([1])
    else:  # transformers 5.17 has a dim for the frames
        video = {name: x[None] for name, x in video.items()}
    both(stock, patched, input_ids=ids[:, 4:], **video, max_new_tokens=3)


def test_a_paligemma_prompt_with_no_image_still_sees_ahead():
    (stock, patched), inputs = stock_and_patched("paligemma"), prompt(7, 4)
    both(stock, patched, **inputs, token_type_ids=torch.zeros_like(inputs["input_ids"]), max_new_tokens=3)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
@torch.enable_grad()
def test_a_tower_trains_on_one_packed_attention_a_block(name):
    (stock, patched), inputs = stock_and_patched(name, "sdpa"), with_images(name)
    with on_kernels_alone() as calls:
        ours = patched.model.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"]).pooler_output
    assert calls["attention_varlen", under_test()] == calls["rope", under_test()] == 2
    theirs = stock.model.visual(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"]).pooler_output
    assert_same(ours, theirs)
    with tilegym.use_backend(under_test()):
        (ours + theirs).backward(torch.randn_like(ours))
    assert_same_gradients(patched, stock)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("name", "op"), [("qwen3_next", "gated_delta_rule_step"), ("gemma3n_text", "attention_step")])
def test_decodes_on_the_kernels(name, op):
    stock, patched = stock_and_patched(name)
    with on_kernels_alone() as calls:
        both(stock, patched, **prompt(5, 5), max_new_tokens=2)
    assert calls[op, under_test()]


def test_a_tower_gives_its_attention_weights_when_asked():
    (stock, patched), inputs = stock_and_patched("qwen2_5_vl"), with_images("qwen2_5_vl")
    with tilegym.record_calls() as calls:
        assert_same(*(model(**inputs, output_attentions=True).logits[0] for model in (patched, stock)))
    assert "attention_varlen" not in {op for op, _ in calls}


def test_the_self_check_covers_the_tower(monkeypatch):
    self_check._verdicts.cache_clear()
    monkeypatch.setattr(tower_attention.ops, "attention_varlen", lambda q, *_, **__: q)
    try:
        assert left_alone(stock_and_patched("qwen2_vl")[1]) >= {"vision_attention"}
    finally:
        self_check._verdicts.cache_clear()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", ENCODERS)
def test_embeddings_and_their_gradients(name, attention):
    stock, patched = stock_and_patched(name, attention)
    assert not left_alone(patched)
    for inputs in (prompt(15, 15), prompt(15, 11)):
        ours, theirs = (model(**inputs).last_hidden_state[inputs["attention_mask"] == 1] for model in (patched, stock))
        assert_same(ours, theirs)
        (ours + theirs).backward(torch.randn_like(ours))
    assert_same_gradients(patched, stock)


def test_a_window_that_is_not_causal_has_two_sides_where_the_weights_are_asked_for():
    """Flash attention is given no mask, and so the window as a number."""
    (stock, patched), ids = stock_and_patched("embedding_gemma2_text"), tokens(1, 15)
    patched.config._attn_implementation = "flash_attention_2"
    for options in ({}, {"output_attentions": True}):
        assert_same(tilegym.patch(patched)(ids, **options).last_hidden_state, stock(ids).last_hidden_state)
