"""The mixers' steps as an engine runs them: starting early, in a CUDA graph, and on pools past 2^31 elements."""

import pytest
import torch

from tests.calls import call_of
from tests.helpers import capturing, cutile_only, randn
from tilegym.backend.launching import chained
from tilegym.testing.accuracy import relative_error

pytestmark = [pytest.mark.usefixtures("kernels"), cutile_only]

# Which argument is the pool, and which ones index its first axis.
POOLS = {"causal_conv1d_step": (1, 2, 3), "gated_delta_rule_step": (6, 7, 8), "latent_attention_step": (2, 3)}
each_step = pytest.mark.parametrize("name", POOLS)


@pytest.mark.gpu
@each_step
def test_a_replay_reads_new_inputs_and_indices(name):
    (op, args, options), (pool, *indices) = call_of(name, 6), POOLS[name]
    token = args[0].clone()
    with chained():
        op(*args, **options, backend="cutile")
        with capturing() as graph:
            args[0].copy_(token)
            captured = op(*args, **options, backend="cutile")
    for step in range(5):
        token.copy_(randn(*token.shape))
        for index in indices:
            args[index].copy_(args[index].roll(1, 0))
        if name == "latent_attention_step":
            args[4].fill_(step * 11)
        twins = [token, *args[1:pool], args[pool].clone(), *args[pool + 1 :]]
        expected = op(*twins, **options, backend="pytorch")
        graph.replay()
        assert relative_error(captured, expected) < 0.01
        assert relative_error(args[pool], twins[pool]) < 0.001


@pytest.mark.large
@each_step
def test_the_end_of_a_huge_pool(name):
    (op, args, options), (pool, *indices) = call_of(name, 6), POOLS[name]
    huge, before = list(args), 2**31 // args[pool][0].numel() + 1
    huge[pool] = args[pool].new_empty((before + len(args[pool]), *args[pool].shape[1:]))
    huge[pool][before:] = args[pool]
    for index in indices:
        huge[index] = torch.where(args[index] < 0, -1, args[index] + before)
    assert relative_error(op(*huge, **options, backend="cutile"), op(*args, **options, backend="cutile")) < 0.01
    assert relative_error(huge[pool][before:], args[pool]) < 0.001
