"""Adapted projections on weights of any format."""

import pytest
import torch

from tests.helpers import DEVICE, cutile_only, randn
from tilegym.testing import relative_error
from tilegym.testing.emulator import H100, standing_in
from tilegym.testing.quantized import random_weight
from tilegym.weights import adapters
from tilegym.weights.adapters import LowRank, dora_gains
from tilegym.weights.dense import Dense
from tilegym.weights.norm import Norm
from tilegym.weights.projection import Projection, project_each, project_gated
from tilegym.weights.quantized import Quantized

N, K = 96, 256


def low_rank(rank=4):
    return LowRank(randn(rank, K, dtype=torch.float32, scale=0.1), randn(N, rank, dtype=torch.float32, scale=0.2), 0.5)


def quantized():
    return Quantized(random_weight("uint4", N, K, group=64, device=DEVICE), torch.bfloat16)


def merged(weight, adapter):
    return weight.dequantize().double() + adapter.scale * adapter.up.double() @ adapter.down.double()


def test_doras_gains_from_a_few_unpacked_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(adapters, "_UNPACKED_ELEMENTS", 40 * K)
    weight, adapter, magnitudes = quantized(), low_rank(), randn(N, dtype=torch.float32)
    expected = magnitudes / merged(weight, adapter).norm(dim=1)
    assert relative_error(dora_gains(weight, adapter, magnitudes), expected) < 1e-3


@pytest.mark.usefixtures("kernels")
@cutile_only
@pytest.mark.parametrize("rows", [1, 5, 520])
@pytest.mark.parametrize("up_weight", [quantized, lambda: Dense(randn(N, K, scale=0.1))], ids=["alike", "mixed"])
def test_a_gated_pair_on_a_quantized_base(rows, up_weight):
    x, norm = randn(rows, K), Norm(randn(K), 1e-6)
    pair = [Projection(weight, randn(N), (low_rank(),)) for weight in (quantized(), up_weight())]
    normed = Norm(norm.weight.double(), norm.eps)(x.double())
    gate, up = (normed @ merged(each.weight, *each.adapters).T + each.bias for each in pair)
    assert relative_error(project_gated(x, norm, *pair, "silu"), gate * gate.sigmoid() * up) < 0.01


def test_a_group_of_adapters_costs_two_launches():
    x, norm = torch.empty(1, K).bfloat16(), Norm(torch.empty(K).bfloat16(), 1e-6)
    plain = Projection(Dense(torch.empty(N, K).bfloat16()))
    adapted = plain._replace(adapters=tuple(LowRank(torch.empty(r, K), torch.empty(N, r), 1.0) for r in (16, 3)))
    for project in (
        lambda: project_each(x, norm, [adapted, plain, adapted]),
        lambda: project_gated(x, norm, adapted, plain, "silu"),
        lambda: adapted(x, residual=x.new_empty(1, N)),
    ):
        names = []
        with standing_in(H100, cutile=lambda _, kernel, __, names=names: names.append(kernel._pyfunc.__name__)):
            project()
        assert names == ["gemv", "lora_shrink_few_rows", "lora_expand_tiles"]
