"""Models with no family's file: remote code, a user's own classes, and a language model within another model."""

import copy
import gc
import importlib.util
import inspect
import json
import re
import sys
import weakref
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.gemma import modeling_gemma
from transformers.models.llama import modeling_llama

import tilegym
from tests.generation.helpers import EVERYTHING, assert_same_output, both, prompt
from tests.helpers import DEVICE
from tests.transformers.models import assert_same, assert_same_gradients, tiny_config, tiny_model, tokens
from tilegym.cli import main
from tilegym.transformers import twin

MLP_RESULT = "self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))"
MLP_CODE = "    def forward(self, x):\n        down_proj"
TABLES, ATTENDS = "cos, sin = position_embeddings", "attention_interface: Callable"
DECORATOR = """
import functools

def clamped(forward):
    @functools.wraps(forward)
    def wrapper(self, x):
        return forward(self, x).clamp(max=1e4)
    return wrapper

logger ="""
OTHER_ROTARY = """
class Other(OwnRotaryEmbedding):
    def forward(self, x, position_ids):
        return super().forward(x, position_ids.clamp(max=99))
"""
AROUND_ROTARY = """
class Other(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.near = OwnRotaryEmbedding(config)

    def forward(self, x, position_ids):
        return self.near(x, position_ids // (1 + int(position_ids.max()) // 99))
"""


@pytest.fixture(autouse=True)
def _on_the_reference():
    with tilegym.use_backend("pytorch"):
        yield


@pytest.fixture
def own_model(tmp_path, request, monkeypatch):
    """Llama's file under other names, outside transformers, with one piece of it changed."""

    def make(old="", new="", more=""):
        source = inspect.getsource(modeling_llama)
        assert old in source
        source = source.replace(old, new).replace("from ...", "from transformers.")
        source = source.replace("\nlogger =", DECORATOR)
        source = source.replace("\n\n\ndef repeat_kv", f"\n\n\n{more}\n\n\ndef repeat_kv")
        source = re.sub(
            r"from \.configuration_llama import LlamaConfig", "from transformers import LlamaConfig", source
        )
        source = re.sub(r" *@auto_docstring\n", "", re.sub(r"\bLlama(?!Config)", "Own", source))
        name = "own_" + re.sub(r"\W", "_", request.node.name)
        (path := tmp_path / f"{name}.py").write_text(source)
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
        monkeypatch.setitem(sys.modules, name, module)
        module.__spec__.loader.exec_module(module)
        weights = tiny_model("llama")
        model = module.OwnForCausalLM(weights.config).to(DEVICE).eval()
        model.load_state_dict(weights.state_dict(), strict=False)
        return model

    return make


def left_alone(model):
    return {part.name: part.notes[0] for part in tilegym.report(model).parts if part.notes}


def test_code_like_llamas_is_swapped_whole_and_generates_on_the_engine(own_model):
    stock, ids = own_model(), tokens(2, 7)
    patched = tilegym.patch(copy.deepcopy(stock))
    assert left_alone(patched) == {}
    both(stock, patched, **prompt(5, 3), max_new_tokens=3)
    for model in (stock, patched):
        model.train()(ids, labels=ids).loss.backward()
    assert_same_gradients(patched, stock)


@pytest.mark.parametrize(
    ("old", "new", "part", "cause"),
    [
        (MLP_RESULT, f"{MLP_RESULT}.clamp(max=1e4)", "mlp", "clamp"),
        (MLP_RESULT, f"nn.functional.dropout({MLP_RESULT}, 0.5, self.training)", "mlp", "dropout"),
        (MLP_RESULT, f"2 * {MLP_RESULT}", "mlp", "self-check"),
        ("pow(2).mean(-1, keepdim=True)", "pow(2).mean(-1, keepdim=True) * 2", "rms_norm", "no RMSNorm"),
        ("torch.cat((-x2, x1), dim=-1)", "torch.cat((x2, -x1), dim=-1)", "rope", "turns the features"),
        ("transpose(2, 3)) * scaling", "transpose(2, 3)).clamp(max=99) * scaling", "attention", "clamp"),
        (TABLES, f"{TABLES}[::-1 if input_shape[1] >= 99 else 1]", "fast_generate", ">="),
        (TABLES, f"{TABLES}; cos = cos * (1 + input_shape[1] // self.head_dim)", "fast_generate", "//"),
        (ATTENDS, f"key_states = key_states[:, :, -4096:]; {ATTENDS}", "fast_generate", "4096"),
        ("transpose(2, 3)) * scaling", "transpose(2, 3)).div(900).tanh() * 900 * scaling", "attention", "900"),
        (MLP_CODE, f"    @clamped\n{MLP_CODE}", "mlp", "clamp"),
    ],
    ids=["unreached", "dropout", "factor", "norm", "rope", "scores", "far", "steps", "window", "cap", "decorator"],
)  # fmt: skip
def test_what_differs_stays_stock_even_if_a_few_tokens_cannot_show_it(old, new, part, cause, own_model):
    stock, ids = own_model(old, new), tokens(2, 7)
    patched = tilegym.patch(copy.deepcopy(stock))
    assert cause in left_alone(patched)[part]
    assert tilegym.report(patched)[part].swapped == 0
    assert tilegym.report(patched)["fused_loss"].swapped == 1
    assert_same(patched(ids).logits, stock(ids).logits)


