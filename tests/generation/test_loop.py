"""It is still transformers' `generate`."""

import numpy as np
import pytest
import torch
import transformers

from tests.generation.helpers import both, generate_fast, prompt
from tests.helpers import ON_GPU, assert_identical, randn
from tests.transformers.models import CACHE, stock_and_patched
from tilegym.transformers.generation.sampling import sped_up

QWEN = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}


@pytest.fixture
def models():
    return stock_and_patched("llama")


@pytest.mark.parametrize(
    "options",
    [
        QWEN,
        {},
        {"top_k": 0, "top_p": 0.5},
        {"top_k": 500, "top_p": 0.99, "min_p": 0.2},
        {"top_k": 0, "typical_p": 0.7, "no_repeat_ngram_size": 1, "renormalize_logits": True},
        {"num_return_sequences": 3, "eos_token_id": list(range(10, 40)), "min_new_tokens": 4},
        {"guidance_scale": 2.0},
        {"sequence_bias": [[[token], 1e9] for token in (5, 6, 7)]},
    ],
    ids=str,
)
def test_a_seed_samples_the_stock_models_tokens(models, options):
    given = prompt(5) if "guidance_scale" in options else prompt(5, 3)
    both(*models, **given, do_sample=True, **options)


def test_rows_stop_at_any_of_their_eos_tokens_and_are_then_padded(models):
    given = prompt(5, 3)
    free = models[0].generate(**given, max_new_tokens=8)[:, 5:]
    ends = [free[0, 1].item(), free[1, 4].item()]
    actual, _ = both(*models, **given, eos_token_id=ends)
    assert actual.sequences.shape[1] <= 10
    assert actual[CACHE].get_seq_length() == actual.sequences.shape[1] - 1


def test_the_callers_code_is_called_as_the_stock_loop_calls_it(models):
    given, logs = prompt(5, 3), []

    def process(ids, scores):
        logs[-1].append(("processor", ids.tolist()))
        return scores.index_fill_(1, ids[:, -1], -9.0)

    def stop(ids, scores):
        logs[-1].append(("criterion", ids.tolist(), len(scores)))
        return ids.shape[1] >= torch.tensor([7, 9], device=ids.device)

    class Streamer:
        def put(self, tokens):
            logs[-1].append(("put", tokens.tolist(), tokens.device, tokens.dtype))

        def end(self):
            logs[-1].append(("end",))

    options = {"logits_processor": transformers.LogitsProcessorList([process]), "stopping_criteria": [stop]}
    options |= {"streamer": Streamer(), "do_sample": True, "output_scores": True, "return_dict_in_generate": True}
    for generate in (models[0].generate, lambda **kwargs: generate_fast(models[1], **kwargs)):
        logs.append([])
        torch.manual_seed(1)
        output = generate(**given, **options, max_new_tokens=20)
        logs[-1].append((output.sequences.tolist(), torch.rand(3, device=output.sequences.device).tolist()))
    assert logs[1] == logs[0]
    assert len(logs[1]) == 1 + 4 * 3 + 2


@pytest.mark.usefixtures("as_graphs")
@pytest.mark.parametrize("drafts", [{}, {"prompt_lookup_num_tokens": 2}], ids=["plain", "drafts"])
@pytest.mark.parametrize("limit", [4.5, 600.0, np.int64(600), torch.tensor(600), float("inf")], ids=repr)
def test_a_length_limit_that_is_no_int(models, limit, drafts):
    """One past 512 tokens also sets the width of a graph's block table."""
    given = prompt(5)
    end = models[0].generate(**given, max_new_tokens=8)[0, -1].item()
    options = {"max_new_tokens": limit, "eos_token_id": end}
    expected = models[0].generate(**given, **options)
    assert expected.shape[1] == (10 if limit == 4.5 else 13)
    assert generate_fast(models[1], **given, **options, **drafts).tolist() == expected.tolist()


