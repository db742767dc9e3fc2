"""What is kept between calls is bounded, and is never stale."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

import tilegym
from tests.generation.helpers import (
    EVERYTHING,
    assert_same_output,
    both,
    generate_fast,
    prompt,
    why_not_fast,
)
from tests.helpers import ON_GPU, on_each_language
from tests.transformers.models import CACHE, stock_and_patched, tiny_model
from tilegym.backend.inspection import observing
from tilegym.bench.generation import step_bytes
from tilegym.bench.models import load_model, twin
from tilegym.engine import graphs
from tilegym.engine.rehearsal import rehearse
from tilegym.kernels.cutile import compiling
from tilegym.transformers.generation import state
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


def test_a_pool_that_a_large_cache_is_copied_from_is_freed(monkeypatch):
    monkeypatch.setattr("tilegym.transformers.generation.rows._HELD_TWICE_BYTES", 0)
    stock, patched = stock_and_patched("llama")
    for _ in range(2):
        both(stock, patched, **prompt(3))
        assert not kept(patched)[0].runner.memory.page_pools[0].tensors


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
