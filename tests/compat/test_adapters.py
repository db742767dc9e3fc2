"""The attention functions for transformers: called by hand, and registered in real models."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import tilegym
from tests.compat.loops import assert_same, by_loop, operands
from tests.helpers import DEVICE, each_backend, randn, tensor
from tests.transformers import models
from tilegym import ops

pytestmark = pytest.mark.usefixtures("kernels")

FACTORIES = ("get_fmha_interface", "get_fmha_gemma3_interface", "get_attention_sink_interface")


@each_backend
@pytest.mark.parametrize("queries", [1, 3])
def test_each_has_its_own_corner_and_shape(backend, queries):
    (q, k, v), sinks = operands(queries, 7), randn(4, dtype=torch.float32)
    module = SimpleNamespace(sinks=sinks, config=SimpleNamespace(attn_logit_softcapping=1.5))
    extras = {"scaling": 0.2, "sliding_window": 2, "position_ids": None, "use_cache": True}
    plain, gemma, sink = (getattr(ops, name)(backend)(module, q, k, v, None, **extras) for name in FACTORIES)
    assert plain[1] is gemma[1] is sink[1] is None

    def expected(start, **options):
        return by_loop(q, k, v, lambda b, h, i, j: 0 <= start + i - j < 2, scale=0.2, **options).transpose(1, 2)

    if queries == 1:
        assert_same(plain[0], expected(6).transpose(1, 2))
        assert_same(gemma[0], expected(6, cap=1.5))
        assert_same(sink[0], expected(6, sinks=sinks).flatten(2))
    else:
        assert_same(plain[0], expected(4))
        assert_same(gemma[0], expected(0, cap=1.5))
        assert_same(sink[0], expected(4, sinks=sinks))


@each_backend
@pytest.mark.parametrize("form", ["2D", "one row", "bool", "additive"])
def test_masks_are_honoured(backend, form):
    (q, k, v), bias = operands(5, 5), randn(1, 4, 5, 5, dtype=torch.float32)
    kept, each = tensor([[0, 1, 1, 1, 1], [1, 1, 0, 1, 0]]), randn(2, 1, 5, 5) > -0.5
    additive = torch.where(each, 0, -torch.inf)
    mask = {"2D": kept, "one row": kept[:, None, None].bool(), "bool": each, "additive": additive}[form]

    def sees(b, h, i, j):
        return abs(i - j) < 4 and (each[b, 0, i, j] if form in ("bool", "additive") else kept[b, j] and j <= i)

    out, _ = ops.get_fmha_interface(backend)(None, q, k, v, mask, position_bias=bias, sliding_window=4)
    assert_same(out.transpose(1, 2), by_loop(q, k, v, sees, added=lambda b, h, i, j: bias[0, h, i, j]))


def test_arguments_overrule_the_module():
    (q, k, v), sinks = operands(3, 5), randn(4, dtype=torch.float32)
    module = SimpleNamespace(is_causal=False, sinks=sinks, attn_logit_softcapping=1.5)
    plain, gemma, sink = (getattr(ops, name)() for name in FACTORIES)
    everything = torch.ones((2, 1, 3, 5), dtype=torch.bool, device=DEVICE)
    for (out, _), start, options in (
        (plain(module, q, k, v, None), 5, {}),
        (plain(module, q, k, v, everything, is_causal=True, softcap=1.0, s_aux=sinks), 2, {"cap": 1.0, "sinks": sinks}),
        (gemma(module, q, k, v, None), 5, {"cap": 1.5}),
        (gemma(module, q, k, v, None, softcap=1.0), 5, {"cap": 1.0}),
        (sink(SimpleNamespace(sinks=sinks), q, k, v, everything, None, start_q=1), 1, {"sinks": sinks}),
    ):
        assert_same(out.transpose(1, 2), by_loop(q, k, v, lambda b, h, i, j, start=start: j <= start + i, **options))


@pytest.mark.parametrize("name", FACTORIES)
def test_what_cannot_be_honoured_is_refused(name):
    function, args = getattr(ops, name)(), (SimpleNamespace(sinks=None), *operands(5, 5))
    with pytest.raises(NotImplementedError, match="dropout"):
        function(*args, None, scaling=None, dropout=0.1)
    with pytest.raises(NotImplementedError, match="packed documents"):
        function(*args, None, scaling=None, cu_seq_lens_k=tensor([0, 2, 5]))
    with pytest.raises(TypeError, match="attention_mask: expected dtype"):
        function(*args, randn(2, 1, 5, 5).int(), scaling=None)
    with pytest.raises(ValueError, match="attention_mask: expected shape"):
        function(*args, randn(2, 1, 5, 6), scaling=None)


@pytest.mark.parametrize(("family", "factory"), [("mistral", FACTORIES[0]), ("gemma3_text", FACTORIES[1])])
@pytest.mark.parametrize(
    ("slot", "padding", "static"), [("sdpa", 2, False), ("sdpa", 0, True), ("sdpa", 2, True), ("mine", 0, False)]
)
def test_a_model_gives_its_eager_logits(family, factory, slot, padding, static, monkeypatch):
    """A prompt, three more tokens and then one, past the window. transformers builds no masks for a name of ours."""
    stock = models.tiny_model(family)
    swapped = copy.deepcopy(stock)
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, slot, getattr(ops, factory)("pytorch"))
    swapped.set_attn_implementation(slot)
    ids, kept = models.tokens(2, 7), torch.ones((2, 7), dtype=torch.long, device=DEVICE)
    kept[0, :padding] = 0

    def logits(model):
        config = model.config
        cache = transformers.StaticCache(config, 12) if static else transformers.DynamicCache(config=config)
        steps = [
            model(ids[:, start:stop], attention_mask=kept[:, :stop], **{models.CACHE: cache}).logits
            for start, stop in ((0, 3), (3, 6), (6, 7))
        ]
        return torch.cat(steps, 1)[kept.bool()]

    with tilegym.record_calls() as calls:
        models.assert_same(logits(swapped), logits(stock))
    assert calls == {("attention", "pytorch"): 6}


@each_backend
@pytest.mark.parametrize("factory", FACTORIES[:2])
def test_a_window_in_a_cache_with_room_to_spare(backend, factory):
    (q, k, v), i, j = operands(5, 32), torch.arange(5, device=DEVICE)[:, None], torch.arange(32, device=DEVICE)
    mask = ((j <= i) & (j > i - 4))[None, None]
    out, _ = getattr(ops, factory)(backend)(None, q, k, v, mask, sliding_window=4)
    assert_same(out.transpose(1, 2), by_loop(q, k, v, lambda b, h, i, j: 0 <= i - j < 4))
