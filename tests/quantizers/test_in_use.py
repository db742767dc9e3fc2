"""What else people do with a quantised model."""

import copy
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
import transformers

import tilegym
from tests.generation.helpers import both, prompt
from tests.helpers import DEVICE, dev_module
from tests.quantizers.checkpoints import checkpoint, dense_twin, load, load_from
from tests.quantizers.test_adapters import with_the_same_adapter
from tests.transformers.models import assert_same, gradients, tokens
from tilegym.testing import relative_error
from tilegym.transformers.generation.changes import Snapshot

pytestmark = pytest.mark.usefixtures("reference")
each_library = pytest.mark.parametrize("name", ["nf4-double", "fp8-weights", "torchao-int8", "block-fp8-experts"])


@each_library
def test_a_callers_code_between_steps_and_continuous_batching(name):
    model = load(name)
    twin, given = dense_twin(model), prompt(4)
    _, expected = both(twin, tilegym.patch(model), **given, max_new_tokens=3, logits_processor=[lambda _, x: x])
    config = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, eos_token_id=-1)
    (result,) = model.generate_batch(given["input_ids"].tolist(), generation_config=config, progress_bar=False).values()
    assert result.generated_tokens == expected.sequences[0, 4:].tolist()
    assert not tilegym.report(model)["fast_generate"].notes


def test_looking_for_changes_between_steps_runs_none_of_bitsandbytes_code(monkeypatch):
    model = load("nf4-double")
    weight, snapshot = model.model.layers[0].mlp.up_proj.weight, Snapshot(model)
    with monkeypatch.context() as patched:
        patched.setattr(type(weight), "__torch_function__", hook := mock.Mock())
        assert not snapshot.is_outdated()
    hook.assert_not_called()
    weight.zero_()
    assert snapshot.is_outdated()


@pytest.mark.parametrize("name", ["nf4-double", "mxfp4"])
def test_copies(name):
    model, ids = tilegym.patch(load(name)), tokens(1, 5)
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert tilegym.report(copied) == tilegym.report(model)
        assert torch.equal(copied(ids).logits, model(ids).logits)


def test_packed_weights_go_with_the_model():
    model = tilegym.patch(load("w4a16"))
    model.generate(**prompt(4), max_new_tokens=2)
    gc.collect()  # what loading has left behind
    codes = weakref.ref(model.model.layers[0].mlp.up_proj.weight_packed.untyped_storage())
    del model
    assert codes() is None


def test_a_model_that_bitsandbytes_has_run():
    """That casts its biases to the compute dtype."""
    model, given = load("nf4", dtype=torch.bfloat16), prompt(4)
    twin, _ = dense_twin(model), model(**given)
    assert model.model.layers[0].self_attn.q_proj.bias.dtype == torch.float32
    output = tilegym.patch(model).generate(**given, max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    assert not tilegym.report(model)["fast_generate"].notes
    assert relative_error(output.logits[0], twin(**given).logits[:, -1]) < 3e-2


def test_bitsandbytes_storage_and_compute_dtypes():
    dev_module("bitsandbytes")
    dtypes = {"bnb_4bit_compute_dtype": torch.bfloat16, "bnb_4bit_quant_storage": torch.bfloat16}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **dtypes)
    model = load_from(checkpoint("nf4", "qwen2") / "dense", quantization_config=config)
    layer, x = model.model.layers[0].mlp.up_proj, torch.randn(3, 128, device=DEVICE)
    expected = layer(x)
    assert tilegym.report(tilegym.patch(model))["quantized"].notes == ()
    actual = layer(input=x)
    assert actual.dtype == torch.float32
    assert torch.equal(actual, actual.bfloat16().float())
    assert relative_error(actual, expected) < 1e-2


def test_qlora_as_pefts_guide_has_it_and_then_merged():
    prepare, ids = dev_module("peft").prepare_model_for_kbit_training, tokens(2, 6)
    stock, model = with_the_same_adapter(*(prepare(load("nf4-double", dtype=torch.bfloat16)) for _ in range(2)))
    for each in (stock, tilegym.patch(model)):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = each.train()(ids, labels=ids).loss
        loss.backward()
    ours, theirs = (torch.cat([x.flatten() for x in gradients(each).values()]) for each in (model, stock))
    assert relative_error(ours, theirs) < 0.1
    merged = model.eval().merge_and_unload()
    both(dense_twin(merged), merged, **prompt(4), max_new_tokens=2)


def test_a_forward_from_other_code_is_kept():
    stock, model, ids = load("nf4"), load("nf4"), tokens(1, 5)

    def double(layer):
        inner = layer.forward
        layer.forward = lambda x: 2 * inner(x)

    for each, patch in ((stock, lambda x: x), (model, tilegym.patch)):
        double(each.model.layers[0].mlp.up_proj)
        double(patch(each).model.layers[1].mlp.up_proj)
    assert_same(model(ids).logits, stock(ids).logits)
    assert "other code has replaced its forward" in tilegym.report(model)["quantized"].notes
    assert_same(tilegym.unpatch(model)(ids).logits, stock(ids).logits)
