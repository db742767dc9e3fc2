"""What the loop saves between two steps changes no answer."""

import copy

import pytest
import torch
import transformers

import tilegym
from tests.generation.helpers import EVERYTHING, both, generate_fast, prompt, why_not_fast
from tests.generation.test_loop import QWEN
from tests.transformers.models import VOCABULARY, stock_and_patched, tiny_model
from tilegym.engine import ropes, runner
from tilegym.transformers.generation import columns

pytestmark = pytest.mark.usefixtures("as_graphs")


def same_text(stock, patched, **options):
    """With no scores to return, which is when the warpers are left to the op that chooses."""
    torch.manual_seed(1)
    expected = stock.generate(**options)
    torch.manual_seed(1)
    actual = generate_fast(patched, **options)
    assert actual.tolist() == expected.tolist()
    assert actual.is_contiguous()


@pytest.mark.parametrize(
    "options",
    [
        QWEN,
        {"top_k": 0},
        {"top_k": 0, "top_p": 0.5, "temperature": 1.4},
        {"top_k": 50, "top_p": 0.99, "min_p": 0.6},
        {"typical_p": 0.7, "temperature": 0.5, "no_repeat_ngram_size": 2},
        {"do_sample": False, "repetition_penalty": 1.5},
        {"num_return_sequences": 3, "eos_token_id": list(range(10, 40)), "min_new_tokens": 4, **QWEN},
        {"logits_processor": [lambda ids, scores: scores.double()], **QWEN},
    ],
    ids=range(8),
)
def test_a_seed_gives_the_stock_text(options, monkeypatch):
    monkeypatch.setattr(columns, "_FEWEST", 1)  # so that the ids outgrow their room
    same_text(*stock_and_patched("llama"), **prompt(5, 3), **{"do_sample": True, "max_new_tokens": 14, **options})


@pytest.mark.parametrize("ignored", ["padding", 3, 9])
def test_a_penalty_that_ignores_the_first_columns_is_still_one_op(ignored, monkeypatch):
    monkeypatch.setattr(columns, "_FEWEST", 1)
    (stock, patched), given = stock_and_patched("llama"), prompt(7, 3)
    own = [] if ignored == "padding" else [transformers.RepetitionPenaltyLogitsProcessor(1.5, ignored)]
    with tilegym.record_calls() as calls:
        both(stock, patched, **given, repetition_penalty=1.5, logits_processor=own, max_new_tokens=12)
    assert any(op == "repetition_penalty" for op, _ in calls)


@pytest.mark.parametrize("lengths", [(5,), (5, 3)], ids=str)
@pytest.mark.parametrize("role", ["processor", "criterion", "criterion in a list"])
def test_the_callers_code_gets_dense_ids_that_it_may_keep_or_change(lengths, role, monkeypatch):
    monkeypatch.setattr(columns, "_FEWEST", 1)
    given, logs = prompt(*lengths), []

    def process(ids, scores):
        logs[-1].append(ids.view(-1))
        if ids.shape[1] == 7:
            ids[:, -2:] = 11  # the text changes, and what was kept before does not
        if ids.shape[1] == 9:
            logs[-1][-2].zero_()  # the other way round
        return scores if role == "processor" else False

    options = {
        "processor": {"logits_processor": [process]},
        "criterion": {"stopping_criteria": [process]},
        "criterion in a list": {"stopping_criteria": [transformers.StoppingCriteriaList([process])]},
    }[role]
    for model in stock_and_patched("llama"):
        logs.append([])
        logs[-1].append(model.generate(**given, **options, repetition_penalty=1.5, max_new_tokens=6))
    assert not why_not_fast(model)
    assert [x.tolist() for x in logs[1]] == [x.tolist() for x in logs[0]]


