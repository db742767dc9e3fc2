"""With a draft, the tokens, scores and cache are those of plain generation."""

import contextlib
import copy
import itertools
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

import tilegym
from tests.generation.helpers import (
    EVERYTHING,
    LONGROPE,
    assert_same_cache,
    assert_same_output,
    generate_fast,
    prompt,
    why_not_fast,
)
from tests.helpers import DEVICE, on_each_language
from tests.transformers import census, test_qwens_and_gemmas
from tests.transformers.models import (
    CACHE,
    RECURRENT,
    VOCABULARY,
    assert_same,
    each_family_if_thorough,
    gemma4_prompt,
    on_kernels_alone,
    stock_and_patched,
    tiny_model,
    tokens,
)
from tilegym.engine.drafts.assistant import Assistant
from tilegym.engine.drafts.checker import Checker
from tilegym.engine.drafts.choice import Rules
from tilegym.engine.drafts.costs import Costs
from tilegym.engine.drafts.lookup import Lookup
from tilegym.engine.drafts.rounds import Drafts, Rounds
from tilegym.engine.drafts.tape import Tape
from tilegym.engine.runner import Runner
from tilegym.transformers.families import family_of
from tilegym.transformers.generation import assistants, drafted, drafting
from tilegym.transformers.generation.reader import Reader
from tilegym.transformers.generation.sampling import for_many_places, sped_up
from tilegym.transformers.generation.state import state_of_model

pytestmark = pytest.mark.usefixtures("small_pools")

LOOKUP = {"prompt_lookup_num_tokens": 4}
QWEN = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}


@pytest.fixture(autouse=True)
def checks(monkeypatch):
    """The vocabulary and the width of each check. Drafts are as cheap as they are for a large model."""
    seen, check = [], Runner.check

    def counted(runner, feeds, tokens, *rest):
        results = check(runner, feeds, tokens, *rest)
        seen.append((results[0].shape[2], tokens.shape[1]))
        return results

    monkeypatch.setattr(Runner, "check", counted)
    monkeypatch.setattr(Costs, "step", lambda self, rows, width: self.layers * (1 + width / 50))
    return seen


def foresee(monkeypatch, text, wrong=0.25):
    """Have lookups draft this text, with mistakes at other places in each row."""
    is_wrong = torch.rand(text.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(DEVICE) < wrong
    future = torch.nn.functional.pad((text + is_wrong) % VOCABULARY, (0, 64))

    class Seer(Lookup):
        def draft(self, tape, count, choose):
            tape.write(0, future.gather(1, tape.lengths + tape.span(0, max(count, 1))))
            return max(count, 1)

    monkeypatch.setattr(drafting, "Lookup", Seer)


def like(model, count=3, noise=0.01, is_patched=True):
    """An assistant that is mostly right."""
    assistant = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in assistant.parameters():
            parameter.add_(torch.randn_like(parameter) * noise)
    assistant.generation_config.update(num_assistant_tokens=count, num_assistant_tokens_schedule="constant")
    return tilegym.patch(assistant) if is_patched else assistant


def assert_drafts_change_nothing(monkeypatch, checks, stock, patched, **options):
    """For three rows that each go at their own pace, and for one with its cache."""
    given = {**prompt(9, 2, 5), "max_new_tokens": 26, **options}
    foresee(monkeypatch, expected := stock.generate(**given))
    assert generate_fast(patched, **given, **LOOKUP).tolist() == expected.tolist()
    assert len(checks) < 16
    given = {**prompt(13), "max_new_tokens": 11, "return_dict_in_generate": True, **options}
    foresee(monkeypatch, (expected := stock.generate(**given)).sequences)
    actual = generate_fast(patched, **given, **LOOKUP)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_same_cache(actual[CACHE], expected[CACHE])


@each_family_if_thorough
def test_each_row_accepts_its_own_count(family, monkeypatch, checks):
    assert_drafts_change_nothing(monkeypatch, checks, *stock_and_patched(family))


@pytest.mark.parametrize("family", ["deepseek_v2", "lfm2_moe"])
def test_latents_and_short_convolutions(family, monkeypatch, checks):
    assert_drafts_change_nothing(monkeypatch, checks, *stock_and_patched(family))


@on_each_language
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    "family", ["qwen2", *(pytest.param(x, marks=pytest.mark.thorough) for x in ("qwen3_5_text", "deepseek_v2"))]
)
def test_a_check_on_kernels(family, monkeypatch):
    stock, patched = stock_and_patched(family)
    lengths = [14, 14] if family in RECURRENT else [14]  # such a layer takes a token of each row, with a stride
    given = {**prompt(*lengths), "max_new_tokens": 4, **EVERYTHING}
    foresee(monkeypatch, (expected := stock.generate(**given)).sequences, wrong=0)
    with on_kernels_alone():
        assert_same_output(generate_fast(patched, **given, prompt_lookup_num_tokens=2), expected)


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text"])
@pytest.mark.usefixtures("as_graphs")
def test_rows_that_fill_up_a_graph_touch_no_others(family):
    stock, patched = stock_and_patched(family)
    assistant = like(stock)
    for rows in (12, 9):
        given = {**prompt(*range(1, rows + 1)), "max_new_tokens": 10}
        assert generate_fast(patched, **given, assistant_model=assistant).tolist() == stock.generate(**given).tolist()


