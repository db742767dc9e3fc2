"""A decoder layer with LoRA as one autograd node: its numbers, and what makes it run module by module."""

import copy
import functools
import sys

import cuda.tile as ct
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tilegym
from tests.helpers import DEVICE, ON_GPU, assert_identical, on_each_language, tensor
from tests.quantizers.checkpoints import load
from tests.transformers.lora import adapted, nodes_of, whole_layers
from tests.transformers.models import (
    CACHE,
    assert_same,
    assert_same_gradients,
    gradients,
    tiny_model,
    tokens,
)
from tilegym.backend import failures
from tilegym.backend.op import get_op
from tilegym.backend.plans import forget_plans
from tilegym.backend.recording import without_plans
from tilegym.kernels.shared import defers
from tilegym.ops._gradients.attention import attention_forward
from tilegym.testing.emulator import H100, standing_in
from tilegym.transformers import adapted_layers, self_check
from tilegym.weights import training_stage

pytestmark = pytest.mark.usefixtures("training")


@pytest.fixture(autouse=True)
def _attention_on_kernels(monkeypatch):
    """These models are fp32, whose plain attention "auto" would leave to PyTorch on a GPU."""
    monkeypatch.setattr(defers, "is_plain", lambda *_, **__: False)


def pair(family="qwen2", lora=None, **options):
    stock = tiny_model(family, **options)
    return [adapted(model, **lora or {}).get_base_model() for model in (stock, tilegym.patch(copy.deepcopy(stock)))]


def step(model, **inputs):
    model.zero_grad()
    torch.manual_seed(2)
    loss = model(**{"use_cache": False, **inputs}).loss
    loss.backward()
    return loss


def compare(stock, patched, **inputs):
    """Returns how many layers were one node."""
    ids = tokens(2, 7)
    inputs = {"labels": ids, **({} if "inputs_embeds" in inputs else {"input_ids": ids}), **inputs}
    expected, loss = step(stock, **inputs), step(patched, **inputs)
    assert_same(loss, expected)
    assert_same_gradients(patched, stock)
    return whole_layers(loss)


@on_each_language
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gemma"])
def test_each_layer_is_one_node(family, kernel_backend):
    with tilegym.use_backend(kernel_backend):
        assert compare(*pair(family)) == 2


def test_padding_packed_documents_and_a_dense_mask():
    models, places = pair(), torch.arange(7, device=DEVICE)
    mask = places < tensor([[7], [4]])
    assert compare(*models, attention_mask=mask.long(), labels=tokens(2, 7).masked_fill(~mask, -100)) == 2
    assert compare(*models, position_ids=places % tensor([[3], [5]])) == 2
    dense = torch.where(places[:, None] + 1 >= places, 0.0, -1e9).expand(2, 1, 7, 7)
    assert compare(*models, attention_mask=dense) == 2


def test_only_some_projections_have_adapters_and_only_some_adapters_train():
    models = pair(lora={"target_modules": ["v_proj", "o_proj", "up_proj", "down_proj"], "bias": "all"})
    for model in models:
        model.model.layers[0].requires_grad_(False)
        model.model.layers[1].mlp.up_proj.lora_A.requires_grad_(False)
    assert compare(*models) == 1


def test_embeddings_that_are_strided_and_need_a_gradient_or_come_from_inference_mode():
    models, rows = pair(), torch.randn(7, 2, 64, device=DEVICE, requires_grad=True)
    with torch.inference_mode():
        frozen = torch.randn(2, 7, 64, device=DEVICE)
    assert compare(*models, inputs_embeds=frozen) == 2
    found = []
    for model in models:
        model.model.norm = torch.nn.Identity()  # so the last layer gets an expanded gradient
        result = model.model(inputs_embeds=rows.transpose(0, 1), use_cache=False).last_hidden_state
        found += torch.autograd.grad(result.sum(), rows)
    assert whole_layers(result) == 2
    assert_same(*reversed(found))


def test_a_spent_loss_holds_no_activation():
    (_, model), ids = pair(), tokens(2, 7)
    loss = step(model, input_ids=ids, labels=ids)
    assert whole_layers(loss) == 2
    leaves = [node.variable for node in nodes_of(loss) if hasattr(node, "variable")]
    assert all(leaf.numel() == 1 for leaf in leaves if not isinstance(leaf, torch.nn.Parameter))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_callers_checkpoint_draws_the_same_dropout(reentrant):
    (_, model), ids = pair("qwen3", {"lora_dropout": 0.3}), tokens(2, 7)
    model.enable_input_require_grads()
    loss, expected = step(model, input_ids=ids, labels=ids), gradients(model)
    assert whole_layers(loss) == 2
    for layer in model.model.layers:
        layer.forward = lambda x, run=layer.forward, **call: checkpoint(
            functools.partial(run, **call), x, use_reentrant=reentrant
        )
    assert_same(step(model, input_ids=ids, labels=ids), loss)
    for name, found in gradients(model).items():
        assert_same(found, expected[name])


@pytest.mark.parametrize("hook", ["register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook"])
def test_a_hook_on_any_module_that_would_be_left_out_is_called(hook):
    (_, model), ids = pair("qwen3", num_hidden_layers=1), tokens(1, 3)
    embeddings = model.model.embed_tokens(ids).requires_grad_()
    for name, module in model.model.layers[0].named_modules():
        if name and not isinstance(module, torch.nn.ModuleDict | torch.nn.ParameterDict):
            with getattr(module, hook)(lambda *_: None):
                assert not whole_layers(model(inputs_embeds=embeddings, use_cache=False).logits), name
    assert whole_layers(model(inputs_embeds=embeddings, use_cache=False).logits) == 1


