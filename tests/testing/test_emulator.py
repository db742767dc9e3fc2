"""The emulator and the comparison functions catch the faults that they are there for."""

import math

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


@pytest.mark.parametrize("spoil", [torch.zeros_like, lambda x: x * 1.02, lambda x: x.where(x < x.max(), math.nan)])
def test_a_wrong_result_fails_however_small_its_values(spoil):
    exact = torch.randn(4, 100_000, dtype=torch.float64).softmax(-1)
    testing.assert_close(exact.bfloat16(), exact)
    with pytest.raises(AssertionError, match="relative error"):
        testing.assert_close(spoil(exact.bfloat16()), exact, pytorch=exact.bfloat16())


def test_a_changed_argument_fails():
    with pytest.raises(AssertionError, match="argument was changed"):
        testing.assert_matches_reference(lambda x, backend: x.mul_(2), torch.ones(3), backend="mine")