def test_adapters_that_rows_choose(monkeypatch):
    peft = pytest.importorskip("peft")
    stock = peft.get_peft_model(
        tiny_model("llama"), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    patched = tilegym.patch(copy.deepcopy(stock.eval()))
    given = {**prompt(6, 4), "max_new_tokens": 12, "adapter_names": ["__base__", "default"]}
    foresee(monkeypatch, expected := stock.generate(**given))
    assert generate_fast(patched, **given, **LOOKUP).tolist() == expected.tolist()


def test_a_model_that_assists_itself_gives_each_row_its_adapter(checks):
    peft = pytest.importorskip("peft")
    stock = peft.get_peft_model(tiny_model("llama"), peft.LoraConfig(init_lora_weights=False)).eval()
    patched, given = like(stock, noise=0), {**prompt(6, 4), "max_new_tokens": 13}
    given["adapter_names"] = ["__base__", "default"]
    assert generate_fast(patched, **given, assistant_model=patched).tolist() == stock.generate(**given).tolist()
    assert sum(width == 4 for _, width in checks) == 3


def test_a_static_cache_with_no_room_to_spare(monkeypatch):
    stock, patched = stock_and_patched("gemma2")
    given = {**prompt(6), "max_new_tokens": 12, "cache_implementation": "static", "return_dict_in_generate": True}
    foresee(monkeypatch, (expected := stock.generate(**given)).sequences)
    assert_same_cache(generate_fast(patched, **given, **LOOKUP)[CACHE], expected[CACHE])


def test_a_prompt_with_a_picture_or_of_embeddings(monkeypatch):
    stock, patched = stock_and_patched("gemma4")
    given = {**gemma4_prompt(), "max_new_tokens": 10}
    foresee(monkeypatch, expected := stock.generate(**given))
    assert generate_fast(patched, **given, **LOOKUP).tolist() == expected.tolist()
    stock, patched = stock_and_patched("llama")
    given = {"inputs_embeds": stock.get_input_embeddings()(tokens(2, 5)), "max_new_tokens": 10}
    monkeypatch.setattr(drafting, "Lookup", Lookup)
    assert generate_fast(patched, **given, **LOOKUP).tolist() == stock.generate(**given).tolist()


def test_a_lookup_finds_what_repeats(checks):
    stock, patched = stock_and_patched("llama")
    given = {**prompt(7, 3), "max_new_tokens": 60, "suppress_tokens": list(range(3, VOCABULARY))}
    assert generate_fast(patched, **given, **LOOKUP).tolist() == stock.generate(**given).tolist()
    assert len(checks) < 50


@pytest.mark.parametrize("is_patched", [True, False], ids=["on its engine", "by its forward"])
@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_an_assistant_that_is_always_right_needs_a_check_for_every_four_tokens(family, is_patched, checks):
    stock, patched = stock_and_patched(family)
    given, assistant = {**prompt(9, 1, 5), "max_new_tokens": 21}, like(stock, noise=0, is_patched=is_patched)
    if family == "qwen3_5_text" and not is_patched:
        with pytest.raises(ValueError, match=r"batch_size = 1|stateful"):
            patched.generate(**given, assistant_model=assistant)
        assert "the assistant has recurrent layers" in why_not_fast(patched)
        return
    assert generate_fast(patched, **given, assistant_model=assistant).tolist() == stock.generate(**given).tolist()
    assert [width for _, width in checks] == ([2, 1, 1, 4] if is_patched else [4]) * 5


@pytest.mark.parametrize("is_patched", [True, False], ids=["on its engine", "by its forward"])
@pytest.mark.parametrize("outputs", [{}, EVERYTHING], ids=["at once", "token by token"])
def test_an_assistant_recovers_from_its_mistakes(is_patched, outputs, monkeypatch, checks):
    """It is the model itself, but every third draft is spoilt after the fact."""
    stock, patched = stock_and_patched("qwen2")
    given, assistant = {**prompt(6), "max_new_tokens": 28}, like(stock, noise=0, is_patched=is_patched)
    source = Assistant if is_patched else assistants._EagerAssistant
    draft, rounds = source.draft, itertools.count()

    def spoilt(self, tape, count, choose):
        draft(self, tape, count, choose)
        if next(rounds) % 3 == 0:
            tape.write(0, (tape.read(0, 1) + 1) % VOCABULARY)
        return count

    monkeypatch.setattr(source, "draft", spoilt)
    actual = generate_fast(patched, **given, **outputs, assistant_model=assistant)
    assert (actual.sequences if outputs else actual).tolist() == stock.generate(**given).tolist()
    assert sum(width == 4 for _, width in checks) == 9  # 1 + 4 + 4 tokens, three times


@pytest.mark.parametrize("lengths", [(5,), (5, 2)], ids=str)
def test_an_assistant_reads_no_position_past_the_length_limit(lengths):
    stock, patched = stock_and_patched("llama")
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_positions=14, n_embd=16, n_layer=1, n_head=2)
    assistant = like(transformers.GPT2LMHeadModel(config).to(DEVICE).eval(), 4, is_patched=False)
    given = {**prompt(*lengths), "max_new_tokens": 11}
    assert generate_fast(patched, **given, assistant_model=assistant).tolist() == stock.generate(**given).tolist()


