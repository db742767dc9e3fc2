"""The caller's cache comes back whole, or empty, however a call ends."""

import copy
import sys
from unittest import mock

import pytest
import torch
import transformers

import tilegym
from tests.generation.helpers import (
    EVERYTHING,
    assert_same_cache,
    assert_same_output,
    both,
    generate_fast,
    prompt,
)
from tests.helpers import assert_identical
from tests.transformers.models import CACHE, WINDOW, stock_and_patched
from tilegym.engine.drafts.checker import Checker
from tilegym.engine.drafts.costs import Costs
from tilegym.engine.memory import Memory
from tilegym.engine.pages import PAGE
from tilegym.engine.sequence import Sequence
from tilegym.transformers.generation.caches import Loan
from tilegym.transformers.generation.rows import Rows
from tilegym.transformers.generation.state import state_of_model


@torch.no_grad()
def cache_of(model, ids):
    return model(ids, use_cache=True)[CACHE]


def test_an_interrupt_leaves_the_callers_cache_as_the_stock_loop_does():
    def interrupt(ids, scores):
        if ids.shape[1] == 11:
            raise KeyboardInterrupt
        return scores

    given, caches = prompt(5), []
    for model in stock_and_patched("qwen2"):
        caches.append(transformers.DynamicCache(config=model.config))
        with pytest.raises(KeyboardInterrupt):
            model.generate(**given, max_new_tokens=20, logits_processor=[interrupt], **{CACHE: caches[-1]})
    for theirs, ours in zip(*(cache.layers for cache in caches), strict=True):
        assert ours.get_seq_length() == theirs.get_seq_length()
        torch.testing.assert_close(ours.keys, theirs.keys, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "owner", "method", "call", "left"),
    [
        ("gemma2", Loan, "take", 1, 5),
        ("gemma2", Memory, "expect", 3, 9),  # after the prompt's pass
        ("gemma2", Sequence, "commit", 4, 10),  # between two rows of a step
        ("qwen3_5_text", Sequence, "release", 1, 9),
        ("qwen3_5_text", Sequence, "commit", 4, 10),  # the rows' states have seen different counts
        ("qwen3_5_text", Sequence, "accept", 2, 10),
    ],
)
def test_an_interrupt_in_the_bookkeeping_leaves_the_cache_whole(family, owner, method, call, left, monkeypatch):
    monkeypatch.setattr(Costs, "step", lambda *_: 1.0)  # so that drafts pay
    (stock, patched), given = stock_and_patched(family), prompt(9, 9)
    options = {"max_new_tokens": 3, "prompt_lookup_num_tokens": 2 if method == "accept" else None}
    generate_fast(patched, **prompt(9, 9), **options)  # which leaves other tokens in the pages
    text = stock.generate(**given, max_new_tokens=1)
    cache, expected = cache_of(stock, text[:, :5]), cache_of(stock, text[:, :left])
    outcomes = iter([*[real := getattr(owner, method)] * (call - 1), mock.Mock(side_effect=KeyboardInterrupt)])
    monkeypatch.setattr(owner, method, lambda *args: next(outcomes, real)(*args))
    with pytest.raises(KeyboardInterrupt):
        patched.generate(**given, **options, **{CACHE: cache})
    assert_same_cache(cache, expected)


@pytest.mark.usefixtures("small_pools")
@pytest.mark.parametrize(
    ("family", "rows", "owner", "method"),
    [
        ("qwen3_5_text", 2, Rows, "commit"),
        ("lfm2_moe", 2, Checker, "accept"),  # token by token
        ("lfm2_moe", 1, Checker, "accept"),  # a whole draft
        ("gemma2", 1, Checker, "accept"),  # which moves a window past a page
    ],
)
def test_an_interrupt_at_any_bytecode_of_a_commit_leaves_the_cache_whole(family, rows, owner, method, monkeypatch):
    """A call for each bytecode would be slow. So at each, a copy of the rows is abandoned."""
    monkeypatch.setattr(Costs, "step", lambda *_: 1.0)  # so that drafts pay
    length = PAGE + WINDOW - 2
    (stock, patched), given = stock_and_patched(family), prompt(*[length] * rows)
    options = {"max_new_tokens": 5, "do_sample": False}
    if owner is Checker:
        options["assistant_model"] = tilegym.patch(copy.deepcopy(stock))
        options["assistant_model"].generation_config.update(
            num_assistant_tokens=3, num_assistant_tokens_schedule="constant"
        )
    started, start, move, caches = [], Rows.start, getattr(owner, method), []
    monkeypatch.setattr(Rows, "start", lambda self: started.append(self) or start(self))

    def abandon_a_copy(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode":
            kept = (patched, started[0]._engine, started[0]._runner)
            twin = copy.deepcopy(started[0], {id(x): x for x in kept})
            twin.abandon()
            caches.append(twin._request.cache)
        return abandon_a_copy

    def traced(*args):
        monkeypatch.setattr(owner, method, move)
        before = sys.gettrace()
        sys._getframe().f_trace_opcodes = True  # Python 3.12 reports none unless some frame asked before `settrace`
        sys.settrace(abandon_a_copy)
        try:
            move(*args)
        finally:
            sys.settrace(before)

    monkeypatch.setattr(owner, method, traced)
    text = generate_fast(patched, **given, **options, **{CACHE: transformers.DynamicCache(config=stock.config)})
    lengths = (length, length + (4 if rows == 1 else 1))
    expected = {n: cache_of(stock, text[:, :n]) for n in lengths}
    assert {int(cache.get_seq_length()) for cache in caches} == set(lengths)
    for cache in caches:
        assert_same_cache(cache, expected[int(cache.get_seq_length())])


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_a_failure_to_borrow_the_cache_undoes_transformers_own_prefill(family, monkeypatch):
    (stock, patched), given = stock_and_patched(family), prompt(12)
    both(stock, patched, **prompt(3))
    ours, theirs = (cache_of(stock, given["input_ids"][:, :5]) for _ in range(2))
    take = Loan.take

    def take_and_fail(*args):
        take(*args)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Loan, "take", take_and_fail)
    with pytest.raises(torch.OutOfMemoryError):
        patched.generate(**given, max_new_tokens=4, output_hidden_states=True, **EVERYTHING, **{CACHE: ours})
    assert_same_cache(ours, theirs)


