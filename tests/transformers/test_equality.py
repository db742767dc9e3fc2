"""A patched model equals the eager one, with every op on the cuTile kernels."""

import copy
import types

import pytest
import torch
import transformers
from transformers import masking_utils

import tilegym
from tests.helpers import DEVICE, on_each_language, tensor, under_test
from tests.transformers.models import (
    CACHE,
    IMAGE_TOKEN,
    LARGE_GEMMA4,
    assert_same,
    declined,
    each_family,
    each_family_if_thorough,
    each_family_only_if_thorough,
    gemma4_prompt,
    layer_ops,
    on_kernels_alone,
    stock_and_patched,
    tiny_model,
    tokens,
)
from tilegym.testing import assert_close
from tilegym.transformers import attention, rebinding

pytestmark = pytest.mark.usefixtures("kernels")


EVERY_EXPERT = {"num_experts_per_tok": 4}  # or rounding would pick others


@pytest.fixture
def masks_read(monkeypatch):
    """The masks that reach our attention."""
    masks, read = [], attention.mask_options
    monkeypatch.setattr(attention, "mask_options", lambda mask, *rest: masks.append(mask) or read(mask, *rest))
    return masks


def padding(side, *lengths):
    mask = torch.arange(max(lengths), device=DEVICE) < tensor(lengths)[:, None]
    return (mask.flip(1) if side == "left" else mask).long()


def greedy(model, ids, mask, **options):
    options |= {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(ids, attention_mask=mask, **options).logits, 1)


@on_each_language
@each_family
def test_prefill_runs_every_part_on_the_kernels(family):
    stock, patched = stock_and_patched(family)
    ids = tokens(2, 21)
    with on_kernels_alone(but=declined(family)) as calls:
        assert_same(patched(ids).logits, stock(ids).logits)
    assert {op for op, _ in calls} == layer_ops(family)
    assert calls["attention", under_test()] == sum(hasattr(layer, "self_attn") for layer in stock.get_decoder().layers)
    assert calls["rope", under_test()] >= calls["attention", under_test()]


@each_family_if_thorough
def test_bf16_is_as_accurate_as_stock(family):
    stock, patched = (model.bfloat16() for model in stock_and_patched(family, **EVERY_EXPERT))
    ids = tokens(2, 21)
    with on_kernels_alone():
        assert_close(patched(ids).logits, pytorch=stock(ids).logits, expected=stock.double()(ids).logits)


@each_family_if_thorough
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding(family, side):
    stock, patched = stock_and_patched(family)
    ids, mask = tokens(2, 19), padding(side, 19, 7)
    with on_kernels_alone():
        logits = patched(ids, attention_mask=mask).logits
    assert logits.isfinite().all()
    assert_same(logits[mask == 1], stock(ids, attention_mask=mask).logits[mask == 1])


def test_a_label_that_left_padding_predicts_costs_what_it_does_with_sdpa():
    stock, patched = stock_and_patched("llama")
    stock.set_attn_implementation("sdpa")
    inputs = {"input_ids": tokens(2, 9), "attention_mask": padding("left", 9, 4)}
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    with on_kernels_alone(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_same(patched(**inputs).loss, stock(**inputs).loss)


@each_family_if_thorough
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_padded_rows_generate_as_when_alone(family, cache):
    stock, patched = stock_and_patched(family)
    tilegym.patch(patched, fast_generate=False)  # which has tests of its own
    ids = tokens(2, 12)
    with on_kernels_alone():
        logits = greedy(patched, ids, padding("left", 12, 7), cache_implementation=cache)
    for row, prompt in zip(logits, (ids[:1], ids[1:, 5:]), strict=True):
        assert_same(row, greedy(stock, prompt, torch.ones_like(prompt))[0])


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_right_padded_rows_generate_as_stock(family):
    stock, patched = stock_and_patched(family)
    ids, mask = tokens(2, 12), padding("right", 12, 10)
    with on_kernels_alone():
        assert_same(greedy(patched, ids, mask), greedy(stock, ids, mask))


@each_family
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_later_turns_on_a_cache(family, cache):
    stock, patched = stock_and_patched(family)
    ids = tokens(1, 28)
    static = cache == "static"
    cache = transformers.StaticCache(patched.config, 32) if static else transformers.DynamicCache(config=patched.config)
    with on_kernels_alone():
        turns = [patched(turn, **{CACHE: cache}).logits for turn in ids.split([3, 1, 5, 1, 18], 1)]
    assert_same(torch.cat(turns, 1), stock(ids).logits)


@each_family_if_thorough
def test_a_callers_4d_mask(family):
    stock, patched = stock_and_patched(family)
    ids = tokens(2, 18)
    visible = (torch.rand(2, 1, 18, 18, device=DEVICE) < 0.5) | torch.eye(18, device=DEVICE, dtype=torch.bool)
    additive = torch.where(visible, 0, torch.finfo(torch.float32).min)
    expected = stock(ids, attention_mask=additive).logits
    with on_kernels_alone():
        assert_same(patched(ids, attention_mask=additive).logits, expected)
        assert_same(patched(ids, attention_mask=visible).logits, expected)
    with pytest.raises(TypeError, match="attention_mask"):
        patched(ids, attention_mask=visible.int())


@pytest.mark.parametrize("kept", [1, 3])
@pytest.mark.parametrize("kind", ["plain", "padded", "packed"])
def test_gemma4_runs_its_shared_layers_on_the_last_tokens_only(kind, kept):
    stock, patched = stock_and_patched("gemma4_text")
    packed = {"position_ids": tensor([[0, 1, 2, 3, 4, 5, 6, 0, 1]]), "use_cache": False}
    inputs = {"plain": {}, "padded": {"attention_mask": padding("left", 9, 3)}, "packed": packed}[kind]
    ids = tokens(2, 9)
    with on_kernels_alone():
        assert_same(patched(ids, **inputs, logits_to_keep=kept).logits, stock(ids, **inputs).logits[:, -kept:])


def test_gemma4_keeps_the_last_logits_of_a_collators_documents():
    stock, patched = stock_and_patched("gemma4_text")
    ids, offsets = tokens(1, 9), tensor([0, 5, 9], torch.int32)
    packed = {"position_ids": tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3]]), "cu_seq_lens_k": offsets, "use_cache": False}
    with on_kernels_alone():
        assert_same(patched(ids, **packed, logits_to_keep=3).logits, stock(ids[:, 5:]).logits[:, -3:])


