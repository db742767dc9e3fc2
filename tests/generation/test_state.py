"""What is kept between calls is bounded, and is never stale."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers
import triton

import tilegym
from tests.generation.helpers import (
    EVERYTHING,
    assert_same_cache,
    assert_same_output,
    both,
    generate_fast,
    prompt,
    why_not_fast,
)
from tests.helpers import ON_GPU, assert_identical, on_each_language
from tests.transformers.models import CACHE, stock_and_patched, tiny_model
from tilegym.backend.inspection import observing
from tilegym.bench.generation import step_bytes
from tilegym.bench.models import load_model, twin
from tilegym.engine import graphs
from tilegym.engine.drafts.costs import Costs
from tilegym.engine.memory import Memory
from tilegym.engine.rehearsal import rehearse
from tilegym.engine.sequence import Sequence
from tilegym.kernels.cutile import compiling
from tilegym.transformers.generation import state
from tilegym.transformers.generation.caches import Loan
from tilegym.transformers.generation.reading import read_decoder
from tilegym.transformers.generation.state import state_of_model


def kept(model):
    return state_of_model(model).idle


def in_place(model):
    model.model.layers[0].mlp.down_proj.weight.data.mul_(2)


def replaced(model):
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)


def reloaded(model):
    model.load_state_dict({name: 1.1 * weight for name, weight in model.state_dict().items()}, assign=True)


def other_numbers(model):
    model.model.layers[1].self_attn.scaling *= 3
    model.model.norm.variance_epsilon = 1.0


def other_frequencies(model):
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq * 0.5


def other_amplitude(model):
    model.model.rotary_emb.attention_scaling = 1.5


def moved_and_back(model):
    device = model.device
    model.to("cpu", torch.bfloat16).to(device, torch.float32)


def fewer_tokens(model):
    model.resize_token_embeddings(96)


@pytest.mark.parametrize(
    "change",
    [in_place, replaced, reloaded, other_numbers, other_frequencies, other_amplitude, moved_and_back, fewer_tokens],
)
def test_a_changed_model_gives_its_new_answer(change):
    stock, patched = stock_and_patched("qwen2")
    given = prompt(5, 3)
    for _ in range(3):  # the last one only replays
        before, _ = both(stock, patched, **given)
    old_decoder = read_decoder(patched)  # the old weights stay, for a stale graph to find
    old_variant = kept(patched)[0].runner.variant
    change(stock)
    change(patched)
    after, _ = both(stock, patched, **given)
    assert (kept(patched)[0].runner.variant == old_variant) == (change is in_place)
    assert old_decoder.head.weight.out_features == 97
    assert not torch.equal(before.logits[-1], after.logits[-1])


def test_copies_and_pickles_generate_on_their_own_weights():
    stock, patched = stock_and_patched("qwen2")
    given = prompt(5)
    both(stock, patched, **given)
    copies = copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))
    replaced(patched)
    for model in copies:
        both(stock, model, **given)
    assert inspect.signature(patched.generate) == inspect.signature(stock.generate)


@pytest.mark.usefixtures("small_pools")
@pytest.mark.parametrize("own_streams", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_threads_on_one_model(own_streams):
    stock, patched = stock_and_patched("gemma2")
    options = {"max_new_tokens": 40, "do_sample": True, "top_k": 1, **EVERYTHING}
    prompts = [prompt(*lengths) for lengths in [(5,), (9,), (4, 6), (7,), (3, 3), (8,)]]
    expected = [stock.generate(**given, **options) for given in prompts]

    def answer(given):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            return generate_fast(patched, **given, **options)

    with ThreadPoolExecutor(3) as pool:
        for pair in zip(pool.map(answer, prompts), expected, strict=True):
            assert_same_output(*pair)


@pytest.mark.usefixtures("small_pools")
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
@pytest.mark.parametrize(("op", "calls"), [("attention_varlen", 2), ("attention_step", 2), ("attention_step", 4)])
def test_the_call_after_a_failure_works(op, calls, error, monkeypatch):
    """In the prefill, in the first step, and in the second or, on a GPU, in the capture."""
    stock, patched = stock_and_patched("qwen2")
    given, real, left = prompt(5, 3), getattr(tilegym.ops, op), iter(range(calls - 1))
    both(stock, patched, **given)
    replaced(stock)
    replaced(patched)

    def failing(*args, **kwargs):
        if next(left, None) is None:
            raise error
        return real(*args, **kwargs)

    with monkeypatch.context() as patches, pytest.raises(error):  # noqa: PT012
        patches.setattr(tilegym.ops, op, failing)
        patched.generate(**given, max_new_tokens=20)
    assert not kept(patched)
    both(stock, patched, **given, do_sample=True)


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
        ("gemma2", Sequence, "commit", 4, 9),  # between two rows of a step
        ("qwen3_5_text", Sequence, "release", 1, 9),
        ("qwen3_5_text", Sequence, "commit", 4, 0),  # the rows' states have seen different counts
        ("qwen3_5_text", Sequence, "accept", 2, 0),
    ],
)
def test_an_interrupt_in_the_bookkeeping_leaves_no_wrong_cache(family, owner, method, call, left, monkeypatch):
    monkeypatch.setattr(Costs, "step", lambda *_: 1.0)  # so that drafts pay
    (stock, patched), given = stock_and_patched(family), prompt(9, 9)
    options = {"max_new_tokens": 3, "prompt_lookup_num_tokens": 2 if method == "accept" else None}
    generate_fast(patched, **prompt(9, 9), **options)  # which leaves other tokens in the pages
    with torch.no_grad():
        cache, expected = (stock(given["input_ids"][:, :n], use_cache=True)[CACHE] for n in (5, left or 1))
    outcomes = iter([*[real := getattr(owner, method)] * (call - 1), mock.Mock(side_effect=KeyboardInterrupt)])
    monkeypatch.setattr(owner, method, lambda *args: next(outcomes, real)(*args))
    with pytest.raises(KeyboardInterrupt):
        patched.generate(**given, **options, **{CACHE: cache})
    assert cache.get_seq_length() == left
    if left:
        assert_same_cache(cache, expected)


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
    with torch.no_grad():
        ours, theirs = (stock(given["input_ids"][:, :5], use_cache=True)[CACHE] for _ in range(2))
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
    with torch.no_grad():
        assert_same_cache(cache, stock(**given, use_cache=True)[CACHE])


def test_a_pool_that_a_large_cache_is_copied_from_is_freed(monkeypatch):
    monkeypatch.setattr("tilegym.transformers.generation.rows._HELD_TWICE_BYTES", 0)
    stock, patched = stock_and_patched("llama")
    for _ in range(2):
        both(stock, patched, **prompt(3))
        assert not kept(patched)[0].runner.memory.page_pools[0].tensors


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


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text"])
def test_a_rehearsal_reaches_the_ops_of_a_call_and_changes_nothing(family, monkeypatch):
    monkeypatch.setattr("tilegym.engine.rehearsal._PROMPT_TOKENS", (4,))
    stock, patched = stock_and_patched(family)
    rehearsed = set()
    with observing(lambda op, *call: rehearsed.add((op.name, op.choose(*call).backend))), tilegym.record_calls() as run:
        rehearse(read_decoder(patched), [2], 0)
    assert not run
    with tilegym.record_calls() as called:
        both(stock, patched, **prompt(4, 4), max_new_tokens=2)
    assert set(called) == rehearsed


def test_a_large_pool_is_not_kept(monkeypatch):
    stock, patched = stock_and_patched("llama")
    both(stock, patched, **prompt(3))
    (engine,) = kept(patched)
    assert engine.runner.memory.page_pools[0].tensors
    monkeypatch.setattr(state, "KEPT_BYTES", engine.runner.nbytes - 1)
    for _ in range(2):
        both(stock, patched, **prompt(3))
        assert not engine.runner.memory.page_pools[0].tensors


def test_a_call_that_takes_the_ordinary_loop_costs_no_graphs():
    _, patched = stock_and_patched("llama")
    generate_fast(patched, **prompt(3), max_new_tokens=2)
    engines = kept(patched)
    patched.generate(**prompt(3), max_new_tokens=2, use_cache=False)
    assert kept(patched) == engines != []


@pytest.fixture
def _no_collections():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_no_collections")
@pytest.mark.parametrize("how", ["unpatch", "del", "move"])
def test_what_is_kept_is_freed(how):
    patched = tilegym.patch(tiny_model("llama"))
    generate_fast(patched, **prompt(3), max_new_tokens=3)
    runner = kept(patched)[0].runner
    watched = [weakref.ref(x) for x in (runner.memory.tensor((0, "kv")), runner.graphs)]
    del runner
    if how == "unpatch":
        assert "generate" not in vars(tilegym.unpatch(patched))
    elif how == "move":
        patched.to("cpu" if ON_GPU else "meta")
    else:
        del patched
    assert not any(reference() is not None for reference in watched)


@pytest.mark.gpu
@pytest.mark.usefixtures("_no_collections")
@pytest.mark.parametrize("how", ["del", "cpu"])
def test_the_gpus_memory_is_given_back(how):
    model = tiny_model("llama").cpu()
    # cuBLAS keeps a workspace for each stream, and graphs are captured on one of their own.
    generate_fast(tilegym.patch(copy.deepcopy(model).cuda()), **prompt(*[9] * 8), max_new_tokens=3)
    before = torch.cuda.memory_allocated()
    generate_fast(tilegym.patch(model.cuda()), **prompt(*[9] * 8), max_new_tokens=3)
    model = model.cpu() if how == "cpu" else None
    assert torch.cuda.memory_allocated() - before < 2**12


@pytest.mark.gpu
@on_each_language
@pytest.mark.usefixtures("kernel_backend")
@pytest.mark.parametrize(("name", "batch"), [("Qwen2.5-0.5B", 1), ("Qwen2.5-0.5B", 2), ("Qwen3-30B-A3B", 1)])
def test_a_new_length_causes_no_compile(name, batch, monkeypatch):
    patched = tilegym.patch(load_model(name, num_hidden_layers=2, num_experts=32))
    options = {"max_new_tokens": 3, "pad_token_id": 0}
    generate_fast(patched, **prompt(*[600, 600][:batch]), **options)
    monkeypatch.setattr(compiling._compile, "compile_tile", lambda *_: pytest.fail("a kernel was compiled"))
    monkeypatch.setattr(triton.JITFunction, "_do_compile", lambda kernel, *_: pytest.fail(f"{kernel} was compiled"))
    for length in (3, 8, 16, 21, 32, 37, 200, 400, 512, 999):
        generate_fast(patched, **prompt(*[length, 2][:batch]), **options)


@pytest.mark.gpu
def test_a_new_thread_may_be_the_one_to_capture():
    _, patched = stock_and_patched("qwen2")
    given = {**prompt(5), "max_new_tokens": 2, **EVERYTHING}
    expected = generate_fast(patched, **given)
    with ThreadPoolExecutor(1) as pool:
        assert_same_output(pool.submit(generate_fast, patched, **given).result(), expected)


@pytest.mark.gpu
def test_a_third_call_only_replays(monkeypatch):
    stock, patched = stock_and_patched("qwen2")
    for _ in range(2):
        both(stock, patched, **prompt(30, 4))
    monkeypatch.setattr(graphs, "capture", lambda *_: pytest.fail("a graph was captured"))
    with tilegym.record_calls() as calls:
        both(stock, patched, **prompt(20, 15))
    assert {op for op, _ in calls} == {"choose_tokens"}


@pytest.mark.gpu
def test_a_capture_bears_others_draws_and_a_graph_that_dies(monkeypatch):
    stock, patched = stock_and_patched("llama")
    others, real = [copy.deepcopy(patched)], tilegym.ops.norm_linear
    both(stock, others[0], **prompt(4))

    def disturbed(*args, **kwargs):
        if torch.cuda.is_current_stream_capturing() and others:
            tilegym.unpatch(others.pop())
            with ThreadPoolExecutor() as pool:
                pool.submit(lambda: torch.rand(8, device="cuda").cpu()).result()
        return real(*args, **kwargs)

    monkeypatch.setattr(tilegym.ops, "norm_linear", disturbed)
    both(stock, patched, **prompt(4))
    assert not others


@pytest.mark.large
@pytest.mark.parametrize(("name", "batch", "length", "new"), [("Qwen2-7B", 1, 8192, 256), ("Gemma2-9B", 64, 10, 10)])
def test_memory_beyond_the_weights_and_the_kv_cache(name, batch, length, new):
    model = tilegym.patch(load_model(name))
    ids = torch.randint(9999, (batch, length), device="cuda")
    torch.cuda.reset_peak_memory_stats()
    weights = torch.cuda.memory_allocated()
    for _ in range(2):
        generate_fast(model, input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=new)
    kv_cache = step_bytes(model, batch, length + new) - step_bytes(model, batch, 0)
    beyond = torch.cuda.max_memory_allocated() - weights - kv_cache
    print(f"{beyond / 2**30:.2f} GiB")
    assert beyond < 2**30


@pytest.mark.gpu
@pytest.mark.parametrize("work", ["an early stop", "shrinking batches", "a long cache"])
def test_memory_follows_use(work):
    """With 64 KiB of keys and values a token."""
    sizes = {"num_hidden_layers": 16, "hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 4096}
    stock = load_model("Qwen2-7B", **sizes, num_attention_heads=8, num_key_value_heads=8)

    def run(model):
        if work == "an early stop":
            stop = [lambda ids, _: torch.full((64,), ids.shape[1] == 64, device="cuda")]
            model.generate(**prompt(*[32] * 64), max_new_tokens=256, stopping_criteria=stop)
        elif work == "shrinking batches":
            for rows in (16, 15, 14, 13):
                model.generate(**prompt(*[500] * rows), max_new_tokens=8)
        else:
            first = model.generate(**prompt(*[4000] * 4), max_new_tokens=4, return_dict_in_generate=True)
            mask = torch.ones_like(first.sequences)
            model.generate(first.sequences, attention_mask=mask, max_new_tokens=4, **{CACHE: first[CACHE]})

    peaks = []
    for model in (stock, tilegym.patch(twin(stock))):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run(model)
        peaks.append((torch.cuda.max_memory_allocated() - before) / 2**20)
    print(f"{work}: {peaks[1]:.0f} MiB, and stock {peaks[0]:.0f}")
    assert not why_not_fast(model)
    assert peaks[1] <= 1.25 * peaks[0] + 256
