import math

import pytest
import torch

from tests.calls.delta_rule import delta_inputs, delta_state
from tests.helpers import check_gradients, cutile_only, each_dtype, randn, tensor, trainable
from tilegym import ops
from tilegym.testing import assert_close
from tilegym.testing.accuracy import gradients_of

pytestmark = [pytest.mark.usefixtures("training"), cutile_only]

CHUNK = ops.chunk_gated_delta_rule
AS_IN_MODELS = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


def check_all(*inputs, **options):
    """The gradients of q, k, v, g, beta and a random initial state."""
    *inputs, state = trainable(*inputs, delta_state(*inputs[1:3]))
    return check_gradients(CHUNK, *inputs, initial_state=state, **AS_IN_MODELS | options)


@each_dtype
@pytest.mark.parametrize(("tokens", "heads"), [(2, (2, 6)), (129, (1, 2))], ids=str)
def test_ragged_sizes_and_grouped_heads(tokens, heads, dtype):
    check_all(*delta_inputs(tokens, batch=1 + (tokens < 9), heads=heads, features=20, width=72, dtype=dtype))


@pytest.mark.parametrize("features", [1, 128, 256])
def test_without_a_norm_or_a_state(features):
    def result_alone(*inputs, backend):
        return CHUNK(*inputs, backend=backend)[0]

    q, k, *rest = delta_inputs(70, heads=(2, 2), features=features)
    check_gradients(result_alone, *trainable(q, k.clamp(-1, 1), *rest))


def test_of_the_final_state_alone():
    def state_alone(*inputs, backend):
        return CHUNK(*inputs, **AS_IN_MODELS, backend=backend)[1]

    q, *rest = delta_inputs(40, dtype=torch.float32)
    check_gradients(state_alone, q, *trainable(*rest))


def test_whole_heads_when_there_are_many():
    check_all(*delta_inputs(3, heads=(1, 67), features=16, width=80))


@each_dtype
@pytest.mark.parametrize(("log_decay", "every"), [(-20.0, 1), (-20.0, 23), (-1e4, 23), (-math.inf, 23)])
def test_strong_decays(log_decay, every, dtype):
    q, k, v, g, beta = delta_inputs(70, heads=(1, 3), width=16, dtype=dtype)
    g[:, 1::every] = log_decay
    assert all(x.isfinite().all() for x in check_all(q, k, v, g, beta))


def test_a_strong_decays_own_gradient_is_not_lost_in_rounding():
    q, k, v, g, beta = delta_inputs(70)
    assert 0 < check_all(q, k, v, g - 20, beta)[3].abs().max() < 1e-6


@each_dtype
def test_beta_has_a_gradient_where_it_is_zero(dtype):
    q, k, v, g, beta = delta_inputs(70, heads=(1, 1), dtype=dtype)
    beta[:, ::3] = 0
    assert check_all(q, k, v, g, beta)[4][:, ::3].all()


@each_dtype
@pytest.mark.parametrize("spread", [0.1, 0.5])
def test_keys_that_are_nearly_alike(spread, dtype):
    q, k, v, g, beta = delta_inputs(128, heads=(1, 3), features=64, width=16, dtype=dtype)
    check_all(q, k[:, :1] + spread * k, v, 0 * g, torch.ones_like(beta))


@pytest.mark.parametrize("size", [1e-2, 1e3])
def test_fp16_keys_of_any_size_are_normalised(size):
    q, k, v, g, beta = delta_inputs(70, heads=(1, 1), dtype=torch.float16)
    k[:, ::2] *= size
    check_all(q * 1e3, k, v * 10, g, beta)


# Documents start at a chunk's first and last token, and one is a single token. A number may come again.
LENGTHS = ((5, 1, 57, 1, 6), (64, 6))
NUMBERS = [[number % 2 for number, length in enumerate(row) for _ in range(length)] for row in LENGTHS]


@each_dtype
def test_packed_documents(dtype):
    seq_idx = tensor(NUMBERS, torch.int32)
    of_decays = check_all(*delta_inputs(70, batch=2, heads=(1, 1), width=16, dtype=dtype), seq_idx=seq_idx)[3]
    assert not of_decays[:, 1:][seq_idx.diff() != 0].any()


@pytest.mark.parametrize("backend", ["cutile", "pytorch"])
def test_each_document_is_as_if_alone(backend):
    """The first goes on from the initial state, and the last gives the final one."""
    inputs = delta_inputs(70, heads=(1, 1), width=16, dtype=torch.float32)
    inputs = trainable(*inputs, delta_state(*inputs[1:3]))

    def packed(*x):
        return CHUNK(*x[:5], initial_state=x[5], **AS_IN_MODELS, seq_idx=tensor(NUMBERS[:1]), backend=backend)

    def alone(*x):
        documents = zip(*(each.split(LENGTHS[0], 1) for each in x[:5]), [x[5], *[None] * 4], strict=True)
        results = [CHUNK(*each[:5], initial_state=each[5], **AS_IN_MODELS, backend="pytorch") for each in documents]
        return torch.cat([out for out, _ in results], 1), results[-1][1]

    incoming = (torch.randn_like(inputs[2]), torch.randn_like(inputs[5]))
    actual, expected = ((*run(*inputs), *gradients_of(run, incoming, *inputs)) for run in (packed, alone))
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


def test_a_first_number_other_than_0_clears_the_initial_state():
    assert not check_all(*delta_inputs(9, dtype=torch.float32), seq_idx=tensor([[3] * 9]))[5].any()


def test_no_tokens_hand_the_states_gradient_on():
    inputs = delta_inputs(0)
    (state,), incoming = trainable(delta_state(*inputs[1:3])), randn(1, 2, 24, 40, dtype=torch.float32)
    final = CHUNK(*inputs, initial_state=state, output_final_state=True, backend="cutile")[1]
    assert torch.equal(torch.autograd.grad(final, state, incoming)[0], incoming)
