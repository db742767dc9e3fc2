"""Each spelling of attention against a loop that states its convention."""

import pytest
import torch

from tests.compat.loops import assert_same, by_loop, operands
from tests.helpers import DEVICE, each_backend, randn, tensor, trainable
from tilegym import ops, testing

pytestmark = pytest.mark.usefixtures("kernels")

each_causality = pytest.mark.parametrize("causal", [True, False])


@each_backend
@each_causality
@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 7), (7, 3)])
def test_fmha_lines_up_the_last_query_and_key(backend, causal, queries, keys):
    q, k, v = operands(queries, keys)
    expected = by_loop(q, k, v, lambda b, h, i, j: not causal or j <= i + keys - queries, scale=0.2)
    assert_same(ops.fmha(q, k, v, 0.2, causal, backend=backend), expected)
    assert_same(ops.fmha_interface(q, k, v, causal, 0.2, backend), expected)


@each_backend
def test_fmha_keeps_float8(backend):
    q, k, v = operands(5, 7, torch.float8_e5m2)
    out, expected = ops.fmha(q, k, v, backend=backend), by_loop(q, k, v, lambda b, h, i, j: j <= i + 2)
    assert out.dtype == q.dtype
    testing.assert_close(out, expected, pytorch=expected.to(q.dtype))


@each_backend
@pytest.mark.parametrize("scale", [None, 0.2])
def test_fmha_decode_sees_every_key(backend, scale):
    q, k, v = operands(1, 7)
    assert_same(ops.fmha_decode(q, k, v, scale, backend=backend), by_loop(q, k, v, lambda *_: True, scale=scale))


@each_backend
@each_causality
@pytest.mark.parametrize(("q_lens", "kv_lens"), [([2, 5], [6, 3]), (None, [6, 3]), ([2, 5], None)])
def test_fmha_varlen_lines_up_the_real_ends(backend, causal, q_lens, kv_lens):
    q, k, v = operands(5, 7)
    lengths = [None if x is None else tensor(x) for x in (q_lens, kv_lens)]
    q_lens, kv_lens = q_lens or [5, 5], kv_lens or [7, 7]
    for b in range(2):
        q[b, :, q_lens[b] :] = k[b, :, kv_lens[b] :] = v[b, :, kv_lens[b] :] = torch.nan
    expected = by_loop(q, k, v, lambda b, h, i, j: j < kv_lens[b] and (not causal or j <= i + kv_lens[b] - q_lens[b]))
    out = ops.fmha_varlen(q, k, v, None, causal, *lengths, backend=backend)
    for b in range(2):
        assert_same(out[b, :, : q_lens[b]], expected[b, :, : q_lens[b]])


@each_backend
@pytest.mark.parametrize(
    ("bias_type", "causal", "window", "masked", "layout", "cap"),
    [
        (None, True, 2, False, "nsbd", None),
        ("none", False, 0, True, "bnsd", 1.5),
        ("vector", False, 1, True, "nsbd", None),
        ("matrix", True, 0, True, "bnsd", 1.5),
        ("alibi", False, 3, True, "nsbd", None),
    ],
)
def test_fmha_variant(backend, bias_type, causal, window, masked, layout, cap):
    (q, k, _), v = operands(5, 7), randn(2, 2, 7, 12, dtype=torch.float32)
    q_lens, kv_lens = [3, 5], [7, 6]
    shape = {"vector": (2, 4, 1, 7), "matrix": (2, 4, 5, 7), "alibi": (4,)}.get(bias_type)
    bias = shape and randn(*shape, dtype=torch.float32)
    mask = (randn(2, 4, 5, 7) > 0.8).int() * 3 if masked else None

    def distance(b, i, j):
        return i + kv_lens[b] - q_lens[b] - j

    def sees(b, h, i, j):
        in_reach = (not causal or distance(b, i, j) >= 0) and (not window or abs(distance(b, i, j)) <= window)
        return j < kv_lens[b] and in_reach and not (masked and mask[b, h, i, j])

    def added(b, h, i, j):
        if bias_type == "alibi":
            return -bias[h] * abs(distance(b, i, j))
        return 0 if bias is None else bias[b, h, i if bias_type == "matrix" else 0, j]

    expected = by_loop(q, k, v, sees, cap=cap, added=added)
    if layout == "nsbd":
        q, k, v = (torch.einsum("bnsd->nsbd", x).contiguous() for x in (q, k, v))
    options = (tensor(q_lens), tensor(kv_lens), bias_type, bias, 0.0, 1234, window, mask, layout)
    out = ops.fmha_variant(q, k, v, None, causal, *options, soft_cap=cap, backend=backend)
    assert out.is_contiguous()
    for b in range(2):
        assert_same(torch.einsum(f"{layout}->bnsd", out)[b, :, : q_lens[b]], expected[b, :, : q_lens[b]])