@pytest.mark.parametrize("held", [0, 5])
@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("attention_varlen", {}),
        ("norm_gated_linear", {}),
        ("attention_varlen", {"prefill_chunk_size": 3}),
        ("attention", {"output_hidden_states": True, **EVERYTHING}),
    ],
    ids=str,
)
def test_a_failed_prefill_leaves_the_cache_as_it_was(op, options, held, monkeypatch):
    stock, patched = stock_and_patched(
        "qwen2", num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2
    )
    given, cache, real = prompt(12), transformers.DynamicCache(config=stock.config), getattr(tilegym.ops, op)
    both(stock, patched, **given)
    if held:
        patched(given["input_ids"][:, :held], **{CACHE: cache})
    before = [layer.keys for layer in cache.layers]
    outcomes = iter(
        [*[real] * (6 if "prefill_chunk_size" in options else 2), mock.Mock(side_effect=torch.OutOfMemoryError)]
    )
    state_of_model(patched).idle = []  # or a graph might serve
    with monkeypatch.context() as patches, pytest.raises(torch.OutOfMemoryError):  # noqa: PT012
        patches.setattr(tilegym.ops, op, lambda *args, **kwargs: next(outcomes)(*args, **kwargs))
        patched.generate(**given, max_new_tokens=4, **options, **{CACHE: cache})
    assert [layer.get_seq_length() for layer in cache.layers] == [held] * len(before)
    assert_identical([layer.keys for layer in cache.layers], before)
    actual = generate_fast(patched, **given, max_new_tokens=6, **EVERYTHING, **{CACHE: cache})
    assert_same_output(actual, stock.generate(**given, max_new_tokens=6, **EVERYTHING))


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2_moe"])
@pytest.mark.parametrize("options", [{}, {"output_hidden_states": True, **EVERYTHING}], ids=["engine", "model"])
def test_a_failed_prefill_leaves_recurrent_states_as_they_were(family, options, monkeypatch):
    stock, patched = stock_and_patched(family)
    given = prompt(12)
    both(stock, patched, **prompt(3))
    ours, theirs = (cache_of(stock, given["input_ids"][:, :5]) for _ in range(2))
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        for op in ("attention", "attention_varlen"):
            patches.setattr(tilegym.ops, op, mock.Mock(side_effect=KeyboardInterrupt))
        patched.generate(**given, max_new_tokens=4, **options, **{CACHE: ours})
    assert_same_cache(ours, theirs)


@pytest.mark.parametrize("spare_bytes", [0, 2**27])
def test_an_early_stop_leaves_no_token_too_many_in_a_recurrent_state(spare_bytes, monkeypatch):
    monkeypatch.setattr("tilegym.transformers.generation.rows._SPARE_STATE_BYTES", spare_bytes)
    stop = [lambda ids, _: torch.full((1,), ids.shape[1] == 8, device=ids.device)]
    actual, expected = both(*stock_and_patched("qwen3_5_text"), **prompt(5), stopping_criteria=stop)
    assert_same_cache(actual[CACHE], expected[CACHE])


def test_a_failed_step_leaves_the_callers_recurrent_state_whole_however_large(monkeypatch):
    monkeypatch.setattr("tilegym.transformers.generation.rows._SPARE_STATE_BYTES", 0)
    stock, patched = stock_and_patched("qwen3_5_text")
    given, cache = prompt(5), transformers.DynamicCache(config=stock.config)
    both(stock, patched, **given)
    state_of_model(patched).idle = []  # or a graph might serve
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patches.setattr(tilegym.ops, "attention_step", mock.Mock(side_effect=KeyboardInterrupt))
        patched.generate(**given, max_new_tokens=4, **{CACHE: cache})
    assert_same_cache(cache, cache_of(stock, given["input_ids"]))


def test_a_cache_that_there_is_no_memory_to_copy_is_still_returned(monkeypatch):
    outcomes = iter([Loan._gather, mock.Mock(side_effect=torch.OutOfMemoryError), Loan._gather])
    monkeypatch.setattr(Loan, "_gather", lambda *args: next(outcomes)(*args))
    stock, patched = stock_and_patched("qwen2")
    actual, expected = both(stock, patched, **prompt(7))
    assert_same_cache(actual[CACHE], expected[CACHE])
    monkeypatch.undo()
    both(stock, patched, **prompt(7))


def test_a_cache_that_cannot_be_returned_whole_is_left_empty(monkeypatch):
    stock, patched = stock_and_patched("qwen2")
    given, cache, outcomes = prompt(7), transformers.DynamicCache(config=stock.config), iter([Loan._gather])
    monkeypatch.setattr(
        Loan, "_gather", lambda *args: next(outcomes, mock.Mock(side_effect=torch.OutOfMemoryError))(*args)
    )
    with pytest.raises(torch.OutOfMemoryError):
        patched.generate(**given, max_new_tokens=4, **{CACHE: cache})
    monkeypatch.undo()
    actual = generate_fast(patched, **given, max_new_tokens=4, **EVERYTHING, **{CACHE: cache})
    assert_same_output(actual, stock.generate(**given, max_new_tokens=4, **EVERYTHING))