def test_gemma4_image_tokens_see_each_other():
    stock, patched = stock_and_patched("gemma4", use_bidirectional_attention="vision")
    inputs = gemma4_prompt()
    ids = inputs.pop("input_ids")
    with on_kernels_alone():
        assert_same(*(greedy(model, ids, torch.ones_like(ids), **inputs) for model in (patched, stock)))
    assert not tilegym.report(patched)["fast_generate"].notes


def test_gemma3_image_tokens_see_each_other():
    stock, patched = stock_and_patched("gemma3")
    ids = tokens(2, 18)
    ids[:, 3:7] = IMAGE_TOKEN
    inputs = {"token_type_ids": (ids == IMAGE_TOKEN).long(), "pixel_values": torch.randn(2, 3, 16, 16, device=DEVICE)}
    mask = padding("left", 18, 16)
    with on_kernels_alone():
        assert_same(greedy(patched, ids, mask, **inputs), greedy(stock, ids, mask, **inputs))
    assert patched.config.vision_config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"is_causal": False}),
        ("gemma2", {"use_bidirectional_attention": True}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("llama", {"mlp_bias": True, "attention_bias": True}),
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"hidden_act": "relu"}),
        ("gemma4_text", LARGE_GEMMA4),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("deepseek_v2", {"q_lora_rank": None}),
        ("qwen3_5", {}),
    ],
    ids=str,
)
def test_config_options(family, options):
    stock, patched = stock_and_patched(family, **options)
    ids = tokens(2, 9)
    with on_kernels_alone():
        assert_same(patched(ids).logits, stock(ids).logits)
    torch.compiler.reset()
    assert_same(torch.compile(patched, backend="eager")(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("kind", ["plain", "padded", "packed"])
def test_attention_weights_are_returned_when_asked_for(family, kind):
    if (family, kind, CACHE) == ("gpt_oss", "packed", "past_key_values"):
        pytest.skip("in this transformers, the stock model lets documents see each other")
    stock, patched = stock_and_patched(family)
    packed = {"position_ids": tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]]), "use_cache": False}
    inputs = {"plain": {}, "padded": {"attention_mask": padding("right", 9, 7)}, "packed": packed}[kind]
    ids = tokens(2, 9)
    ours, theirs = (
        model(ids, **inputs, output_attentions=True, output_hidden_states=True) for model in (patched, stock)
    )
    assert_same(torch.stack(ours.attentions), torch.stack(theirs.attentions))
    assert_same(torch.stack(ours.hidden_states), torch.stack(theirs.hidden_states))


def test_attention_dropout_is_honoured():
    stock, patched = (model.train() for model in stock_and_patched("qwen2", attention_dropout=0.5))
    ids, logits = tokens(2, 9), []
    for model in (patched, stock):
        torch.manual_seed(1)
        logits.append(model(ids).logits)
    assert_same(*logits)


