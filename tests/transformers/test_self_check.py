"""A release of transformers that changes a family's arithmetic leaves that part stock, and not wrong."""

import copy
import inspect
import re
import sys
import textwrap

import accelerate
import pytest
import torch
import transformers

import tilegym
from tests.generation.helpers import EVERYTHING, assert_same_output, both, prompt
from tests.transformers.models import assert_same, tiny_model, tokens
from tilegym.cases.models import SHAPES
from tilegym.transformers import self_check, twin
from tilegym.transformers.families import FAMILIES


def release(monkeypatch, family, name, old, new):
    """Rewrite a function in the family's own file, where nothing can tell it from transformers'."""
    modeling = sys.modules[FAMILIES[family].modeling]
    *kind, function = name.split(".")
    owner = getattr(modeling, kind[0]) if kind else modeling
    original = tilegym._originals.function_in(getattr(owner, function))
    source, count = re.subn(old, new, textwrap.dedent(inspect.getsource(inspect.unwrap(original))))
    assert count
    made = {}
    exec(re.sub(r"@(auto_docstring|use_kernel\w+)(\(.*\))?\n", "", source), vars(modeling), made)
    monkeypatch.setattr(owner, function, made[function])


def assert_as_stock(stock, patched):
    ids, given = tokens(2, 7), {**prompt(5, 3), "max_new_tokens": 3, **EVERYTHING}
    assert_same(patched(ids).logits, stock(ids).logits)
    assert_same_output(patched.generate(**given), stock.generate(**given))
    assert_same(*(model.train()(ids, labels=ids).loss for model in (patched, stock)))


def refuted(model):
    return [part.name for part in tilegym.report(model).parts if "self-check" in " ".join(part.notes)]


RELEASES = [
    ("llama", "LlamaDecoderLayer.forward", r"residual \+ hidden", "residual + 0.7 * hidden", "residual"),
    ("llama", "LlamaRMSNorm.forward", r"return self.weight", "return 1.01 * self.weight", "rms_norm"),
    ("llama", "LlamaMLP.forward", r"self.up_proj\(x\)", "self.up_proj(x).clamp(max=1)", "mlp"),
    ("llama", "rotate_half", r"\(-x2, x1\)", "(x2, -x1)", "rope"),
    ("llama", "eager_attention_forward", r"\* scaling", "* scaling * 1.1", "attention"),
    ("llama", "LlamaAttention.forward", r"o_proj\(attn_output\)", "o_proj(attn_output.tanh())", "fast_generate"),
    (
        "qwen2",
        "Qwen2Model.forward",
        r"hidden_states = inputs_embeds",
        "hidden_states = 2 * inputs_embeds",
        "fast_generate",
    ),
    ("qwen2", "Qwen2ForCausalLM.forward", r"logits = self.lm_head", "logits = 0.5 * self.lm_head", "fused_loss"),
    (
        "qwen3_moe",
        "Qwen3MoeTopKRouter.forward",
        r"softmax\(router_logits",
        "softmax(2 * router_logits",
        "fast_generate",
    ),
    ("lfm2_moe", "Lfm2MoeShortConv.forward", r"B \* x", "B.tanh() * x", "fast_generate"),
]


@pytest.mark.parametrize(("family", "name", "old", "new", "part"), RELEASES, ids=[case[1] for case in RELEASES])
@pytest.mark.parametrize("when", ["before", "after"])
def test_other_arithmetic(family, name, old, new, part, when, monkeypatch):
    stock = tiny_model(family)
    patched = tilegym.patch(copy.deepcopy(stock))
    both(stock, patched, **prompt(5, 3))
    release(monkeypatch, family, name, old, new)
    if when == "before":
        assert refuted(tilegym.patch(patched)) == [part, *["fast_generate"] * (part == "fused_loss")]
    assert tilegym.report(patched)["fast_generate"].notes
    assert_as_stock(stock, patched)


def test_the_same_arithmetic_in_other_words_is_believed(monkeypatch):
    stock = tiny_model("llama")
    release(monkeypatch, "llama", "LlamaDecoderLayer.forward", r"residual \+ hidden_states", "hidden_states + residual")
    patched = tilegym.patch(copy.deepcopy(stock))
    assert not any(part.left_alone for part in tilegym.report(patched).parts)
    both(stock, patched, **prompt(5, 3))


def test_a_twin_that_cannot_be_built_leaves_modules_apart(monkeypatch):
    monkeypatch.setattr(twin, "build", lambda *_: 1 / 0)
    self_check._verdicts.cache_clear()
    stock = tiny_model("llama")
    patched = tilegym.patch(copy.deepcopy(stock))
    assert refuted(patched) == ["residual", "fused_loss", "fast_generate"]
    assert_as_stock(stock, patched)


def test_neither_empty_weights_nor_a_passing_hook_spoil_it():
    self_check._verdicts.cache_clear()
    model = tiny_model("llama")
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, y: 2 * y if type(module) is torch.nn.Linear else y
    ):
        assert refuted(tilegym.patch(model))
    with accelerate.init_empty_weights():
        assert not refuted(tilegym.patch(model))


def test_it_runs_once_and_leaves_no_trace(monkeypatch, caplog):
    self_check._verdicts.cache_clear()
    first, second = tiny_model("qwen3_5_text"), tiny_model("qwen3_5_text")
    state = torch.get_rng_state()
    with torch.autocast("cpu"), torch.inference_mode(), tilegym.record_calls() as calls:
        tilegym.patch(first)
    monkeypatch.setattr(twin, "build", lambda *_: 1 / 0)
    assert not refuted(first) + refuted(tilegym.patch(second))
    assert torch.equal(state, torch.get_rng_state())
    assert not calls
    assert not caplog.records


_OPEN_SIZES = {"lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16}, "deepseek_v2": {"num_experts_per_tok": 6}}
_OPEN_SIZES |= {"hunyuan_v1_dense": {"head_dim": 128}, "ministral": {"head_dim": 128}}
_OPEN_SIZES |= {"dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6}}
_DEEP = {"model_type": "gemma4_text", "num_hidden_layers": 60}


def real_config(sizes):
    if (kind := sizes["model_type"]) not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks it")
    if kind == "gemma3n":
        pytest.importorskip("timm")  # for its tower
    return transformers.AutoConfig.for_model(**_OPEN_SIZES.get(kind, {}) | sizes)


@pytest.mark.parametrize(
    "sizes",
    [_DEEP, *SHAPES.values(), *({"model_type": name} for name in FAMILIES)],
    ids=["deep", *SHAPES, *FAMILIES],
)
def test_real_configs_pass_with_room_to_spare(sizes, monkeypatch):
    monkeypatch.setattr(self_check, "_TOLERANCE", self_check._TOLERANCE / 5)
    config = real_config(sizes)
    loader = (
        transformers.AutoModelForImageTextToText
        if hasattr(config, "text_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        else transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        else transformers.AutoModel
    )
    with torch.device("meta"):
        model = loader.from_config(config)
    assert self_check.verdicts(model, FAMILIES[config.model_type]) == {}