@pytest.mark.parametrize(
    ("change", "layers"),
    [
        (lambda layer: layer.self_attn.o_proj.scaling.update(default=0.3), 2),
        (lambda layer: layer.mlp.down_proj.lora_B.default.weight.data.mul_(2), 2),
        (lambda layer: setattr(layer.self_attn, "scaling", 0.1), 2),
        (lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.5), 2),
        (lambda layer: layer.self_attn.k_proj.merge(), 2),
        (lambda layer: layer.self_attn.o_proj.enable_adapters(False), 1),
        (lambda layer: layer.self_attn.q_norm.weight.requires_grad_(), 1),
        (lambda layer: layer.post_attention_layernorm.weight.requires_grad_(), 1),
        (lambda layer: layer.mlp.up_proj.base_layer.weight.requires_grad_(), 1),
    ],
)
def test_a_change_after_the_first_step_is_noticed(change, layers):
    models = pair("qwen3")
    assert whole_layers(models[1](tokens(2, 7), use_cache=False).logits) == 2
    for model in models:
        change(model.model.layers[1])
    assert compare(*models) == layers


def test_a_cache_attention_weights_and_attention_dropout_need_the_modules():
    stock, patched = pair()
    assert compare(stock, patched, use_cache=True) == 0
    assert getattr(patched(tokens(1, 5), use_cache=True), CACHE).get_seq_length() == 5
    assert len(patched(tokens(1, 5), use_cache=False, output_attentions=True).attentions) == 2
    assert not whole_layers(pair(attention_dropout=0.5)[1](tokens(1, 5), use_cache=False).logits)


@pytest.mark.parametrize("switch", ["rms_norm", "rope", "mlp", "attention"])
def test_each_switch_holds(switch):
    stock, patched = pair()
    assert compare(stock, tilegym.patch(patched, **{switch: False})) == 0


def test_a_rope_that_other_code_has_replaced_is_called(monkeypatch):
    models = pair()
    monkeypatch.setattr(sys.modules[type(models[0]).__module__], "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    assert compare(*models) == 0


def test_attention_is_called_if_the_self_check_doubts_how_it_is_read(monkeypatch):
    monkeypatch.setattr(self_check, "verdicts", lambda *_: {"fast_generate": "it is far from the model's own code"})
    assert compare(*pair()) == 0


def test_attention_that_auto_leaves_to_pytorch_needs_the_modules(monkeypatch):
    models, kernel = pair(), get_op("attention").implementations["cutile"]
    monkeypatch.setattr(kernel, "defers", lambda *_, window, **__: None if window else "PyTorch's is faster")
    assert compare(*models) == 1


def test_a_kernel_that_does_not_compile_leaves_the_layer_to_the_ops(monkeypatch):
    def fail(*_):
        raise ct.TileInternalError("failed to compile Tile IR program")

    for backend in attention_forward.launchers:
        monkeypatch.setitem(attention_forward.launchers, backend, fail)
    try:
        assert compare(*pair()) == 0
    finally:
        failures.failed.clear()
        forget_plans()


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_a_new_length_is_recorded_once_for_each_pass(family, monkeypatch):
    (_, model), stages = (
        pair(family, {"lora_dropout": 0.2}, sliding_window=None, layer_types=["full_attention"] * 2),
        [],
    )
    ids = tokens(2, 11)
    with without_plans():
        expected = [step(model, input_ids=ids, labels=ids), *gradients(model).values()]
    forget_plans()
    for name in ("forward", "backward"):
        run = getattr(training_stage, name)
        monkeypatch.setattr(training_stage, name, lambda *args, run=run: stages.append(run.__name__) or run(*args))
    for _ in range(2):
        assert_identical([step(model, input_ids=ids, labels=ids), *gradients(model).values()], expected)
    assert stages == ["forward"] * 4 + ["backward"] * 4


@pytest.mark.skipif(ON_GPU, reason="it lists launches in place of making them")
def test_with_cudas_attention_it_launches_what_the_modules_do(monkeypatch):
    def launched():
        names.clear()
        step(model, input_ids=ids, labels=ids)
        return list(names)

    sizes = {"head_dim": 64, "sliding_window": None, "layer_types": ["full_attention"] * 2}
    model = tilegym.patch(adapted(tiny_model("qwen2", **sizes).bfloat16(), r=16))
    model.enable_input_require_grads()
    ids, names = tokens(2, 256), []
    launchers = {
        "cutile": lambda _, kernel, __: names.append(kernel._pyfunc.__name__),
        "cuda": lambda _, kernel, __: names.append(kernel.name),
    }
    with standing_in(H100, **launchers):
        recorded = launched()
        with monkeypatch.context() as planned:
            planned.setattr(training_stage, "_thin", None)
            assert launched() == recorded
        monkeypatch.setattr(adapted_layers, "train", lambda *_: None)
        assert launched() == recorded
    assert recorded.count("attention_backward") == 2


def test_a_quantised_base_gets_the_numbers_of_the_modules(monkeypatch):
    model, ids = tilegym.patch(adapted(load("nf4-double"))), tokens(1, 9)
    loss, found = step(model, input_ids=ids, labels=ids), gradients(model)
    assert whole_layers(loss) == 2
    monkeypatch.setattr(adapted_layers, "train", lambda *_: None)
    assert_same(loss, step(model, input_ids=ids, labels=ids))
    for name, expected in gradients(model).items():
        assert_same(found[name], expected)
