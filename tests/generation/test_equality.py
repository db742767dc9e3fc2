"""The fast loop's tokens, logits and cache are the stock model's."""

import copy

import pytest
import torch
import transformers

import tilegym
from tests.generation.helpers import EVERYTHING, both, generate_fast, prompt, why_not_fast
from tests.helpers import DEVICE, ON_GPU, on_each_language, under_test
from tests.transformers.models import (
    CACHE,
    IMAGE_TOKEN,
    LARGE_GEMMA4,
    assert_same,
    declined,
    each_fast_family,
    on_kernels_alone,
    stock_and_patched,
    tokens,
)
from tilegym.backend.launching import compile_ahead
from tilegym.bench.models import load_model, twin
from tilegym.testing import assert_close
from tilegym.transformers.generation.rings import layers_of

pytestmark = pytest.mark.usefixtures("small_rings")


@each_fast_family
def test_past_a_window_and_two_growths(family):
    actual, expected = both(*stock_and_patched(family), **prompt(9, 2, 5), max_new_tokens=30)
    for ours, theirs in zip(layers_of(actual[CACHE]), layers_of(expected[CACHE]), strict=True):
        assert (type(ours), ours.get_seq_length()) == (type(theirs), theirs.get_seq_length())
        assert_same(ours.keys[0], theirs.keys[0])
        assert_same(ours.values[0], theirs.values[0])


@on_each_language
@each_fast_family
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("lengths", [(6,), (6, 3)], ids=["one", "two"])
def test_on_the_kernels(family, lengths):
    stock, patched = stock_and_patched(family)
    with on_kernels_alone(but=declined(family)) as calls:
        both(stock, patched, **prompt(*lengths), max_new_tokens=14 if ON_GPU else 3)
    assert calls["attention_step", under_test()] >= 2


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}}),
        ("llama", {"sliding_window": 3}),  # which only its cache heeds
        ("mistral", {"sliding_window": 20}),
        ("mistral", {"sliding_window": None}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 5, "norm_topk_prob": False}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("gemma3_text", {"final_logit_softcapping": 1.0, "attn_logit_softcapping": 1.0}),
        ("gemma3", {"final_logit_softcapping": 1.0}),
        ("gemma4", {}),
        ("gemma4_text", LARGE_GEMMA4),
        ("olmoe", {"norm_topk_prob": True, "attention_bias": True, "clip_qkv": None}),
    ],
)
def test_other_configs(family, options):
    both(*stock_and_patched(family, **options), **prompt(7, 4), max_new_tokens=30)


@pytest.mark.skipif(ON_GPU, reason="there every first call does this")
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("family", "options"), [("qwen2_moe", {}), ("gpt_oss", {}), ("gemma4_text", LARGE_GEMMA4)])
def test_the_junk_of_compiling_ahead_indexes_nothing(family, options):
    stock, patched = stock_and_patched(family, **options)
    with tilegym.record_calls() as calls:
        compile_ahead(lambda: generate_fast(patched, **prompt(4), max_new_tokens=2))
    assert ("attention_step", "cutile") in calls
    both(stock, patched, **prompt(4), max_new_tokens=2)


@pytest.mark.parametrize("batch", [17, 64])
def test_large_batches(batch):
    both(*stock_and_patched("qwen2"), **prompt(*[1 + row % 5 for row in range(batch)]), max_new_tokens=3)


@pytest.mark.parametrize("new", [1, 2])
def test_the_shortest_prompt_and_answers(new):
    both(*stock_and_patched("gemma2"), input_ids=tokens(1, 1), max_new_tokens=new)


def test_other_ways_to_give_a_prompt():
    stock, patched = stock_and_patched("qwen2")
    given = prompt(9, 6)
    both(stock, patched, **given, prefill_chunk_size=4)
    both(stock, patched, **given, position_ids=100 + 2 * torch.arange(9, device=DEVICE).expand(2, -1))
    both(
        stock,
        patched,
        inputs_embeds=stock.model.embed_tokens(given["input_ids"]),
        attention_mask=given["attention_mask"],
    )


def test_gemma4_embeds_an_image_token_that_it_generates_as_padding():
    both(*stock_and_patched("gemma4"), **prompt(5), sequence_bias={(IMAGE_TOKEN,): 99.0}, max_new_tokens=3)