@pytest.mark.parametrize("drafts", [{}, {"prompt_lookup_num_tokens": 2}], ids=["plain", "drafts"])
def test_integer_scores_and_a_verdict_in_a_column(models, drafts):
    options = {
        "logits_processor": [lambda _, scores: scores.argsort().argsort()],
        "stopping_criteria": [lambda ids, _: ids.new_full((1, 1), ids.shape[1] == 9, dtype=torch.bool)],
        "max_new_tokens": 8,
        **prompt(5),
    }
    expected = models[0].generate(**options)
    assert expected.shape[1] == 9
    assert generate_fast(models[1], **options, **drafts).tolist() == expected.tolist()


def test_passing_the_models_length_still_warns(monkeypatch):
    warnings = []
    monkeypatch.setattr(transformers.generation.stopping_criteria.logger, "warning_once", warnings.append)
    generate_fast(stock_and_patched("llama", max_position_embeddings=6)[1], **prompt(5), max_new_tokens=4)
    assert "exceeded the model's predefined maximum length" in warnings[0]


def test_generation_settings_in_the_models_config_are_still_refused(models):
    models[1].config.top_k = 3
    with pytest.raises(ValueError, match="generation"):
        models[1].generate(**prompt(3), max_new_tokens=2)


def test_a_call_from_within_a_call(models):
    stock, patched = models
    inner, seen = prompt(4), []

    def process(ids, scores):
        seen.append(patched.generate(**inner, max_new_tokens=3).tolist())
        return scores

    both(stock, patched, **prompt(6), logits_processor=[process], max_new_tokens=3)
    assert seen == [stock.generate(**inner, max_new_tokens=3).tolist()] * 6


def test_inference_mode_and_then_not(models):
    given = prompt(5)
    with torch.inference_mode():
        both(*models, **given)
    both(*models, **given)


@pytest.mark.parametrize("junk", [torch.nan, -torch.inf, torch.inf])
@pytest.mark.parametrize("options", [QWEN, {"top_k": 0}], ids=["nucleus", "plain"])
def test_scores_that_are_no_distribution_are_refused(models, junk, options):
    def spoil(ids, scores):
        return scores.index_fill(0, torch.tensor([1], device=scores.device), junk)

    with pytest.raises(RuntimeError, match="NaN, inf or nothing but -inf"):
        models[1].generate(**prompt(5, 3), do_sample=True, logits_processor=[spoil], max_new_tokens=3, **options)
    both(*models, **prompt(5, 3))


@pytest.mark.gpu
def test_only_the_stop_is_waited_for(models):
    """Nothing between a token and the next step's launch may wait for the device."""
    given, options = prompt(5, 3), {"do_sample": True, "eos_token_id": [1000, 1001], "max_new_tokens": 8, **QWEN}
    generate_fast(models[1], **given, **options)

    def forbid_waits(ids, scores):
        torch.cuda.set_sync_debug_mode("error" if 6 <= ids.shape[1] < 11 else "default")
        return scores

    try:
        assert generate_fast(models[1], **given, **options, logits_processor=[forbid_waits]).shape[1] == 13
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("top_p", [0.0, 0.31, 0.81, 0.997])
@pytest.mark.parametrize(("top_k", "at_least"), [(1, 1), (20, 1), (20, 3), (2, 5), (9000, 1)])
def test_top_k_then_top_p_keeps_what_transformers_keeps(top_k, top_p, at_least):
    scores = randn(40, 5003, dtype=torch.float32, scale=3)
    scores[8:] = (scores[8:] * torch.linspace(0.02, 4, 32, device=scores.device)[:, None]).round()  # ties
    scores[0], scores[1, 3:] = 0.5, -torch.inf
    warpers = [transformers.TopKLogitsWarper(top_k), transformers.TopPLogitsWarper(top_p, min_tokens_to_keep=at_least)]
    (ours,) = sped_up(warpers)
    # In float64, so that neither's sum over thousands of tokens is off by one.
    actual, expected = ours(None, scores.double()), transformers.LogitsProcessorList(warpers)(None, scores.double())
    assert ((actual == scores) | actual.isneginf()).all()
    # The CPU's sort leaves equal scores in no set order.
    assert_identical(*(x if ON_GPU else x.sort().values for x in (actual, expected)))


def test_a_trainer_that_switches_the_cache_off_gets_none_back(models):
    actual, _ = both(*(model.train() for model in models), **prompt(5, 3), use_cache=False)
    assert CACHE not in actual