def write_beside(model, source):
    """As a later cell of a notebook does."""
    names = vars(sys.modules[type(model).__module__])
    exec(source, names)
    return names


WITH_DROPOUT = f"def forward(self, x): return nn.functional.dropout({MLP_RESULT}, 0.5, self.training)"


@pytest.mark.parametrize("is_subclass", [True, False], ids=["subclass", "replaced_after_a_patch"])
def test_other_code_in_the_models_own_module_keeps_its_dropout(is_subclass, own_model):
    stock, ids, losses = own_model().train(), tokens(2, 7), []
    if is_subclass:
        stock.model.layers[0].mlp.__class__ = write_beside(stock, f"class Noisy(OwnMLP):\n {WITH_DROPOUT}")["Noisy"]
    else:
        tilegym.patch(copy.deepcopy(stock))
        write_beside(stock, f"{WITH_DROPOUT}\nOwnMLP.forward = forward")
    for model in (tilegym.patch(copy.deepcopy(stock)), stock):
        torch.manual_seed(0)
        losses.append(model(ids, labels=ids).loss)
    assert_same(*losses)


def test_generate_runs_a_subclass_of_the_decoder_in_the_models_own_module(own_model):
    stock = own_model()
    forward = "def forward(self, input_ids, **rest): return super().forward(input_ids // 2, **rest)"
    stock.model.__class__ = write_beside(stock, f"class Steered(OwnModel):\n {forward}")["Steered"]
    options = {**prompt(5, 3), "max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    models = (tilegym.patch(copy.deepcopy(stock)), stock)
    assert_same(*(torch.stack(model.generate(**options).logits) for model in models))


def test_a_model_that_is_a_global_of_its_own_module_can_be_freed(own_model):
    model = own_model()
    names, alive = vars(sys.modules[type(model).__module__]), weakref.ref(model.lm_head.weight)
    names["model"] = model
    tilegym.patch(model)(tokens(1, 5))
    del model, names["model"]
    gc.collect()
    assert alive() is None


def test_packed_documents_pass_through_layers_that_take_no_other_keywords(own_model):
    stock = own_model(
        "        **kwargs: Unpack[TransformersKwargs],\n    ) -> torch.Tensor:\n", "    ):\n        kwargs = {}\n"
    )
    call = {"input_ids": tokens(1, 6), "position_ids": torch.arange(6, device=DEVICE)[None] % 3, "use_cache": False}
    assert_same(tilegym.patch(copy.deepcopy(stock), rms_norm=False)(**call).logits, stock(**call).logits)


def test_a_head_whose_forward_another_library_has_replaced_keeps_it(own_model, monkeypatch):
    stock, ids = own_model(), tokens(2, 7)
    original = type(stock).forward
    monkeypatch.setattr(type(stock), "forward", lambda *args, **kwargs: original(*args, **kwargs))
    patched = tilegym.patch(copy.deepcopy(stock))
    assert (tilegym.report(patched)["mlp"].swapped, tilegym.report(patched)["fused_loss"].swapped) == (2, 0)
    assert_same(patched(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("more", [OTHER_ROTARY, AROUND_ROTARY], ids=["subclass", "wrapper"])
def test_the_engine_calls_no_rotary_module_whose_code_was_not_read(more, own_model):
    patched = tilegym.patch(own_model("= LlamaRotaryEmbedding(", "= Other(", more))
    assert "code of Other" in left_alone(patched)["fast_generate"]


def test_a_class_that_the_twin_never_runs_stays_stock(own_model):
    stock = own_model("= LlamaMLP(", "= nn.Identity(")
    stock.tower = sys.modules[type(stock).__module__].OwnMLP(stock.config)
    assert "never ran" in left_alone(tilegym.patch(stock))["mlp"]


def test_a_models_own_kernel_keeps_the_keywords_that_only_it_reads(own_model):
    model = own_model("scaling=self.scaling,", "scaling=self.scaling, block_indices=None,")
    assert "attention" not in left_alone(tilegym.patch(model))
    model.config._attn_implementation = "someone/sparse-attention"
    assert "may take" in left_alone(tilegym.patch(model))["attention"]


def test_the_engine_leaves_training_mode_to_code_that_may_drop(own_model):
    old = "attn_output = self.o_proj(attn_output)"
    stock = own_model(old, f"{old}; attn_output = self.dropout(attn_output) if self.training else attn_output")
    given = prompt(5, 3) | {"max_new_tokens": 3} | EVERYTHING
    for layer in stock.model.layers:
        layer.self_attn.dropout = torch.nn.Dropout(0.5)
    patched = tilegym.patch(copy.deepcopy(stock))
    both(stock, patched, **given)
    outputs = [(torch.manual_seed(0), model.train().generate(**given))[1] for model in (patched, stock)]
    assert_same_output(*outputs)


def test_an_overridden_method_of_a_known_layer_is_honoured():
    class Shifted(modeling_gemma.GemmaRMSNorm):
        def _norm(self, x):
            return super()._norm(x - x.mean(-1, keepdim=True))

    stock, ids = tiny_model("gemma"), tokens(1, 6)
    stock.model.layers[0].input_layernorm.__class__ = Shifted
    patched = tilegym.patch(copy.deepcopy(stock))
    assert_same(patched(ids).logits, stock(ids).logits)
    assert_same_output(*(model.generate(ids, max_new_tokens=2, **EVERYTHING) for model in (patched, stock)))


def test_a_model_that_is_refused_is_never_run(monkeypatch):
    """Some seed the global generators in their `forward`."""
    model = transformers.MptForCausalLM(transformers.MptConfig(vocab_size=9, d_model=8, n_layers=1, n_heads=2))
    monkeypatch.setattr(twin, "build", mock.Mock())
    with pytest.raises(ValueError, match="can be swapped"):
        tilegym.patch(model)
    twin.build.assert_not_called()


def test_a_subclass_with_a_type_of_its_own_keeps_its_changes():
    class Config(transformers.LlamaConfig):
        model_type = "my_llama"

    class Halved(modeling_llama.LlamaMLP):
        def forward(self, x):
            return super().forward(x) / 2

    settings = tiny_config("llama").to_dict()
    stock = transformers.LlamaForCausalLM(Config(**{k: x for k, x in settings.items() if k != "model_type"}))
    stock.model.layers[0].mlp = Halved(stock.config)
    stock, ids = stock.to(DEVICE).eval(), tokens(1, 6)
    patched = tilegym.patch(copy.deepcopy(stock))
    assert (tilegym.report(patched)["mlp"].swapped, tilegym.report(patched)["attention"].swapped) == (1, 2)
    assert_same(patched(ids).logits, stock(ids).logits)


@pytest.mark.parametrize(
    ("kind", "tower", "text"), [("llava", "clip_vision_model", "mistral"), ("mistral3", "pixtral", "qwen3")]
)
def test_the_language_model_within_a_vision_model_is_swapped(kind, tower, text):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.AutoConfig.for_model(tower, **sizes, image_size=8, patch_size=4)
    config = transformers.AutoConfig.for_model(kind, text_config=tiny_config(text), vision_config=vision)
    stock, given = transformers.AutoModelForImageTextToText.from_config(config).to(DEVICE).eval(), prompt(7, 4)
    patched = tilegym.patch(copy.deepcopy(stock))
    assert tilegym.report(patched)["attention"].swapped == 2
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    assert_same(*(torch.stack(model.generate(**given, **options).logits) for model in (patched, stock)))


def test_a_model_with_nothing_to_swap_is_refused_and_left_as_it_was():
    model = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=9, hidden_size=8, n_layer=1, n_head=2))
    before = [set(vars(module)) for module in model.modules()]
    with pytest.raises(ValueError, match=r"nothing in this 'bloom' can be swapped.*attention interface"):
        tilegym.patch(model)
    assert [set(vars(module)) for module in model.modules()] == before


@pytest.mark.parametrize(
    ("kind", "status", "said"),
    [
        ("smollm3", 0, r"(?s)rms_norm +73.*runs on the engine"),
        ("hyperclovax", 0, r"(?s)attention +32.*logits_scaling.*ordinary loop"),
        ("bloom", 2, "can be swapped"),
        ("t5", 2, "t5|T5"),
    ],
)
def test_info_answers_from_a_config(kind, status, said, tmp_path, capsys):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    assert main(["info", str(tmp_path)]) == status
    assert re.search(said, "".join(capsys.readouterr()))


def test_info_runs_no_remote_code(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}))
    (tmp_path / "mine.py").write_text("raise SystemExit('it ran')")
    assert main(["info", str(tmp_path)]) == 2
    assert "custom code" in capsys.readouterr().err