def test_an_assistant_is_not_misled_by_the_pictures_of_its_last_call(checks):
    stock, patched = test_qwens_and_gemmas.stock_and_patched("qwen2_vl")
    stock.generate(**test_qwens_and_gemmas.with_images("qwen2_vl"), max_new_tokens=2)
    assistant, given = like(stock, noise=0, is_patched=False), {**prompt(5), "max_new_tokens": 13}
    assert generate_fast(patched, **given, assistant_model=assistant).tolist() == stock.generate(**given).tolist()
    assert len(checks) == 3


def test_an_assistant_with_another_kind_of_cache_is_transformers_to_run():
    stock, patched = stock_and_patched("llama", vocab_size=128)
    kind, settings = census.tiny_settings("deepseek_v32")
    assistant = like(census.build(kind, settings | {"vocab_size": 128}).to(DEVICE), is_patched=False)
    given = {**prompt(5), "max_new_tokens": 6}
    assert patched.generate(**given, assistant_model=assistant).tolist() == stock.generate(**given).tolist()
    assert "another kind of cache" in why_not_fast(patched)


def test_a_recurrent_assistant_keeps_its_graphs_from_the_first_round_on():
    stock, patched = stock_and_patched("lfm2_moe")
    generate_fast(patched, **prompt(5), max_new_tokens=20, assistant_model=(assistant := like(stock, noise=0)))
    assert state_of_model(assistant).idle[0].runner.memory.moves <= 2  # for the prompt, and after it


@pytest.mark.parametrize("padding", [-7, 31])
def test_an_assistant_whose_vocabulary_is_padded_otherwise(padding, checks):
    stock, patched = stock_and_patched("llama")
    assistant = like(stock, noise=0, is_patched=False)
    assistant.resize_token_embeddings(VOCABULARY + padding, mean_resizing=False)
    given = {**prompt(9, 4), "max_new_tokens": 16, "repetition_penalty": 1.3}
    given["input_ids"][0, -1] = VOCABULARY - 1
    actual = generate_fast(patched, **given, assistant_model=tilegym.patch(assistant))
    assert actual.tolist() == stock.generate(**given).tolist()
    assert checks.count((VOCABULARY, 4)) < 14