@each_backend
@each_causality
@pytest.mark.parametrize(("queries", "keys", "window"), [(7, 7, 3), (3, 7, 1), (7, 3, 0), (5, 5, -1)])
def test_swa_attention_has_a_window_on_the_left_alone(backend, causal, queries, keys, window):
    q, k, v = operands(queries, keys)
    size = window if window > 0 else keys
    expected = by_loop(q, k, v, lambda b, h, i, j: j > i - size and (not causal or j <= i), scale=0.2)
    assert_same(ops.swa_attention(q, k, v, window, 0.2, causal, backend=backend), expected)


@each_backend
@each_causality
@pytest.mark.parametrize(("queries", "window", "cap"), [(7, 2, 1.5), (3, 0, None), (1, 0, 1.5), (1, 2, None)])
def test_gemma_attention_lines_up_the_first_query_and_key(backend, causal, queries, window, cap):
    q, k, v = operands(queries, 7)

    def sees(b, h, i, j):
        return (not causal or queries == 1 or j <= i) and (not window or abs(i - j) <= window)

    out = ops.gemma_attention(q, k, v, 0.2, window, cap, causal, backend=backend)
    assert_same(out, by_loop(q, k, v, sees, scale=0.2, cap=cap))


@each_backend
@pytest.mark.parametrize(("keyword", "window"), [("scaling", 2), ("sm_scale", 0)])
def test_gemma_attention_decode_sees_one_key_more_than_its_window(backend, keyword, window):
    q, k, v = operands(1, 7)
    out = ops.gemma_attention_decode(q, k, v, window_size=window, soft_cap=1.5, backend=backend, **{keyword: 0.2})
    assert_same(out, by_loop(q, k, v, lambda b, h, i, j: not window or j >= 6 - window, scale=0.2, cap=1.5))


@each_backend
@pytest.mark.parametrize("as_start", [int, lambda start: tensor([start], torch.int32)], ids=["int", "tensor"])
@pytest.mark.parametrize(("queries", "start", "window"), [(5, 0, None), (3, 3, 2), (1, 6, 3), (1, 4, 0)])
def test_attention_sink(backend, as_start, queries, start, window):
    (q, k, v), sinks = operands(queries, 7), randn(4, dtype=torch.float32)

    def expected(sinks):
        def sees(b, h, i, j):
            return j <= start + i and (not window or j >= start + i - window + 1)

        return by_loop(q, k, v, sees, scale=0.125, sinks=sinks).transpose(1, 2).reshape(2, queries, 32)

    grouped = q.transpose(1, 2).reshape(2, queries, 2, 2, 8), k.transpose(1, 2), v.transpose(1, 2)
    options = {"sliding_window": window, "start_q": as_start(start), "backend": backend}
    assert_same(ops.attention_sink(*grouped, sinks, **options), expected(sinks))
    assert_same(ops.attention_sink_interface(q, k, v, sinks, 0.125, **options), expected(sinks))
    for logits in (sinks, None) if queries == 1 else ():
        assert_same(ops.attention_sink_decode(*grouped, logits, **options), expected(logits))


@each_backend
@pytest.mark.parametrize("as_start", [int, lambda start: tensor([start], torch.int32)], ids=["int", "tensor"])
@pytest.mark.parametrize(("queries", "start"), [(3, 1), (1, 4), (2, -3), (3, 6)])
def test_attention_sink_reads_no_key_past_its_last_query(backend, as_start, queries, start):
    (q, k, v), sinks = operands(queries, 7), randn(4, dtype=torch.float32)
    expected = by_loop(q, k, v, lambda b, h, i, j: j <= start + i, sinks=sinks).transpose(1, 2).flatten(2)
    for cache in (k, v):
        cache[:, :, max(start + queries, 0) :] = torch.nan
    assert_same(ops.attention_sink_interface(q, k, v, sinks, start_q=as_start(start), backend=backend), expected)


