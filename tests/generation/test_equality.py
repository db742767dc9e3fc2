"""The fast loop's tokens, logits and cache are the stock model's."""

import copy

import pytest
import torch
import transformers

import tilegym
from tests.generation.helpers import (
    EVERYTHING,
    LONGROPE,
    assert_same_cache,
    assert_same_output,
    both,
    generate_fast,
    prompt,
    real_tokens,
)
from tests.helpers import DEVICE, ON_GPU, on_each_language, under_test
from tests.transformers.models import (
    CACHE,
    IMAGE_TOKEN,
    LARGE_GEMMA4,
    assert_same,
    declined,
    each_family,
    each_family_if_thorough,
    on_kernels_alone,
    stock_and_patched,
    tokens,
)
from tilegym.backend.inspection import observing
from tilegym.backend.launching import compile_ahead
from tilegym.bench.models import load_model, twin
from tilegym.engine.runner import Runner
from tilegym.testing import assert_close

pytestmark = pytest.mark.usefixtures("small_pools")


@each_family
def test_past_a_window_and_two_growths(family):
    given = prompt(9, 2, 5)
    actual, expected = both(*stock_and_patched(family), **given, max_new_tokens=30)
    assert_same_cache(actual[CACHE], expected[CACHE], given["attention_mask"])


@each_family
def test_equal_prompts_in_chunks_and_a_next_turn(family):
    stock, patched = stock_and_patched(family)
    ids = tokens(2, 21)[[0, 1, 0]]
    actual, expected = both(stock, patched, input_ids=ids, max_new_tokens=3, do_sample=True, prefill_chunk_size=3)
    assert_same_cache(actual[CACHE], expected[CACHE])
    ids = torch.cat((actual.sequences, tokens(3, 4)), 1)
    given = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 3, **EVERYTHING}
    after = generate_fast(patched, **given, **{CACHE: actual[CACHE]})
    assert_same_output(after, expected := stock.generate(**given))
    assert_same_cache(after[CACHE], expected[CACHE])


@each_family
def test_hidden_states_and_embeddings(family):
    stock, patched = stock_and_patched(family)
    given = prompt(6, 3)
    actual, expected = both(stock, patched, **given, max_new_tokens=4, output_hidden_states=True)
    assert len(actual.hidden_states) == 4
    for ours, theirs in zip(actual.hidden_states, expected.hidden_states, strict=True):
        assert_same(torch.stack(ours)[:, :, -3:], torch.stack(theirs)[:, :, -3:])
    if family == "gemma3":  # which takes no embeddings
        return
    embeddings = stock.get_input_embeddings()(tokens(2, 6))
    both(stock, patched, inputs_embeds=embeddings, max_new_tokens=3, num_return_sequences=2, do_sample=True)


@each_family_if_thorough
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "num_return_sequences": 2}], ids=["best", "sampled"])
def test_beams(family, options):
    given = prompt(15, 11)
    actual, expected = both(*stock_and_patched(family), **given, num_beams=3, max_new_tokens=20, **options)
    assert actual.beam_indices.tolist() == expected.beam_indices.tolist()
    assert_same_cache(actual[CACHE], expected[CACHE], given["attention_mask"].repeat_interleave(3, 0))


@each_family_if_thorough
def test_a_static_cache(family):
    stock, patched = stock_and_patched(family)
    both(stock, patched, **prompt(7, 3), cache_implementation="static")
    ids, caches = tokens(2, 3), [transformers.StaticCache(stock.config, max_cache_len=30) for _ in range(2)]
    for _ in range(2):
        given = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 5, **EVERYTHING}
        actual = generate_fast(patched, **given, **{CACHE: caches[0]})
        assert_same_output(actual, stock.generate(**given, **{CACHE: caches[1]}))
        assert_same_cache(*caches)
        ids = torch.cat((actual.sequences, tokens(2, 2)), 1)


@pytest.mark.parametrize("family", ["llama", "deepseek_v2", "qwen3_5_text", "lfm2_moe"])
@pytest.mark.parametrize("last", [1, 0], ids=["holes", "right padding"])
def test_padding_anywhere(family, last):
    mask = torch.tensor([[1, 0, 0, 1, 1, 0, last], [0, 1, 1, 1, 0, 1, 1], [1] * 7], device=DEVICE)
    actual, expected = both(*stock_and_patched(family), input_ids=tokens(3, 7), attention_mask=mask)
    assert_same_cache(actual[CACHE], expected[CACHE], mask)


def test_a_window_that_never_reaches_a_hole():
    mask = torch.tensor([[0, 0, 0, 1, 0, 1], [1] * 6], device=DEVICE)
    both(*stock_and_patched("mistral", sliding_window=10), input_ids=tokens(2, 6), attention_mask=mask)


def test_cached_tokens_that_a_call_masks_are_not_lost():
    stock, patched = stock_and_patched("llama")
    ids, mask = tokens(1, 9), torch.tensor([[1, 0, 0] + [1] * 6], device=DEVICE)
    with torch.no_grad():
        ours, theirs = (stock(ids[:, :6])[CACHE] for _ in range(2))
    given = {"input_ids": ids, "attention_mask": mask, "max_new_tokens": 3, **EVERYTHING}
    assert_same_output(generate_fast(patched, **given, **{CACHE: ours}), stock.generate(**given, **{CACHE: theirs}))
    assert_same_cache(ours, theirs)


