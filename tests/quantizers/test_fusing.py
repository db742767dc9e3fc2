"""Gate and up of a quantised MLP share a product, unless something else wants to see them called."""

import pytest
import torch

import tilegym
from tests.quantizers.checkpoints import dense_twin, load
from tests.transformers.models import assert_same, tokens


def run(model, ids):
    with torch.no_grad(), tilegym.record_calls() as calls:
        return model(ids).logits, {op for op, _ in calls}


@pytest.mark.parametrize("name", ["nf4-double", "w4a16-asymmetric", "fp8-dynamic", "torchao-int8"])
def test_gate_and_up_are_fused_until_one_is_watched(name, reference):
    model, ids = load(name), tokens(2, 6)
    twin = dense_twin(model)
    logits, called = run(tilegym.patch(model), ids)
    assert_same(logits, twin(ids).logits)
    assert "gated_activation" not in called

    for each in (twin, model):
        each.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, args, out: -out)
    logits, called = run(model, ids)
    assert_same(logits, twin(ids).logits)
    assert "gated_activation" in called