@pytest.mark.parametrize(
    "options",
    [{"repetition_penalty": 1.5}, {"min_new_tokens": 7}, {"min_length": 15}, {"no_repeat_ngram_size": 1}],
    ids=str,
)
def test_processors_see_each_true_prefix_and_rows_end_inside_a_draft(options, monkeypatch, checks):
    stock, patched = stock_and_patched("llama")
    given = {**prompt(8, 3, 5), "max_new_tokens": 20, "eos_token_id": list(range(10, 22)), **options}
    foresee(monkeypatch, expected := stock.generate(**given), wrong=0.1)
    if "no_repeat_ngram_size" not in options:
        monkeypatch.delattr(drafted, "_TokenByToken")
    assert generate_fast(patched, **given, **LOOKUP).tolist() == expected.tolist()
    assert len(checks) < expected.shape[1] - 9


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
@pytest.mark.parametrize("stop", ["end token", "criterion", "length"])
def test_a_cache_ends_where_the_text_does(family, stop, monkeypatch):
    stock, patched = stock_and_patched(family)
    given = {**prompt(13), "max_new_tokens": 20, "return_dict_in_generate": True, "repetition_penalty": 9.0}
    foresee(monkeypatch, whole := stock.generate(**given).sequences, wrong=0)
    given |= {
        "end token": {"eos_token_id": whole[0, 20].item()},
        "criterion": {"stopping_criteria": [lambda ids, _: ids[:, -1] == whole[0, 20]]},
        "length": {"max_new_tokens": 8},
    }[stop]
    actual, expected = generate_fast(patched, **given, **LOOKUP), stock.generate(**given)
    assert actual.sequences.tolist() == expected.sequences.tolist() == whole[:, :21].tolist()
    assert_same_cache(actual[CACHE], expected[CACHE])
    more = {"input_ids": torch.cat((actual.sequences, tokens(1, 2)), 1), "max_new_tokens": 6}
    foresee(monkeypatch, expected := stock.generate(**more))
    mask = torch.ones_like(more["input_ids"])
    after = generate_fast(patched, **more, attention_mask=mask, **LOOKUP, **{CACHE: actual[CACHE]})
    assert after.tolist() == expected.tolist()


def test_the_callers_code_and_the_outputs_are_as_in_plain_sampling(monkeypatch, checks):
    stock, patched = stock_and_patched("qwen2")
    given, logs = prompt(5, 3), []

    def process(ids, scores):
        logs[-1].append(("processor", ids.tolist()))
        return scores.index_fill_(1, ids[:, -1], -9.0)

    def stop(ids, scores):
        logs[-1].append(("criterion", ids.tolist(), len(scores)))
        return ids.shape[1] >= torch.tensor([9, 22], device=ids.device)

    class Streamer:
        def put(self, tokens):
            logs[-1].append(tokens.tolist())

        def end(self):
            logs[-1].append("end")

    def run(model, **more):
        logs.append([])
        torch.manual_seed(1)
        options = {"logits_processor": [process], "stopping_criteria": [stop], "streamer": Streamer(), **QWEN}
        options |= {"max_new_tokens": 20, "eos_token_id": VOCABULARY, "output_hidden_states": True, **EVERYTHING}
        return model.generate(**given, **options, **more)

    foresee(monkeypatch, (expected := run(stock)).sequences, wrong=0.1)
    assert_same_output(actual := run(patched, **LOOKUP), expected)
    assert logs[1] == logs[0]
    assert 0 < len(checks) < 10
    assert_same_cache(actual[CACHE], expected[CACHE], given["attention_mask"])
    for ours, theirs in zip(actual.hidden_states[1:], expected.hidden_states[1:], strict=True):
        assert_same(torch.stack(ours), torch.stack(theirs))


def test_a_streamer_gets_a_column_at_a_time(monkeypatch):
    stock, patched = stock_and_patched("llama")
    given, logs = {**prompt(5, 3), "max_new_tokens": 20, "eos_token_id": list(range(10, 22))}, []
    monkeypatch.setattr(transformers.TextStreamer, "put", lambda _, tokens: logs[-1].append(tokens.tolist()))
    monkeypatch.setattr(transformers.TextStreamer, "end", lambda _: logs[-1].append("end"))
    for model, options in ((stock, {}), (patched, LOOKUP)):
        logs.append([])
        foresee(monkeypatch, model.generate(**given, **options, streamer=transformers.TextStreamer(None)))
    assert logs[1] == logs[0]