def test_phi3_passes_its_original_length_while_it_decodes():
    stock, patched = stock_and_patched("phi3", original_max_position_embeddings=8)
    output = generate_fast(patched, **prompt(6), max_new_tokens=6, **EVERYTHING)
    assert_same(torch.stack(output.logits, 1), stock(output.sequences[:, :-1]).logits[:, 5:])
    patched.generate(**prompt(9), max_new_tokens=2)
    assert "more than 8 tokens" in why_not_fast(patched)


def test_a_prompt_with_an_image():
    ids = tokens(1, 9)
    ids[:, 2:6] = IMAGE_TOKEN
    image = {"pixel_values": torch.randn(1, 3, 16, 16, device=DEVICE), "token_type_ids": (ids == IMAGE_TOKEN).long()}
    both(*stock_and_patched("gemma3"), input_ids=ids, **image, suppress_tokens=[IMAGE_TOKEN])


@pytest.mark.parametrize("stops_early", [False, True])
@pytest.mark.parametrize("own_cache", [False, True], ids=["returned", "the caller's"])
def test_a_next_turn_continues_from_the_cache(own_cache, stops_early):
    stock, patched = stock_and_patched("gemma2")
    first, more, turns = prompt(7), tokens(1, 3), []
    stop = {"eos_token_id": stock.generate(**first, max_new_tokens=19)[0, -1].item()} if stops_early else {}
    for generate in (stock.generate, lambda **options: generate_fast(patched, **options)):
        if own_cache:
            cache = transformers.DynamicCache()  # which keeps every token, even of a sliding layer
            sequences = generate(**first, **stop, max_new_tokens=25, **{CACHE: cache})
        else:
            output = generate(**first, **stop, max_new_tokens=25, return_dict_in_generate=True)
            sequences, cache = output.sequences, output[CACHE]
        assert cache.get_seq_length() == sequences.shape[1] - 1
        generate(**prompt(30), max_new_tokens=2)  # another call must not touch it
        ids = torch.cat((sequences, more), 1)
        turn = generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, **EVERYTHING, **{CACHE: cache}
        )
        turns.append(torch.stack(turn.logits))
    assert_same(turns[1], turns[0])


def test_real_weights_through_a_pipeline(smol):
    tokenizer, stock = smol[0], smol[1].float()
    patched, questions = tilegym.patch(copy.deepcopy(stock)), ["What is the capital of France?", "Count to three."]
    tokenizer.padding_side = "left"
    chats = [[{"role": "user", "content": question}] for question in questions]
    answers = [
        transformers.pipeline("text-generation", model, tokenizer=tokenizer)(
            chats, max_new_tokens=12, do_sample=False, batch_size=2
        )
        for model in (patched, stock)
    ]
    assert answers[0] == answers[1]
    assert "Paris" in answers[0][0][0]["generated_text"][-1]["content"]
    text = tokenizer("One, two, three,", return_tensors="pt").to(DEVICE)
    with tilegym.record_calls() as calls:
        stopped, _ = both(stock, patched, **text, stop_strings="six", tokenizer=tokenizer)
    assert tokenizer.decode(stopped.sequences[0]).endswith("five, six")
    assert any(op == "attention_step" for op, _ in calls) or ON_GPU


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 3, 33])
@pytest.mark.parametrize("name", ["Qwen2-7B", "Gemma2-9B", "Qwen3-30B-A3B"])
def test_every_steps_logits_in_real_shapes(name, batch):
    """In bf16, against the stock model fed the same tokens. Every expert is chosen, or rounding would pick others."""
    sizes = {"num_hidden_layers": 2, "vocab_size": 4096, "num_experts": 8}
    stock = load_model(name, **sizes, **({"sliding_window": 40} if "Gemma" in name else {}))
    given = prompt(*[20 - row % 7 for row in range(batch)])
    options = {"max_new_tokens": 100, "eos_token_id": None, "do_sample": True, "temperature": 9.0}
    output = generate_fast(tilegym.patch(twin(stock)), **given, **options, **EVERYTHING)
    mask = torch.nn.functional.pad(given["attention_mask"], (0, 99), value=1)
    fed = {"input_ids": output.sequences[:, :-1], "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1) * mask}
    with torch.no_grad():
        pytorch, exact = (model(**fed).logits[:, 19:] for model in (stock, copy.deepcopy(stock).float()))
    assert len(output.logits) == 100
    for step, logits in enumerate(output.logits):
        assert_close(logits, exact[:, step], pytorch=pytorch[:, step])
