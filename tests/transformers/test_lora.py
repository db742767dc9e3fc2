"""A patched model with PEFT's LoRA trains as PEFT's own code does."""

import copy

import pytest
import torch

import tilegym
from tests.helpers import DEVICE, dev_module
from tests.quantizers.checkpoints import load
from tests.transformers.lora import adapted, fused_nodes
from tests.transformers.models import assert_same, assert_same_gradients, gradients, tiny_model, tokens
from tilegym.testing import relative_error
from tilegym.transformers import adapted_layers

pytestmark = pytest.mark.usefixtures("training")


@pytest.fixture(params=["layers", "modules"])
def either_way(request, monkeypatch):
    """With each layer as one node where it can be, and module by module."""
    if request.param == "modules":
        monkeypatch.setattr(adapted_layers, "train", lambda *_: None)


def pair(family="qwen2", **options):
    stock = tiny_model(family)
    patched = tilegym.patch(copy.deepcopy(stock))
    return adapted(stock, **options), adapted(patched, **options)


def step(model, ids):
    torch.manual_seed(2)
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward(retain_graph=True)
    return loss


def compare(stock, patched):
    """Returns how many fused nodes the patched model's graph has."""
    ids = tokens(2, 7)
    expected, loss = step(stock, ids), step(patched, ids)
    assert_same(loss, expected)
    assert_same_gradients(patched, stock)
    return fused_nodes(loss)


@pytest.mark.parametrize(
    ("family", "nodes"),
    [
        ("qwen2", 6),
        ("qwen3_5_text", 9),
        ("gemma3_text", 6),
        ("phi3", 8),
        ("gemma4_text", 12),
        ("deepseek_v2", 10),
        ("lfm2_moe", 5),
    ],
)
def test_a_layer_is_a_few_nodes(family, nodes, monkeypatch):
    monkeypatch.setattr(adapted_layers, "train", lambda *_: None)
    stock, patched = pair(family, target_modules=r".*(_proj|_proj_(qkv|z|a|b)|_mqa|feed_forward\.w\d)")
    if family == "deepseek_v2" and not hasattr(stock.model.model.layers[0].mlp.up_proj, "lora_A"):
        nodes -= 2  # before 0.22, PEFT takes these names for the experts' alone, and leaves the two MLPs as they are
    assert compare(stock, patched) == nodes


@pytest.mark.parametrize(
    ("options", "nodes"),
    [
        ({"target_modules": ["q_proj", "v_proj"]}, 2),
        ({"target_modules": ["up_proj"]}, 2),
        ({"target_modules": ["down_proj"]}, 2),
        ({"use_rslora": True, "rank_pattern": {"k_proj": 7}, "alpha_pattern": {"up_proj": 3}}, 6),
        ({"bias": "all"}, 6),
        ({"modules_to_save": ["lm_head", "post_attention_layernorm"]}, 6),
        ({"target_modules": ["q_proj", "v_proj", "gate_proj"], "modules_to_save": ["k_proj", "down_proj"]}, 6),
        ({"use_dora": True}, 0),
        ({"lora_bias": True}, 0),
    ],
    ids=str,
)
@pytest.mark.usefixtures("either_way")
def test_pefts_options(options, nodes):
    assert compare(*pair(**options)) == nodes


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, PyTorch's dropout draws its mask in another order")
@pytest.mark.usefixtures("either_way")
def test_dropout_draws_pefts_masks_in_training_and_none_after():
    stock, patched = pair(lora_dropout=0.4)
    assert compare(stock, patched) == 6
    assert compare(stock.eval(), patched.eval()) == 6


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_draws_the_same_masks_again(is_reentrant):
    plain = pair(lora_dropout=0.4)[1]
    checkpointed, ids = copy.deepcopy(plain), tokens(2, 7)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    checkpointed.enable_input_require_grads()
    assert_same(step(checkpointed, ids), step(plain, ids))
    assert_same_gradients(checkpointed, plain)


def test_disabled_merged_switched_and_several_adapters():
    models, ids = pair(), tokens(2, 7)
    for model in models:
        torch.manual_seed(3)
        config = dev_module("peft").LoraConfig(r=2, target_modules=["o_proj", "up_proj"], init_lora_weights=False)
        model.add_adapter("other", config)
        model.set_adapter("other")
    assert compare(*models) == 4
    for model in models:
        model.base_model.set_adapter(["default", "other"])
    assert compare(*models) == 4  # of q, k and v, and of down
    stock, patched = models
    for prepare in ("zero_grad", "merge_adapter"):
        for model in models:
            getattr(model, prepare)()
        assert_same(patched(ids).logits, stock(ids).logits)
        with stock.disable_adapter(), patched.disable_adapter():
            assert_same(patched(ids).logits, stock(ids).logits)
            with tilegym.record_calls() as calls:
                patched(ids)
        assert "gated_linear" in {op for op, _ in calls}