@pytest.mark.parametrize("family", ["qwen2", "mistral", "gemma2", "gemma3"])
@pytest.mark.parametrize("kind", ["padded", "packed"])
def test_masks_take_linear_memory(family, kind, masks_read):
    _, patched = stock_and_patched(family)
    packed = {"position_ids": torch.arange(200, device=DEVICE)[None] % 120, "use_cache": False}
    masks_read.clear()  # of the self-check, if this is the family's first
    with tilegym.use_backend("pytorch"):
        patched(tokens(2, 200), **(packed if kind == "packed" else {"attention_mask": padding("left", 200, 50)}))
    assert len(masks_read) == 2
    assert max(mask.untyped_storage().nbytes() for mask in masks_read) < 2 * 200 * 8


@each_family_if_thorough
def test_autocast_with_fp32_weights(family):
    stock, patched = stock_and_patched(family, **EVERY_EXPERT)
    ids = tokens(2, 19)
    exact = stock(ids).logits
    with torch.autocast(DEVICE, torch.bfloat16), on_kernels_alone():
        assert_close(patched(ids).logits, exact, pytorch=stock(ids).logits)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3_text", "qwen3_moe"])
@pytest.mark.parametrize("kind", ["plain", "padded", "packed"])
def test_compiles_to_one_graph_with_our_ops_in_it(family, kind):
    stock, patched = stock_and_patched(family)
    ids, graphs = tokens(2, 19), []
    positions = torch.arange(19, device=DEVICE) % tensor([[7], [12]])
    inputs = {
        "plain": {},
        "padded": {"attention_mask": padding("right", 19, 17)},
        "packed": {"position_ids": positions},
    }[kind]
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_same(compiled(ids, **inputs, use_cache=False).logits, stock(ids, **inputs, use_cache=False).logits)
    assert all(f"tilegym.{op}" in graphs[0].code for op in ("rms_norm", "rope", "attention"))
    shapes = [getattr(node.meta.get("example_value"), "shape", ()) for node in graphs[0].graph.nodes]
    assert not any(shape[-2:] == (19, 19) for shape in shapes)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["bidirectional", "blocks"])
def test_a_mask_that_is_built_in_a_compiled_function(kind, implementation):
    stock, ids, mask = tiny_model("llama"), tokens(2, 9), padding("right", 9, 7)
    stock.set_attn_implementation(implementation)
    patched, blocks = tilegym.patch(copy.deepcopy(stock)), tensor([[-1, 0, 0, 0, -1, 1, 1, -1, -1]] * 2)

    def logits(model):
        embeddings = model.model.embed_tokens(ids)
        if kind == "blocks":
            dense = masking_utils.create_causal_mask(model.config, embeddings, mask, None, block_sequence_ids=blocks)
        else:
            dense = masking_utils.create_bidirectional_mask(model.config, embeddings, mask)
        return model(ids, attention_mask=dense, use_cache=False).logits

    torch.compiler.reset()
    assert_same(torch.compile(logits, backend="eager", fullgraph=True)(patched), logits(stock))


def test_image_blocks_in_a_compiled_model():
    (stock, patched), ids = stock_and_patched("gemma3"), tokens(2, 9)
    inputs = {"token_type_ids": tensor([[0, 1, 1, 1, 0, 0, 1, 1, 0]] * 2), "use_cache": False}
    torch.compiler.reset()
    assert_same(torch.compile(patched, backend="eager")(ids, **inputs).logits, stock(ids, **inputs).logits)


def test_a_static_cache_gets_compact_masks(masks_read):
    (stock, patched), ids, mask = stock_and_patched("gemma2"), tokens(2, 12), padding("left", 12, 7)
    tilegym.patch(patched, fast_generate=False)
    assert_same(greedy(patched, ids, mask, cache_implementation="static"), greedy(stock, ids, mask))
    assert {mask.shape[2] for mask in masks_read} == {1}


@each_family_only_if_thorough
def test_every_family_compiles_to_one_graph(family):
    stock, patched = stock_and_patched(family)
    inputs = {"input_ids": tokens(2, 9), "attention_mask": padding("right", 9, 7), "use_cache": False}
    torch.compiler.reset()
    logits = torch.compile(patched, fullgraph=True, backend="aot_eager")(**inputs).logits
    assert_same(logits[:, :7], stock(**inputs).logits[:, :7])


def test_a_model_of_two_kinds_of_layer_compiles_before_its_first_call(monkeypatch):
    monkeypatch.setattr(rebinding, "_built", {})
    monkeypatch.setattr(rebinding, "_forwards", types.ModuleType("forwards"))
    test_every_family_compiles_to_one_graph("lfm2_moe")


@pytest.mark.gpu
def test_generates_with_transformers_own_cuda_graphs():
    stock = tiny_model("gemma2")
    patched = tilegym.patch(copy.deepcopy(stock), fast_generate=False)
    ids, mask = tokens(2, 12), padding("left", 12, 7)
    logits = greedy(patched, ids, mask, cache_implementation="static", disable_compile=False)
    assert hasattr(patched, "_compiled_call")
    assert_same(logits, greedy(stock, ids, mask))
