"""Models with recurrent layers train on the kernels alone."""

import contextlib

import pytest
import torch
import transformers
from torch.profiler import profile

import tilegym
from tests.helpers import ON_GPU, cutile_only, tensor
from tests.transformers import models, test_qwens_and_gemmas
from tests.transformers.models import CACHE, assert_same, assert_same_gradients, on_kernels_alone, tokens
from tilegym.testing.cubins import collect_launches

pytestmark = [pytest.mark.usefixtures("training"), cutile_only]

each_family = pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "lfm2_moe"])


def trainees(family):
    maker = test_qwens_and_gemmas if family == "qwen3_next" else models
    return [model.train() for model in maker.stock_and_patched(family)]


@each_family
@pytest.mark.parametrize("lengths", [(40,), (5, 1, 29, 5)], ids=["whole", "packed"])
def test_no_op_trains_on_the_reference(family, lengths):
    (stock, patched), ids = trainees(family), tokens(1, 40)
    positions = tensor([[place for length in lengths for place in range(length)]])
    inputs = {"use_cache": False, "num_items_in_batch": 40}
    expected = sum(stock(each, labels=each, **inputs).loss for each in ids.split(lengths, 1) if each.shape[1] > 1)
    with on_kernels_alone() as calls:
        loss = patched(ids, position_ids=positions, labels=ids.masked_fill(positions == 0, -100), **inputs).loss
        loss.backward()
    expected.backward()
    assert calls["causal_conv1d", "cutile"] == 1
    assert calls["chunk_gated_delta_rule", "cutile"] == (family != "lfm2_moe")
    assert "reference" not in str(tilegym.report(patched))
    assert_same(loss, expected)
    assert_same_gradients(patched, stock)


def test_a_packed_step_never_waits_for_the_device():
    (_, model), ids = trainees("qwen3_5_text"), tokens(1, 9)
    seq_idx = tensor([[0] * 4 + [1] * 5], torch.int32)
    with on_kernels_alone(), profile(acc_events=True) as profiler, contextlib.ExitStack() as stack:
        if not ON_GPU:  # the emulator reads values all the time
            stack.enter_context(collect_launches(90))
        model(ids, labels=ids, seq_idx=seq_idx, use_cache=False).loss.backward()
    names = {event.name for event in profiler.events()}
    assert {"DeltaRuleBackward", "CausalConvBackward"} <= names
    assert not names & {"aten::item", "aten::nonzero"}


def test_training_goes_on_from_a_cache_that_is_then_overwritten():
    (_, model), ids = trainees("qwen3_5_text"), tokens(1, 12)
    found = []
    for backend in ("cutile", "pytorch"):
        cache = {CACHE: transformers.DynamicCache(config=model.config)}
        with tilegym.use_backend(backend):
            with torch.no_grad():
                model(ids[:, :5], **cache)
            loss = model(ids[:, 5:], labels=ids[:, 5:], **cache).loss
        found.append(torch.autograd.grad(loss, model.model.layers[0].linear_attn.in_proj_qkv.weight)[0])
    assert_same(*found)
