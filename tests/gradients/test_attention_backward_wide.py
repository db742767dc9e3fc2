"""Heads of over 256 features, whose scores go through memory a panel at a time."""

import itertools
import math

import pytest
import torch

from tests.helpers import DEVICE, assert_identical, check_gradients, cutile_only, each_dtype, randn, tensor, trainable
from tests.ops.test_attention import each_combination, option_values, qkv
from tilegym import ops
from tilegym.configs.cutile import attention as configs
from tilegym.testing.accuracy import gradients_of

pytestmark = [pytest.mark.usefixtures("training"), cutile_only]

WIDE = 264


@pytest.fixture
def low_panels(monkeypatch):
    monkeypatch.setattr(configs, "panel_slots", lambda *_: 2)


def one_head(queries, keys, **sizes):
    return trainable(*qkv(queries, keys, **{"batch": 1, "heads": 1, "kv_heads": 1, "features": WIDE, **sizes}))


@each_combination
def test_options(names):
    values = option_values(140, 270)
    values["sinks"].requires_grad_()
    operands = trainable(*qkv(140, 270, features=WIDE))
    check_gradients(ops.attention, *operands, **{name: values[name] for name in names}, return_lse=True)


@each_dtype
def test_gemma4s_heads(dtype):
    q, k, v = trainable(*(randn(1, 70, heads, 512, dtype=dtype).transpose(1, 2) for heads in (4, 1, 1)))
    gradients = check_gradients(ops.attention, q, k, v, causal=True)
    assert all(gradient.transpose(1, 2).is_contiguous() for gradient in gradients)


@pytest.mark.parametrize(("features", "value_features"), [(512, 64), (33, 300)])
def test_unequal_widths(features, value_features):
    check_gradients(ops.attention, *one_head(70, 150, features=features, value_features=value_features), causal=True)


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": 150}, {"causal": True, "q_offset": -300}], ids=str
)
def test_several_panels(options, low_panels):
    sinks = trainable(randn(2))[0]
    check_gradients(ops.attention, *one_head(530, 400, heads=2), sinks=sinks, **options)


def test_a_whole_panel():
    check_gradients(ops.attention, *one_head(1100, 100))


def test_blocks_that_take_several_tiles_of_keys(monkeypatch):
    monkeypatch.setattr(configs.AttentionTile, "resident_blocks", lambda *_: 1)
    check_gradients(ops.attention, *one_head(20, 600, heads=2), sinks=trainable(randn(2))[0], return_lse=True)


def test_documents_that_resume_leave_gaps_in_a_panel():
    ids = tensor([[0, 1, 2, 0]]).repeat_interleave(128, 1)
    check_gradients(ops.attention, *one_head(512, 512), causal=True, segment_ids=ids)


def test_packed_sequences(low_panels):
    lengths = (200, 0, 3, 130, 7), (140, 5, 0, 260, 7)
    offsets = [tensor([0, *itertools.accumulate(each)], torch.int32) for each in lengths]
    operands = trainable(randn(350, 2, WIDE), randn(420, 1, WIDE), randn(420, 1, WIDE))  # the last are in no sequence
    check_gradients(ops.attention_varlen, *operands, *offsets, 200, 260, causal=True, sinks=trainable(randn(2))[0])


@pytest.mark.parametrize("trained", range(4))
def test_one_input_alone(trained):
    q, k, v, sinks = inputs = [*qkv(20, 30, features=WIDE), randn(4)]
    inputs[trained].requires_grad_()
    check_gradients(ops.attention, q, k, v, sinks=sinks)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_empty(queries, keys):
    assert not any(gradient.any() for gradient in check_gradients(ops.attention, *one_head(queries, keys)))


def test_junk_beyond_kv_lens():
    (q, k, v), lengths, incoming = one_head(70, 200, batch=3), tensor([1, 137, 0]), (randn(3, 1, 70, WIDE),)
    beyond = (torch.arange(200, device=DEVICE) >= lengths[:, None])[:, None, :, None]
    clean, dirty = (trainable(q, k.masked_fill(beyond, junk), v.masked_fill(beyond, junk)) for junk in (0, math.nan))
    check_gradients(ops.attention, *clean, kv_lens=lengths)
    assert_identical(
        *(gradients_of(ops.attention, incoming, *x, kv_lens=lengths, backend="cutile") for x in (clean, dirty))
    )


def test_calls_that_run_a_plan_repeat_the_bits():
    operands, incoming = one_head(20, 20, value_features=8), (randn(1, 1, 20, 8),)
    first, *later = (gradients_of(ops.attention, incoming, *operands, causal=True, backend="cutile") for _ in range(7))
    assert_identical(later, [first] * 6)


@pytest.mark.gpu
def test_a_long_batch_repeats_its_bits_in_linear_memory():
    operands = one_head(16384, 16384, heads=8, features=512)
    incoming = (torch.randn_like(operands[0]),)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    first = gradients_of(ops.attention, incoming, *operands, causal=True, backend="cutile")
    assert torch.cuda.max_memory_allocated() - before < 8 * operands[0].nbytes
    assert_identical(gradients_of(ops.attention, incoming, *operands, causal=True, backend="cutile"), first)