def test_an_equal_prompt_is_computed_and_stored_once(monkeypatch):
    stock, patched = stock_and_patched("llama")
    steps, run = [], Runner.run

    def watched(runner, feeds, ids, *args):
        steps.append((len(ids), runner.memory.page_pools[0].used))
        return run(runner, feeds, ids, *args)

    monkeypatch.setattr(Runner, "run", watched)
    both(stock, patched, input_ids=tokens(1, 70), num_return_sequences=6, do_sample=True, max_new_tokens=2)
    assert steps[-2:] == [(70, 5), (6, 4 + 6)]


@pytest.mark.parametrize(
    "rope", [{"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}, LONGROPE], ids=["dynamic", "longrope"]
)
def test_rope_that_changes_with_the_length(rope):
    """Dynamic RoPE also remembers earlier calls."""
    models = stock_and_patched("llama", rope_parameters=dict(rope), max_position_embeddings=8)
    stop = [lambda ids, _: torch.full((len(ids),), ids.shape[1] == 13, device=ids.device)]
    both(*models, **prompt(6, 3), max_new_tokens=20, stopping_criteria=stop)
    for lengths in [(10, 2), (3,)]:
        both(*models, **prompt(*lengths), max_new_tokens=2)
    both(*models, **prompt(12, 9), prefill_chunk_size=5)


@on_each_language
@each_family
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("lengths", [(6,), (6, 3)], ids=["one", "two"])
def test_on_the_kernels(family, lengths):
    stock, patched = stock_and_patched(family)
    with on_kernels_alone(but=declined(family)) as calls:
        both(stock, patched, **prompt(*lengths), max_new_tokens=14 if ON_GPU else 3)
    step = "latent_attention_step" if family == "deepseek_v2" else "attention_step"
    assert calls[step, under_test() if tilegym.has_backend_impl(step, under_test()) else "pytorch"] >= 2


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0}}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("deepseek_v2", {"q_lora_rank": None, "topk_method": "group_limited_greedy", "n_group": 2, "topk_group": 1}),
        ("deepseek_v2", {"routed_scaling_factor": 2.5, "attention_bias": True}),
        ("lfm2_moe", {"conv_bias": True, "use_expert_bias": False, "norm_topk_prob": False}),
        ("qwen3_5", {}),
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
    reached = set()
    with observing(lambda op, *call: reached.add((op.name, op.choose(*call).backend))), real_tokens():
        compile_ahead(lambda: generate_fast(patched, **prompt(4), max_new_tokens=2))
    assert ("attention_step", "cutile") in reached
    both(stock, patched, **prompt(4), max_new_tokens=2)


@pytest.mark.parametrize("batch", [17, 65, 300])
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


def test_packed_documents_in_a_prompt_stay_apart():
    _, patched = stock_and_patched("llama")
    given = {"input_ids": tokens(1, 6), "attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1]], device=DEVICE)}
    given["position_ids"] = torch.tensor([[0, 1, 0, 0, 1, 2]], device=DEVICE)
    output = generate_fast(patched, **given, max_new_tokens=1, **EVERYTHING)
    assert_same(output.logits[0], patched(given["input_ids"][:, 3:]).logits[:, -1])


def test_gemma4_embeds_an_image_token_that_it_generates_as_padding():
    both(*stock_and_patched("gemma4"), **prompt(5), sequence_bias={(IMAGE_TOKEN,): 99.0}, max_new_tokens=3)


@pytest.mark.parametrize("rope", [{}, {"rope_parameters": LONGROPE}], ids=["default", "longrope"])
@pytest.mark.parametrize("length", [6, 8, 9])
def test_phi3_past_its_original_length(rope, length):
    """Against whole passes, as transformers 5.17's own loop forgets the text there."""
    stock, patched = stock_and_patched("phi3", original_max_position_embeddings=8, **copy.deepcopy(rope))
    output = generate_fast(patched, **prompt(length), max_new_tokens=6, **EVERYTHING)
    for step, logits in enumerate(output.logits):
        assert_same(logits, stock(output.sequences[:, : length + step]).logits[:, -1])
    assert output[CACHE].get_seq_length() == length + 5


def test_qwen3_5_goes_on_from_a_pictures_positions():
    ids = tokens(1, 9)
    ids[:, 2:6] = IMAGE_TOKEN
    picture = {
        "pixel_values": torch.randn(16, 96, device=DEVICE),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device=DEVICE),
    }
    both(*stock_and_patched("qwen3_5"), input_ids=ids, mm_token_type_ids=(ids == IMAGE_TOKEN).int(), **picture)


def test_a_token_that_the_model_has_not_is_refused():
    with pytest.raises(IndexError, match="embeds 0 to 96, got 97"):
        stock_and_patched("llama")[1].generate(torch.tensor([[3, 97]], device=DEVICE), max_new_tokens=2)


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
@pytest.mark.parametrize("name", ["Qwen2-7B", "Gemma2-9B", "Qwen3-30B-A3B", "Qwen3.5-2B", "DeepSeek-V2-Lite"])
def test_every_steps_logits_in_real_shapes(name, batch):
    """In bf16, against the stock model fed the same tokens. Every expert is chosen, or rounding would pick others."""
    sizes = {"num_hidden_layers": 2, "vocab_size": 4096, "num_experts": 8}
    own = {
        "Gemma2-9B": {"sliding_window": 40},
        "Qwen3.5-2B": {"num_hidden_layers": 4},
        "DeepSeek-V2-Lite": {"num_experts": 6, "n_routed_experts": 6},
    }
    stock = load_model(name, **sizes | own.get(name, {}))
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
