"""LoRA on quantised layers: decoding, and training."""

import copy
import gc
import weakref

import pytest
import torch

import tilegym
from tests.generation.helpers import both, prompt, why_not_fast
from tests.helpers import dev_module
from tests.quantizers.checkpoints import dense_twin, load
from tests.transformers.models import assert_same, assert_same_gradients, tokens

BASES = ["nf4-double", "w4a16-asymmetric", "fp8-dynamic", "torchao-int8", "block-fp8", "mxfp4"]


def with_the_same_adapter(*models, **options):
    peft = dev_module("peft")
    config = peft.LoraConfig(r=4, target_modules=r".*\.(q|v|o|gate|down)_proj", init_lora_weights=False, **options)
    first, second = (peft.get_peft_model(model, copy.deepcopy(config)).eval() for model in models)
    for name, weight in first.named_parameters():
        if "lora_" in name:
            weight.data *= 1 + 0.1 * torch.randn_like(weight)
            second.get_parameter(name).data.copy_(weight)
    return first, second


def twin_and_patched(name, **options):
    model = load(name)
    return with_the_same_adapter(dense_twin(model), tilegym.patch(model), **options)


@pytest.mark.parametrize("name", BASES)
def test_lora_decodes_on_the_engine_and_trains(name, reference):
    (twin, model), ids = twin_and_patched(name), tokens(2, 6)
    both(twin, model, **prompt(3, 6), max_new_tokens=3)
    for each in (twin, model):
        each.train()(ids, labels=ids).loss.backward()
    assert_same_gradients(model, twin)


@pytest.mark.parametrize("name", ["nf4-double", "w4a16-asymmetric", "torchao-int8"])
def test_dora(name, reference):
    (twin, model), ids = twin_and_patched(name, use_dora=True), tokens(2, 6)
    assert_same(model(ids).logits, twin(ids).logits)
    both(twin, model, **prompt(3, 6), max_new_tokens=3)


@pytest.mark.parametrize("name", BASES)
def test_a_saved_adapter_for_some_rows_and_disabled(name, tmp_path, reference):
    model, given = load(name), {**prompt(3, 6), "max_new_tokens": 3}
    twin, _ = with_the_same_adapter(dense_twin(model), dense_twin(model), task_type="CAUSAL_LM")
    twin.save_pretrained(tmp_path)
    model = dev_module("peft").PeftModel.from_pretrained(tilegym.patch(model), tmp_path)
    both(twin, model, **given, adapter_names=["default", "__base__"])
    with twin.disable_adapter(), model.disable_adapter():
        both(twin, model, **given)


def test_an_adapter_in_float8_is_named(reference):
    model = twin_and_patched("block-fp8")[1]
    for name, weight in model.named_parameters():
        weight.data = weight.data.to(torch.float8_e4m3fn) if "lora_" in name else weight.data
    assert "is torch.float8_e4m3fn" in why_not_fast(model)


@pytest.mark.parametrize("name", ["w4a16", "w8a16-bytes"])
@pytest.mark.parametrize(("use_dora", "safe_merge"), [(False, False), (False, True), (True, False)])
def test_an_adapter_is_merged_only_once_the_weights_are_unpacked(name, use_dora, safe_merge, reference):
    (twin, model), ids = twin_and_patched(name, use_dora=use_dora), tokens(1, 5)
    with pytest.raises(AttributeError, match=r"tilegym\.unpatch"):
        model.merge_adapter(safe_merge=safe_merge)
    tilegym.unpatch(model)(ids)
    assert_same(model.merge_and_unload(safe_merge=safe_merge)(ids).logits, twin(ids).logits)


def test_an_initialisation_that_changes_a_packed_weight_is_refused(reference):
    peft = dev_module("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights="pissa")
    with pytest.raises(AttributeError, match=r"tilegym\.unpatch"):
        peft.get_peft_model(tilegym.patch(load("w4a16")), config)


def test_qlora_has_the_librarys_gradients_and_keeps_no_more(training):
    stock, model = with_the_same_adapter(load("nf4-double"), load("nf4-double"))
    ids, kept = tokens(1, 6), []
    for each in (stock, tilegym.patch(model)):
        sizes = {}

        def note(x, sizes=sizes):
            sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x), tilegym.record_calls() as calls:
            loss = each.train()(ids, labels=ids).loss
        loss.backward()
        kept.append(sum(sizes.values()))
    assert ("quantized_linear", "cutile") in calls
    assert_same_gradients(model, stock)
    assert kept[1] <= kept[0]


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"]], ids=str)
def test_a_spent_loss_holds_no_packed_weight(targets, training):
    peft, model, ids = dev_module("peft"), tilegym.patch(load("w4a16")), tokens(1, 5)
    codes = [weakref.ref(x.untyped_storage()) for name, x in model.named_parameters() if name.endswith("packed")]
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets))
    loss = model.train()(ids, labels=ids).loss
    loss.backward(retain_graph=True)
    loss.backward()
    del model
    gc.collect()
    assert [each() for each in codes] == [None] * 14
