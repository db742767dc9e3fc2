import functools
import itertools
import math

import pytest
import torch

import tilegym
from tests.calls.delta_rule import delta_inputs, delta_state
from tests.helpers import assert_identical, check, cutile_only, each_backend, each_dtype, off_by_one, randn, tensor
from tilegym import ops
from tilegym.testing import assert_close
from tilegym.testing.accuracy import gradients_of

pytestmark = [pytest.mark.usefixtures("kernels"), cutile_only]

CHUNK, RECURRENT = ops.chunk_gated_delta_rule, ops.recurrent_gated_delta_rule
each_rule = pytest.mark.parametrize("op", [CHUNK, RECURRENT], ids=["chunk", "recurrent"])
AS_IN_MODELS = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


def by_loop(q, k, v, g, beta, state):
    out, final = torch.empty_like(v), torch.empty_like(state)
    q, k = (x / (x.square().sum(3, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    for row, head in itertools.product(*map(range, state.shape[:2])):
        s, shared = state[row, head], head // (v.shape[2] // k.shape[2])
        for t in range(v.shape[1]):
            s, key = s * g[row, t, head].exp(), k[row, t, shared]
            s = s + torch.outer(key, beta[row, t, head] * (v[row, t, head] - key @ s))
            out[row, t, head] = q[row, t, shared] @ s / math.sqrt(q.shape[3])
        final[row, head] = s
    return out, final


@each_rule
@each_backend
def test_a_key_that_comes_again_replaces_its_value(op, backend):
    k, v = tensor([1.0, 0.0, 0.0, 0.0]).expand(1, 3, 1, 4), tensor([8.0, 6.0, 20.0]).view(1, 3, 1, 1)
    g, beta = tensor([0.0, 0.0, -math.log(3)]).view(1, 3, 1), tensor([1.0, 1.0, 0.5]).view(1, 3, 1)
    out, state = op(k, k, v, g, beta, backend=backend)
    assert_close(out.flatten(), tensor([4.0, 3.0, 5.5]))
    assert state is None


@pytest.mark.parametrize("op", [RECURRENT, CHUNK, functools.partial(CHUNK, chunk_size=3)])
def test_the_references_and_their_gradients_follow_the_loop(op):
    inputs = delta_inputs(8, batch=2, heads=(2, 4), features=5, width=3)
    inputs = [x.double().requires_grad_() for x in (*inputs, delta_state(*inputs[1:3]))]

    def ours(*x):
        return op(*x[:5], initial_state=x[5], **AS_IN_MODELS)

    incoming = (torch.randn_like(inputs[2]), torch.randn_like(inputs[5]))
    torch.testing.assert_close(ours(*inputs), by_loop(*inputs))
    torch.testing.assert_close(gradients_of(ours, incoming, *inputs), gradients_of(by_loop, incoming, *inputs))


@each_dtype
@pytest.mark.parametrize(("op", "tokens"), [(CHUNK, 1), (CHUNK, 129), (RECURRENT, 1), (RECURRENT, 3)])
def test_ragged_sizes(op, tokens, dtype):
    inputs = delta_inputs(tokens, heads=(2, 6) if tokens < 9 else (1, 2), features=20, width=72, dtype=dtype)
    check(op, *inputs, initial_state=delta_state(*inputs[1:3]), **AS_IN_MODELS)


@pytest.mark.parametrize(("op", "tokens"), [(CHUNK, 70), (RECURRENT, 2)])
@pytest.mark.parametrize("features", [1, 128, 256])
def test_without_a_norm_or_a_state(op, tokens, features):
    q, k, *rest = delta_inputs(tokens, features=features)
    check(op, q, k.clamp(-1, 1), *rest, output_final_state=True)


def test_whole_heads_when_there_are_many():
    check(CHUNK, *delta_inputs(3, heads=(1, 67), features=16, width=80), **AS_IN_MODELS)


@each_rule
def test_views_of_one_projection_and_strided_rest(op):
    q, k, v = (x.unflatten(2, (2, 16)) for x in off_by_one(randn(2, 5, 96)).chunk(3, 2))
    g, beta = randn(2, 5, 2, 2).sigmoid().unbind(3)
    check(op, q, k, v.mT.contiguous().mT, -g, beta, initial_state=randn(2, 2, 16, 16).mT, **AS_IN_MODELS)


@each_dtype
@pytest.mark.parametrize("log_decay", [-20.0, -1e4, -math.inf])
@pytest.mark.parametrize("every", [1, 23])
def test_strong_decays(every, log_decay, dtype):
    """Between them the decays are mild, which a difference of running sums would lose."""
    q, k, v, g, beta = delta_inputs(70, heads=(1, 1), width=16, dtype=dtype)
    g[:, 1::every] = log_decay
    out, state = check(CHUNK, q, k, v, g, beta, initial_state=delta_state(k, v), **AS_IN_MODELS)
    assert out.isfinite().all()
    assert state.isfinite().all()


def test_strong_decays_have_finite_gradients():
    q, k, v, g, beta = delta_inputs(70)
    inputs = [x.requires_grad_() for x in (q, k, v, g - 20, beta)]
    incoming = (torch.randn_like(v), delta_state(k, v))
    assert all(x.isfinite().all() and x.any() for x in gradients_of(CHUNK, incoming, *inputs, **AS_IN_MODELS))


@each_dtype
@pytest.mark.parametrize("spread", [0.0, 0.1, 0.5])
def test_keys_that_are_nearly_alike(spread, dtype):
    """With no decay and beta at 1, the powers of a chunk's overlaps reach 10^18, though its inverse is small."""
    q, k, v, g, beta = delta_inputs(128, heads=(1, 1), features=64, width=16, dtype=dtype)
    check(CHUNK, q, k[:, :1] + spread * k, v, 0 * g, torch.ones_like(beta), **AS_IN_MODELS)


@pytest.mark.parametrize("size", [0.0, 1e-3, 1e3])
def test_fp16_keys_of_any_size_are_normalised(size):
    q, k, v, g, beta = delta_inputs(70, heads=(1, 1), dtype=torch.float16)
    k[:, ::2] *= size
    check(CHUNK, q * 1e3, k, v * 300, g, beta, **AS_IN_MODELS)


@each_rule
@each_backend
def test_no_tokens_give_a_copy_of_the_state(op, backend):
    inputs = delta_inputs(0)
    initial = delta_state(*inputs[1:3])
    out, state = op(*inputs, initial_state=initial, output_final_state=True, backend=backend)
    assert out.shape == inputs[2].shape
    assert_identical(state, initial)
    assert state.data_ptr() != initial.data_ptr()
    assert not op(*inputs, output_final_state=True, backend=backend)[1].any()


@each_rule
def test_nan_in_a_decay_shows(op):
    q, k, v, g, beta = delta_inputs(4)
    g[0, 2, 1] = math.nan
    out, _ = op(q, k, v, g, beta, backend="cutile")
    assert out[0, 2:, 1].isnan().all()
    assert out[0, :, 0].isfinite().all()


@each_rule
def test_autocast_leaves_the_state_in_fp32(op):
    inputs = delta_inputs(3, dtype=torch.float32)
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        results = op(*inputs, **AS_IN_MODELS, backend="pytorch")
    assert_identical(results, op(*(x.bfloat16() for x in inputs[:3]), *inputs[3:], **AS_IN_MODELS, backend="pytorch"))


@each_rule
def test_wider_keys_go_to_the_reference(op):
    assert tilegym.explain(op, *delta_inputs(2, features=264)).backend == "pytorch"


def test_bad_input():
    with pytest.raises(ValueError, match="value: expected a multiple of the query's 2 heads"):
        CHUNK(*delta_inputs(2, heads=(2, 3)))
    with pytest.raises(ValueError, match="chunk_size: "):
        CHUNK(*delta_inputs(2), 0)
    with pytest.raises(ValueError, match=r"seq_idx: expected shape \[1, 2\]"):
        CHUNK(*delta_inputs(2), seq_idx=tensor([0, 1]))
    with pytest.raises(TypeError, match="seq_idx: expected None"):
        RECURRENT(*delta_inputs(2), seq_idx=tensor([[0, 1]]))
    with pytest.raises(TypeError, match="cu_seqlens"):
        RECURRENT(*delta_inputs(2), persistent=True, cu_seqlens=torch.tensor([0, 1, 2]))