def test_a_failure_leaves_the_accepted_tokens_in_a_cache(monkeypatch):
    stock, patched = stock_and_patched("qwen3_5_text")
    given, cache, rounds = prompt(6), transformers.DynamicCache(config=stock.config), itertools.count()
    foresee(monkeypatch, text := stock.generate(**given, max_new_tokens=30), wrong=0)

    def fail(runner, *arguments, check=Runner.check):
        results = check(runner, *arguments)
        if next(rounds) == 2:
            raise KeyboardInterrupt
        return results

    monkeypatch.setattr(Runner, "check", fail)
    with pytest.raises(KeyboardInterrupt):
        patched.generate(**given, max_new_tokens=30, **LOOKUP, **{CACHE: cache})
    with torch.no_grad():  # the host had seen one round of five
        assert_same_cache(cache, stock(text[:, :11])[CACHE])


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_an_interrupt_just_after_a_round_was_accepted(family, monkeypatch):
    stock, patched = stock_and_patched(family)
    given, cache = prompt(18), transformers.DynamicCache(config=stock.config)
    foresee(monkeypatch, text := stock.generate(**given, max_new_tokens=20), wrong=0)
    monkeypatch.setattr(drafting.Pace, "learn", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        patched.generate(**given, max_new_tokens=20, **LOOKUP, **{CACHE: cache})
    with torch.no_grad():
        assert_same_cache(cache, stock(text[:, :23])[CACHE])


@pytest.mark.parametrize("outputs", [{}, EVERYTHING], ids=["at once", "token by token"])
def test_an_end_token_with_no_pad_token(outputs):
    stock, patched = stock_and_patched("llama", pad_token_id=None)
    given = {**prompt(5, 3), "max_new_tokens": 9}
    end = stock.generate(**given)[0, 7].item()
    actual = generate_fast(
        patched, **given, **outputs, **LOOKUP, stopping_criteria=[transformers.EosTokenCriteria(end)]
    )
    assert (actual.sequences if outputs else actual).tolist() == stock.generate(**given, eos_token_id=end).tolist()


def test_counts_from_numpy(checks):
    (stock, patched), given = stock_and_patched("llama"), {**prompt(5), "max_new_tokens": 6}
    for options in ({"prompt_lookup_num_tokens": np.int64(2)}, {"assistant_model": like(stock, np.int64(2))}):
        checks.clear()
        assert generate_fast(patched, **given, **options).tolist() == stock.generate(**given).tolist()
        assert max(width for _, width in checks) == 3


def test_a_model_that_is_changed_inside_a_draft(monkeypatch):
    def run(model, **options):
        def change(ids, scores):
            if ids.shape[1] == 9:
                model.model.layers[1].mlp.down_proj.weight.mul_(3)
            return scores

        return model.generate(**given, logits_processor=[change], **options)

    (stock, patched), given = stock_and_patched("llama"), {**prompt(7), "max_new_tokens": 9, **EVERYTHING}
    foresee(monkeypatch, (expected := run(stock)).sequences, wrong=0)
    assert_same_output(run(patched, **LOOKUP), expected)


@pytest.mark.parametrize("draft", ["lookup", "bad assistant", "fair assistant"])
def test_sampling_keeps_the_models_distribution(draft, monkeypatch):
    """A chi-square test of all 81 texts of four tokens from three, against their exact probabilities."""
    monkeypatch.setattr(drafting, "_MOST_CHECKED", 2**14)
    monkeypatch.delattr(drafted, "_TokenByToken")
    sizes = {"vocab_size": 3, "num_hidden_layers": 1}
    (stock, patched), rows, ids = stock_and_patched("llama", **sizes), 2000, torch.tensor([[1, 2, 2, 1]], device=DEVICE)
    options = {"lookup": {"prompt_lookup_num_tokens": 2}}.get(draft) or {
        "assistant_model": like(stock, 2, 0.3 if draft == "bad assistant" else 0.03)
    }
    texts = torch.cat((ids.expand(81, -1), torch.cartesian_prod(*[torch.arange(3, device=DEVICE)] * 4)), 1)
    with torch.no_grad():
        logits = stock(texts).logits
    penalize, expected = transformers.RepetitionPenaltyLogitsProcessor(1.4), rows
    for column in range(4, 8):
        scores = penalize(texts[:, :column], logits[:, column - 1]) / 2.0
        expected = expected * scores.softmax(1).gather(1, texts[:, column, None])[:, 0]
    torch.manual_seed(0)
    sampling = {"do_sample": True, "temperature": 2.0, "repetition_penalty": 1.4, "num_return_sequences": rows}
    drawn = generate_fast(patched, input_ids=ids, max_new_tokens=4, **sampling, **options)
    counts = (drawn[:, None] == texts).all(2).sum(0)
    assert ((counts - expected) ** 2 / expected).sum() < 125  # which 80 degrees of freedom pass once in 1000


@pytest.mark.parametrize("padding", [-2, 3])
def test_truncated_sampling_keeps_its_distribution_beside_a_padded_assistant(padding, monkeypatch):
    monkeypatch.setattr(drafting, "_MOST_CHECKED", 2**14)
    monkeypatch.delattr(drafted, "_TokenByToken")
    (stock, patched), rows = stock_and_patched("llama", vocab_size=6, num_hidden_layers=1), 1500
    assistant, ids = like(stock, 2, 0.05, is_patched=False), torch.tensor([[1, 5, 2]], device=DEVICE)
    assistant.resize_token_embeddings(6 + padding, mean_resizing=False)
    texts = torch.cat((ids.expand(216, -1), torch.cartesian_prod(*[torch.arange(6, device=DEVICE)] * 3)), 1)
    with torch.no_grad():
        scores = stock(texts).logits[:, 2:5].flatten(0, 1) / 2.0
    for warp in (
        transformers.TopKLogitsWarper(5),
        transformers.TopPLogitsWarper(0.85),
        transformers.MinPLogitsWarper(0.3),
    ):
        scores = warp(None, scores)
    expected = rows * scores.softmax(1).gather(1, texts[:, 3:].reshape(-1, 1)).view(-1, 3).prod(1)
    torch.manual_seed(0)
    sampling = {"do_sample": True, "temperature": 2.0, "top_k": 5, "top_p": 0.85, "min_p": 0.3}
    sampling |= {"num_return_sequences": rows, "assistant_model": tilegym.patch(assistant)}
    counts = (generate_fast(patched, input_ids=ids, max_new_tokens=3, **sampling)[:, None] == texts).all(2).sum(0)
    possible = int((is_possible := expected > 0).sum())
    assert 8 <= possible < 125
    assert counts[is_possible].sum() == rows
    assert ((counts - expected) ** 2 / expected)[is_possible].sum() < possible + 5 * (2 * possible) ** 0.5


def test_an_assistant_that_samples_as_the_model_does_is_always_right(checks):
    stock, patched = stock_and_patched("llama")
    generate_fast(patched, **prompt(5, 2), **QWEN, min_p=0.05, max_new_tokens=21, assistant_model=like(stock, noise=0))
    assert sum(width == 4 for _, width in checks) == 5


@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v2", "qwen3_5_text"])
@pytest.mark.parametrize("draft", ["lookup", "assistant"])
def test_queuing_a_round_reads_nothing_on_the_host(family, draft, monkeypatch):
    """On the meta device, where such a read fails."""
    model = tilegym.patch(tiny_model(family).bfloat16()).to("meta")
    decoder = family_of(model).read_decoder(Reader(model, family_of(model).has))

    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # which knows no such device

    def checker():
        runner = Runner(decoder)
        runner.read = lambda: decoder
        return Checker(runner, [runner.memory.new_sequence() for _ in range(2)], [0, 0], VOCABULARY)

    tape = Tape(ids := torch.tensor([[3, 4], [5, 6]], device="cpu"))
    tape.tokens, tape.lengths, tape.unseen = (x.to("meta") for x in (tape.tokens, tape.lengths, tape.unseen))
    stock = [transformers.RepetitionPenaltyLogitsProcessor(1.1), transformers.TemperatureLogitsWarper(0.7)]
    stock += [transformers.TopKLogitsWarper(9), transformers.TopPLogitsWarper(0.8), transformers.MinPLogitsWarper(0.1)]
    rules = Rules(VOCABULARY, True, for_many_places(sped_up(stock), ids.to("meta")))
    drafter = Lookup(8, tape.tokens.device) if draft == "lookup" else Assistant(checker(), [[4], [6]], 2)
    rounds = Rounds(Drafts(checker(), drafter, None), tape, rules, [7], 20)
    for _ in range(2):
        with pytest.raises(NotImplementedError, match="meta tensor") as raised:
            rounds._queue(3)
        assert "on_host = " in str(raised.traceback[-1].statement)  # the copy that the host waits for a round later


@pytest.mark.gpu
@pytest.mark.parametrize("draft", ["lookup", "assistant"])
def test_queuing_a_round_waits_for_nothing(draft, monkeypatch):
    stock, patched = stock_and_patched("llama")
    given = {**prompt(5, 3), **QWEN, "eos_token_id": [1000, 1001], "max_new_tokens": 60, "min_p": 0.01}
    given |= LOOKUP if draft == "lookup" else {"assistant_model": like(stock)}

    def forbidding(rounds, width, queue=Rounds._queue):
        torch.cuda.set_sync_debug_mode("error" if len(rounds._tape.rows[0]) > 6 else "default")
        try:
            return queue(rounds, width)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    for is_warm in (False, False, True):
        if is_warm:
            monkeypatch.setattr(Rounds, "_queue", forbidding)
        torch.manual_seed(0)
        assert generate_fast(patched, **given).shape[1] == 65


def test_scores_that_are_no_distribution_are_refused():
    _, patched = stock_and_patched("llama")
    with pytest.raises(RuntimeError, match="NaN, inf or nothing but -inf"):
        patched.generate(**prompt(5), do_sample=True, suppress_tokens=range(VOCABULARY), max_new_tokens=3, **LOOKUP)


def test_a_lookup_that_never_matches_stops_drafting(monkeypatch, checks):
    monkeypatch.setattr(Costs, "step", lambda self, rows, width: 1 + 0.1 * (width > 1) + width / 200)
    stock, patched = stock_and_patched("llama")
    given = {**prompt(5), "max_new_tokens": 50}
    whole = stock.generate(**given)
    foresee(monkeypatch, torch.cat((whole[:, :35] + 1, whole[:, 35:]), 1), wrong=0)
    assert generate_fast(patched, **given, **LOOKUP).tolist() == whole.tolist()
    widths = [width for _, width in checks]
    assert set(widths[16:29]) == {1}
    assert widths[-1] > 2


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_an_assistant_rests_and_catches_up(family, monkeypatch, checks):
    stock, patched = stock_and_patched(family)
    widths = itertools.cycle([4, 1, 1, 1, 2, 1])
    monkeypatch.setattr(drafting.Pace, "next_width", lambda _: next(widths))
    given = {**prompt(5, 2), "max_new_tokens": 21}
    actual = generate_fast(patched, **given, assistant_model=like(stock, noise=0))
    assert actual.tolist() == stock.generate(**given).tolist()
    assert [width for _, width in checks] == [2, 1, 1, 4, 1, 1, 1, 2, 2, 1] * 2


def test_an_assistant_that_cannot_pay_is_not_run(checks, caplog):
    stock, patched = stock_and_patched("llama")
    drafting.warn_once.cache_clear()
    given = {**prompt(5), "max_new_tokens": 6}
    actual = generate_fast(patched, **given, assistant_model=tiny_model("llama", num_hidden_layers=4))
    assert actual.tolist() == stock.generate(**given).tolist()
    assert not checks
    assert "makes no drafts" in caplog.text


def test_what_the_engine_does_not_draft_for_is_transformers_to_serve_or_refuse():
    stock, patched = stock_and_patched("llama", rope_parameters=LONGROPE, max_position_embeddings=32)
    given = {**prompt(9), "max_new_tokens": 4, **LOOKUP}
    assert patched.generate(**given).tolist() == stock.generate(**given).tolist()
    assert "longrope" in why_not_fast(patched)
    with pytest.raises(ValueError, match="num_return_sequences has to be 1"):
        patched.generate(**given, do_sample=True, num_return_sequences=2)
    _, patched = stock_and_patched("llama")
    with pytest.raises(ValueError, match="different tokenizers"):
        patched.generate(**prompt(3), max_new_tokens=4, assistant_model=tiny_model("llama", vocab_size=2000))
    with pytest.raises(ValueError, match="prompt_lookup_num_tokens: expected a positive int"):
        patched.generate(**prompt(3), max_new_tokens=4, prompt_lookup_num_tokens=0)
