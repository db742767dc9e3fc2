import math

import pytest
import torch

from tests.helpers import (
    DEVICE,
    check_gradients,
    each_backend,
    each_dtype,
    on_each_language,
    randn,
    tensor,
    trainable,
    under_test,
)
from tests.ops import test_attention as forward
from tests.ops.test_attention import each_combination, option_values
from tilegym import ops
from tilegym.kernels.shared import attention_backward
from tilegym.testing import assert_close
from tilegym.testing.accuracy import gradients_of

pytestmark = pytest.mark.usefixtures("training")

served_by_cuda = pytest.mark.served_by_cuda


def narrowest():
    return 64 if under_test() == "cuda" else 32


def qkv(queries, keys, **sizes):
    return forward.qkv(queries, keys, **{"features": narrowest(), **sizes})


def also_on_cuda(*values):
    return pytest.param(*values, marks=served_by_cuda)


@served_by_cuda
@pytest.mark.parametrize(("causal", "dtype"), [(False, torch.bfloat16), (True, torch.float16)], ids=str)
def test_plain_attention_with_its_lse(causal, dtype):
    operands = trainable(*qkv(70, 150, batch=1, dtype=dtype))
    check_gradients(ops.attention, *operands, causal=causal, scale=0.2, return_lse=True)


@each_combination
@served_by_cuda(names=[(), ("causal",), ("scale",)])
def test_options(names):
    values = option_values(150, 330)
    values["sinks"].requires_grad_()
    operands = trainable(*qkv(150, 330))
    check_gradients(ops.attention, *operands, **{name: values[name] for name in names}, return_lse=True)


@each_dtype
def test_dtypes(dtype):
    check_gradients(ops.attention, *trainable(*qkv(100, 100, batch=1, dtype=dtype)), causal=True, softcap=20.0)


@pytest.mark.parametrize(
    ("features", "value_features"), [*(also_on_cuda(n, n) for n in (72, 80, 96, 256)), (136, 160), (192, 128)]
)
def test_head_dims(features, value_features):
    operands = qkv(160, 160, batch=1, features=features, value_features=value_features)
    check_gradients(ops.attention, *trainable(*operands), causal=True)


@on_each_language
def test_wider_heads_are_declined():
    limit = {"cutile": 512, "triton": 256}[under_test()]
    with pytest.raises(NotImplementedError, match=f"up to {limit}"):
        ops.attention(*trainable(*qkv(4, 4, features=limit + 8)), backend=under_test())


@on_each_language
@pytest.mark.parametrize("splits", [1, 2, 6])
def test_a_kv_heads_query_heads_may_be_shared_out(splits, monkeypatch):
    monkeypatch.setattr(attention_backward, "_share_heads", lambda *_: splits)
    q, k, v = trainable(*(randn(2, 140, heads, 32).transpose(1, 2) for heads in (12, 2, 2)))
    gradients = check_gradients(ops.attention, q, k, v, causal=True)
    assert all(gradient.transpose(1, 2).is_contiguous() for gradient in gradients)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "window": 200},
        {"window": 170},
        {"causal": True, "window": 70, "q_offset": -30},
        also_on_cuda({"causal": True, "q_offset": 300}),
        {"causal": True, "scale": -0.4},
    ],
    ids=str,
)
def test_full_and_partial_tiles(options):
    check_gradients(ops.attention, *trainable(*qkv(450, 450, batch=1, heads=1, kv_heads=1)), **options)


@pytest.mark.parametrize("causal", [False, True])
def test_packed_documents(causal):
    ids = torch.bucketize(torch.arange(600, device=DEVICE), tensor([5, 290, 291, 384]), right=True)
    operands = trainable(*qkv(600, 600, heads=1, kv_heads=1))
    check_gradients(ops.attention, *operands, causal=causal, segment_ids=torch.stack((ids, ids.flip(0))))


@each_backend
@pytest.mark.parametrize("options", [also_on_cuda({"causal": True}), {"kv_lens": [0, 2]}], ids=str)
def test_rows_that_see_no_key_have_no_gradient(options, backend):
    options = {name: value if name == "causal" else tensor(value) for name, value in options.items()}
    incoming = (randn(2, 4, 5, narrowest()), randn(2, 4, 5, dtype=torch.float32))
    gradients = gradients_of(
        ops.attention, incoming, *trainable(*qkv(5, 2)), **options, return_lse=True, backend=backend
    )
    assert not gradients[0][0, :, :3].any()
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


def test_with_no_keys_the_lse_is_the_sink():
    sinks = trainable(randn(4))[0]
    check_gradients(ops.attention, *trainable(*qkv(5, 0)), sinks=sinks, return_lse=True)


def test_junk_beyond_kv_lens():
    (q, k, v), lengths, incoming = qkv(70, 200), tensor([1, 137]), (randn(2, 4, 70, narrowest()),)
    beyond = (torch.arange(200, device=DEVICE) >= lengths[:, None])[:, None, :, None]
    clean, dirty = (trainable(q, k.masked_fill(beyond, junk), v.masked_fill(beyond, junk)) for junk in (0, math.nan))
    check_gradients(ops.attention, *clean, kv_lens=lengths)
    both = [gradients_of(ops.attention, incoming, *x, kv_lens=lengths, backend=under_test()) for x in (clean, dirty)]
    assert all(map(torch.equal, *both))


def test_a_bias_that_swamps_every_score_spreads_the_gradient_evenly():
    (q, k, v), incoming = qkv(20, 150, heads=2), randn(2, 2, 20, narrowest())
    (gradient,) = gradients_of(
        ops.attention, (incoming,), q, k, *trainable(v), bias=tensor(-1e12), backend=under_test()
    )
    assert_close(gradient, incoming.double().sum(2, keepdim=True).expand(v.shape) / 150)


@pytest.mark.gpu
def test_memory_grows_linearly_when_packed():
    operands = trainable(*qkv(32768, 32768, heads=8))
    ids, incoming = torch.arange(32768, device=DEVICE).expand(2, -1) // 1000, (torch.randn_like(operands[0]),)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients_of(ops.attention, incoming, *operands, causal=True, segment_ids=ids, backend=under_test())
    assert torch.cuda.max_memory_allocated() - before < 4 * operands[0].nbytes