def test_the_sink_interface_has_defaults_of_its_own():
    (q, k, v), sinks = operands(3, 5), randn(4, dtype=torch.float32)
    expected = by_loop(q, k, v, lambda b, h, i, j: j <= i, sinks=sinks)
    assert_same(ops.attention_sink_interface(q, k, v, sinks), expected.transpose(1, 2).flatten(2))


def test_gradients_flow():
    query, key, value, sinks = trainable(randn(2, 5, 2, 2, 8), randn(2, 7, 2, 8), randn(2, 7, 2, 8), randn(4))
    testing.assert_gradients_match_reference(ops.attention_sink, query, key, value, sinks, 0.3, 3, 2, backend="cutile")
    testing.assert_gradients_match_reference(
        ops.swa_attention, *trainable(*operands(5, 7, torch.bfloat16)), 2, is_causal=False, backend="cutile"
    )


def test_a_compiled_function_takes_them_whole():
    def function(q, k, v, lengths):
        first = ops.fmha_variant(q, k, v, q_lens=lengths, window_size=2, backend="cutile")
        return first + ops.fmha_interface(q, k, v, True, None, "cutile") + ops.gemma_attention(q, k, v, soft_cap=2.0)

    args = (*operands(5, 7), tensor([5, 4]))
    assert_same(torch.compile(function, fullgraph=True, backend="eager")(*args), function(*args))


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("fmha", {"causal": True}, TypeError, "unexpected keyword argument 'causal'"),
        ("fmha_interface", {"dropout": 0.1}, TypeError, "unexpected keyword argument 'dropout'"),
        ("fmha_decode", {"sm_scale": None}, ValueError, r"q: expected shape \[B, H, 1, D\]"),
        ("fmha_varlen", {"q_lens": [1, 2]}, TypeError, "q_lens: expected a tensor"),
        ("fmha_varlen", {"q_lens": torch.ones(3).int()}, ValueError, r"q_lens: expected shape \[2\]"),
        ("fmha_variant", {"dropout": 0.1}, NotImplementedError, "dropout"),
        ("fmha_variant", {"layout": "bsnd"}, ValueError, "layout: expected"),
        ("fmha_variant", {"bias_type": "scalar", "bias": torch.ones(4)}, ValueError, "bias_type: expected"),
        ("fmha_variant", {"bias_type": "matrix"}, ValueError, "bias_type: expected"),
        ("fmha_variant", {"bias": torch.ones(4)}, ValueError, "bias_type: expected"),
        ("fmha_variant", {"bias_type": "vector", "bias": torch.ones(2, 4, 7)}, ValueError, "bias: expected shape"),
        ("fmha_variant", {"random_mask": torch.ones(4, 5, 7)}, ValueError, "random_mask: expected shape"),
        ("swa_attention", {"window_size": 2.5}, TypeError, "window_size: expected an int"),
        ("gemma_attention_decode", {}, ValueError, r"q: expected shape \[B, H, 1, D\]"),
        ("attention_sink", {"sinks": None}, ValueError, "query: expected shape"),
    ],
)
def test_bad_input_is_named(name, options, error, message):
    options = {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in options.items()}
    with pytest.raises(error, match=message):
        getattr(ops, name)(*operands(5, 7), **options)


def test_two_different_scales_are_refused():
    with pytest.raises(TypeError, match="sm_scale: it is another name for scaling"):
        ops.gemma_attention_decode(*operands(1, 7), 0.2, sm_scale=0.3)


def test_an_error_names_the_argument_as_the_spelling_does():
    with pytest.raises(TypeError, match=r"^is_causal: "):
        ops.fmha(*operands(3, 3), is_causal=1)
    with pytest.raises(ValueError, match=r"^soft_cap: "):
        ops.gemma_attention(*operands(3, 3), soft_cap=0.0)
