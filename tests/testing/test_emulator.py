"""The emulator and the comparison functions catch the faults that they are there for."""

import math
import os
import subprocess
import sys

import cuda.tile as ct
import pytest
import torch

from tilegym import ops, testing


@ct.kernel
def sum_of_tile(x, out, index):
    ct.store(out, (0,), ct.sum(ct.load(x, (index,), (4,)), keepdims=True))


def run(size, index):
    out = torch.zeros(1)
    testing.emulate_launch((1,), sum_of_tile, (torch.ones(size), out, index))
    return out.item()


def test_undetermined_padding_is_nan():
    assert run(8, 1) == 4
    assert math.isnan(run(7, 1))


def test_a_tile_wholly_out_of_bounds_raises():
    with pytest.raises(testing.EmulationError, match="wholly outside"):
        run(8, 2)


def test_fresh_outputs_are_nan_and_emulation_ends_with_its_block():
    args = (torch.ones(2, 64), (64,), torch.ones(64), 1e-6)
    with testing.emulate():
        assert torch.empty(4).isnan().all()
        ops.rms_norm(*args, backend="cutile")
    with pytest.raises(NotImplementedError):
        ops.rms_norm(*args, backend="cutile")


def test_triton_is_emulated_where_its_own_interpreter_is_switched_on():
    program = """
import torch, triton.language as tl
from tilegym import ops, testing
language = dict(vars(tl.core))
x, weight = torch.randn(2, 32, 32, dtype=torch.bfloat16)
with testing.emulate("triton"):
    testing.assert_gradients_match_reference(ops.softmax, x.clone().requires_grad_(), backend="triton")
    testing.assert_matches_reference(ops.linear, x, weight, activation="silu", backend="triton")
assert vars(tl.core) == language
if torch.cuda.is_available():
    testing.assert_matches_reference(ops.softmax, x.cuda(), backend="auto")
from tilegym.kernels.triton.registration import _gpu_problem
assert "TRITON_INTERPRET" in _gpu_problem(0)
"""
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.parametrize("spoil", [torch.zeros_like, lambda x: x * 1.02, lambda x: x.where(x < x.max(), math.nan)])
def test_a_wrong_result_fails_however_small_its_values(spoil):
    exact = torch.randn(4, 100_000, dtype=torch.float64).softmax(-1)
    testing.assert_close(exact.bfloat16(), exact)
    with pytest.raises(AssertionError, match="relative error"):
        testing.assert_close(spoil(exact.bfloat16()), exact, pytorch=exact.bfloat16())


def test_a_changed_argument_fails():
    with pytest.raises(AssertionError, match="argument was changed"):
        testing.assert_matches_reference(lambda x, backend: x.mul_(2), torch.ones(3), backend="mine")