@pytest.mark.parametrize(
    "name", ["self_attn.k_proj", "self_attn.q_proj.lora_A.default", "mlp.up_proj.base_layer", "mlp.down_proj"]
)
def test_a_hook_is_called(name):
    models = pair()
    for model in models:
        module = model.get_submodule(f"base_model.model.model.layers.0.{name}")
        module.register_forward_hook(lambda _, __, result: result * 2)
    assert compare(*models) > 0


def test_a_base_weight_that_is_trained_gets_its_gradient():
    models = pair()
    for model in models:
        model.base_model.model.model.layers[0].mlp.down_proj.base_layer.weight.requires_grad_()
    assert compare(*models) == 6


def test_few_tokens_without_gradients_take_the_decoding_kernels():
    (stock, patched), ids = pair(), tokens(2, 3)
    with torch.no_grad(), tilegym.record_calls() as calls:
        assert_same(patched(ids).logits, stock(ids).logits)
    assert calls["lora_expand", "cutile"] == 8


def test_an_input_of_the_wrong_width_gets_pytorchs_error():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        pair()[1].base_model.model.model.layers[0].mlp(torch.randn(2, 7, 32, device=DEVICE))


def test_compiled_it_is_one_graph_of_pefts_code():
    stock, patched = pair()
    torch.compiler.reset()
    patched.compile(fullgraph=True, backend="aot_eager")
    ids = tokens(2, 7)
    expected, loss = (model(input_ids=ids, labels=ids, use_cache=False).loss for model in (stock, patched))
    torch.autograd.backward([expected, loss])
    assert_same(loss, expected)
    assert_same_gradients(patched, stock)


def test_on_the_reference_there_is_a_second_derivative():
    ids, found = tokens(1, 5), []
    for model in pair():
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        with tilegym.use_backend("pytorch"), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            first = torch.autograd.grad(model(ids).logits.square().mean(), weights, create_graph=True)
        found.append(torch.autograd.grad(sum(x.square().sum() for x in first), weights[0])[0])
    assert_same(*found)


def errors(model, exact, ids, autocast):
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    (64 * loss).backward()
    found = gradients(model)
    assert all(gradient.dtype == torch.float32 for gradient in found.values())
    return relative_error(*(torch.cat([x.flatten() for x in each.values()]) for each in (found, exact))), loss


@pytest.mark.parametrize(
    ("dtype", "autocast", "nodes"),
    [
        (torch.bfloat16, torch.bfloat16, 6),
        (torch.bfloat16, None, 6),
        (torch.float32, torch.bfloat16, 6),
        (torch.float16, torch.float16, 6),
        (torch.float16, None, 0),
    ],
    ids=str,
)
@pytest.mark.usefixtures("either_way")
def test_fp32_adapters_on_narrower_products_err_as_pefts_do(dtype, autocast, nodes):
    stock, ids = adapted(tiny_model("qwen2").to(dtype)), tokens(2, 9)
    wide, patched = copy.deepcopy(stock).float(), tilegym.patch(copy.deepcopy(stock))
    (64 * wide(input_ids=ids, labels=ids).loss).backward()
    (allowed, _), (error, loss) = (errors(model, gradients(wide), ids, autocast) for model in (stock, patched))
    assert error < 1.5 * allowed < 0.3
    assert fused_nodes(loss) == nodes


def test_qlora_as_peft_prepares_it():
    """Its norms are widened to fp32, and bitsandbytes then gives fp32 results even under autocast."""

    def prepared(compute_dtype):
        model = dev_module("peft").prepare_model_for_kbit_training(load("nf4-double"), use_gradient_checkpointing=False)
        for layer in model.modules():
            if hasattr(layer, "compute_dtype"):
                layer.compute_dtype, layer.compute_type_is_set = compute_dtype, True
        return adapted(model)

    wide, stock, patched = prepared(torch.float32), prepared(torch.bfloat16), tilegym.patch(prepared(torch.bfloat16))
    ids, dtypes = tokens(1, 9), []
    (64 * wide(input_ids=ids, labels=ids).loss).backward()
    for model in (stock, patched):
        model.base_model.model.model.layers[0].mlp.register_forward_hook(lambda *call: dtypes.append(call[2].dtype))
    (allowed, _), (error, loss) = (errors(model, gradients(wide), ids, torch.bfloat16) for model in (stock, patched))
    assert error < 1.5 * allowed < 0.3
    assert (fused_nodes(loss), dtypes) == (6, [torch.float32] * 2)