@pytest.mark.parametrize(
    ("kind", "first", "change"),
    [
        (transformers.TemperatureLogitsWarper, 5.0, {"temperature": 0.01}),
        (transformers.TopKLogitsWarper, 50, {"top_k": 1}),
        (transformers.TopPLogitsWarper, 0.99, {"top_p": 0.01}),
        (transformers.MinPLogitsWarper, 0.001, {"min_p": 1.0}),
        (transformers.RepetitionPenaltyLogitsProcessor, 1.1, {"penalty": 0.01}),
        (transformers.MaxLengthCriteria, 14, {"max_length": 9}),
        (transformers.MaxLengthCriteria, 9, {"max_length": 14}),
        (transformers.EosTokenCriteria, VOCABULARY, {"eos_token_id": torch.arange(VOCABULARY)}),
    ],
    ids=range(8),
)
def test_the_callers_code_may_change_the_settings_of_what_it_brought(kind, first, change):
    def run(generate, change):
        def process(ids, scores):
            vars(brought).update(change if ids.shape[1] == 7 else {})
            return scores

        brought = kind(first)
        is_criterion = isinstance(brought, transformers.StoppingCriteria)
        lists = ([process], [brought]) if is_criterion else ([process, brought], [])
        torch.manual_seed(1)
        return generate(ids, None, *lists, do_sample=True, top_k=0, max_new_tokens=10).tolist()

    (stock, patched), ids = stock_and_patched("llama"), prompt(5)["input_ids"]
    assert run(patched.generate, change) == run(stock.generate, change) != run(stock.generate, {})
    assert not why_not_fast(patched)


@pytest.mark.parametrize(
    ("family", "lengths"), [("qwen2", (5,)), ("gemma2", (20, 4)), ("qwen3_5_text", (5,)), ("llama", (5,) * 9)], ids=str
)
def test_most_steps_need_no_new_batch(family, lengths, monkeypatch):
    models, packed, pack = stock_and_patched(family), [], runner.pack
    models[1].generate(**prompt(*lengths), max_new_tokens=2)  # on a GPU, a first call also rehearses
    monkeypatch.setattr(runner, "pack", lambda *arguments: packed.append(0) or pack(*arguments))
    same_text(*models, **prompt(*lengths), do_sample=True, max_new_tokens=40)
    assert len(packed) < 12


def test_positions_past_the_tables_of_rope(monkeypatch):
    monkeypatch.setattr(ropes, "POSITIONS", 10)
    monkeypatch.setattr(ropes, "PIECE", 4)
    stock, patched = stock_and_patched("llama")
    both(stock, patched, **prompt(5, 3), max_new_tokens=12)
    same_text(stock, patched, **prompt(5), max_new_tokens=12, prompt_lookup_num_tokens=2)
    both(stock, patched, **prompt(5), position_ids=torch.arange(-9, -4, device=stock.device)[None])


def test_frequencies_that_are_changed_in_place_reach_the_tables():
    models, given = stock_and_patched("llama"), prompt(5)
    before, _ = both(*models, **given)
    for model in models:
        model.model.rotary_emb.inv_freq.data.mul_(0.5)
    after, _ = both(*models, **given)
    assert not torch.equal(before.logits[-1], after.logits[-1])


@pytest.mark.parametrize("family", ["qwen2_moe", "qwen3_moe", "mixtral"])
def test_one_row_in_16_bits_takes_its_experts_as_one_op(family):
    """Every expert is chosen, as rounding could otherwise change which are."""
    stock = tiny_model(family, num_experts_per_tok=4).half()
    patched, given = tilegym.patch(copy.deepcopy(stock)), prompt(5)
    with tilegym.record_calls() as calls:
        actual = generate_fast(patched, **given, max_new_tokens=4, min_new_tokens=4, **EVERYTHING)
    assert any(op == "moe_step" for op, _ in calls)
    with torch.no_grad():
        expected = stock.float()(actual.sequences[:, :-1]).logits[:, -4:]
    torch.testing.assert_close(torch.stack(actual.logits, 1), expected, rtol=0.02, atol=0.05)
