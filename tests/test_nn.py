import copy

import pytest
import torch
import torch.nn.functional as F

import tilegym
from tests.helpers import DEVICE, randn
from tests.transformers.models import assert_same, on_kernels_alone
from tilegym import nn

pytestmark = pytest.mark.usefixtures("training")


class Model(torch.nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.embedding = torch.nn.Embedding(50, 32)
        self.first, self.last = nn.RMSNorm(32), nn.RMSNorm(32, 1e-5, offset=1)
        self.mlp = nn.GatedMLP(32, 48, activation="gelu", bias=bias)
        self.loss = nn.FusedLinearCrossEntropyLoss(ignore_index=3, reduction="sum", softcap=5.0, label_smoothing=0.1)

    def forward(self, ids, target):
        x = self.embedding(ids)
        normed, _ = self.last(self.mlp(self.first(x)), x)
        return self.loss(normed, self.embedding.weight, target)

    def by_hand(self, ids, target):
        x, mlp = self.embedding(ids), self.mlp
        normed = F.rms_norm(x, (32,), self.first.weight, 1e-6)
        x = x + mlp.down_proj(F.gelu(mlp.gate_proj(normed)) * mlp.up_proj(normed))
        logits = 5 * torch.tanh(F.rms_norm(x, (32,), 1 + self.last.weight, 1e-5) @ self.embedding.weight.T / 5)
        return F.cross_entropy(logits, target, ignore_index=3, reduction="sum", label_smoothing=0.1)


@pytest.mark.parametrize("bias", [False, True])
def test_a_model_of_ones_own_trains_as_in_plain_torch(bias):
    model, batch = Model(bias).to(DEVICE), torch.randint(6, (2, 20), device=DEVICE)
    twin = copy.deepcopy(model)
    with on_kernels_alone() as calls:
        loss = model(*batch)
    assert ("gated_activation" if bias else "gated_linear", "cutile") in calls
    torch.autograd.backward((loss, expected := twin.by_hand(*batch)))
    assert_same(loss, expected)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_new_norm_has_a_gain_of_1(offset):
    x = randn(3, 4, 8, dtype=torch.float32)
    assert_same(tilegym.nn.RMSNorm((4, 8), offset=offset, device=DEVICE)(x), F.rms_norm(x, (4, 8), eps=1e-6))


@pytest.mark.parametrize("shape", [(8,), (4, 8)])
def test_a_branch_under_autocast_joins_an_fp32_stream(shape):
    branch, stream = randn(3, 4, 8), randn(3, 4, 8, dtype=torch.float32)
    normed, total = nn.RMSNorm(shape, device=DEVICE)(branch, stream)
    assert torch.equal(total, branch + stream)
    assert_same(normed, F.rms_norm(total, shape, eps=1e-6))


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="activation: expected"):
        nn.GatedMLP(4, 8, activation="relu")
    with pytest.raises(ValueError, match="eps: expected"):
        nn.RMSNorm(4, -1)
