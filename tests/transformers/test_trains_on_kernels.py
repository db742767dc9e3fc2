"""No model that `patch` takes trains any of our ops on the reference.

The models take their real path on `cutile`, but its launches do nothing: only the dispatcher's answers count here.
"""

import copy

import pytest
import torch
import transformers

import tilegym
from tests.transformers import census, models
from tests.transformers import test_qwens_and_gemmas as newer
from tests.transformers.test_census import LISTED
from tilegym.backend.inspection import observing
from tilegym.testing.emulator import H100, poisoned_allocations, standing_in
from tilegym.transformers.families import FAMILIES

WITH_FILES = sorted({family.name for family in FAMILIES.values()})
# What a kernel may decline by its size, as the real models have it.
REAL_HEADS = {
    "gemma4_text": {"head_dim": 256, "global_head_dim": 512, **models.LARGE_GEMMA4},
    "deepseek_v2": {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    "qwen3_5_text": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "phi3": {"head_dim": 96},
}


def tiny_model_and_inputs(name):
    name = next((each for each in (name, f"{name}_text") if each in newer.TEXT or each in models.OPTIONS), name)
    if name in models.OPTIONS:
        return models.tiny_model(name), {}
    if name in newer.TEXT:
        return newer.stock_and_patched(name)[0], newer.with_images(name)
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks it")
    return census.build(*census.tiny_settings(name)), {}


def batches():
    """Plain, padded and packed."""
    ids, places = torch.arange(3, 21).view(2, 9), torch.arange(9).expand(2, 9)
    padding = (places >= torch.tensor([[0], [3]])).long()
    return [{"input_ids": ids, **more} for more in ({}, {"attention_mask": padding}, {"position_ids": places % 5})]


def step(model, batch):
    batch = {name: x.cpu() for name, x in batch.items()}
    labels = {"labels": batch["input_ids"]} if model.can_generate() else {}
    model(**batch, **labels, use_cache=False)[0].sum().backward()


def train(model, inputs):
    """The ops that it calls, and why `cutile` declines any of the calls."""
    model, called, declined = tilegym.patch(model).to("cpu", torch.bfloat16).train(), set(), {}

    def ask(op, backend, args, options):
        called.add(op.name)
        if reason := op.refusal(backend or "cutile", args, options):
            declined[op.name] = reason

    no_launches = standing_in(H100, cutile=lambda *_: None)
    with no_launches, poisoned_allocations(), tilegym.use_backend("cutile"), observing(ask):
        for batch in inputs:
            step(model, batch)
        model.requires_grad_(False).get_input_embeddings().requires_grad_()
        step(model.eval(), inputs[0])  # frozen, and with no dropout, which keeps attention stock
    return called, declined


def assert_trains_on_kernels(model, inputs):
    called, declined = train(model, inputs)
    assert called
    assert declined == {}


@pytest.mark.parametrize("name", WITH_FILES)
def test_a_family_with_a_file(name):
    model, with_images = tiny_model_and_inputs(name)
    assert_trains_on_kernels(model, batches() + [with_images] * bool(with_images))


@pytest.mark.parametrize("name", REAL_HEADS)
def test_heads_of_the_real_sizes(name):
    assert_trains_on_kernels(models.tiny_model(name, **REAL_HEADS[name]), batches())


def is_trainable_and_taken(model):
    try:
        step(copy.deepcopy(model).bfloat16().train(), batches()[0])
        tilegym.patch(copy.deepcopy(model))
    except (RuntimeError, ValueError):
        return False
    return True


@pytest.mark.thorough
@pytest.mark.parametrize("kind", LISTED)
def test_every_type_in_the_census(kind):
    taken = [model for model in census.tiny_models(kind) if is_trainable_and_taken(model)]
    if not taken:
        pytest.skip("this transformers lacks it, or cannot train its tiny model in bf16")
    called, declined = zip(*(train(copy.deepcopy(model), batches()[:2]) for model in taken), strict=True)
    assert any(called)
    assert not any(declined), declined


def test_that_a_call_on_the_reference_shows():
    model, learned = models.tiny_model("llama"), torch.ones((), requires_grad=True)
    model.model.rotary_emb.register_forward_hook(lambda module, args, tables: tuple(x * learned for x in tables))
    assert set(train(model, batches()[:1])[1]) == {"rope"}  # no kernel has a gradient for its tables
