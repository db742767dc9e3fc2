import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import tilegym
from tests.helpers import DEVICE, each_backend, randn
from tests.transformers.models import assert_same
from tilegym import ops
from tilegym.ops.fused_mlp import PartiallyFusedGEGLUMLP, PartiallyFusedSwiGLUMLP

pytestmark = pytest.mark.usefixtures("training")


def config(**options):
    return SimpleNamespace(hidden_size=16, intermediate_size=24, **options)


def assert_trains_as(module, by_hand, backend):
    """After its weights have changed, which a copy made on the first call would miss."""
    module, x = module.to(DEVICE), randn(2, 3, 16, dtype=torch.float32, scale=3)
    module(x)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) / 4)
    twin = copy.deepcopy(module)
    with tilegym.record_calls() as calls:
        out = module(x)
    assert {served_by for _, served_by in calls} == {backend}
    assert_same(out, expected := by_hand(twin, x))
    torch.autograd.backward((out, expected), (x, x))
    for ours, theirs in zip(module.parameters(), twin.parameters(), strict=True):
        assert_same(ours.grad, theirs.grad)


def gated(activation):
    return lambda mlp, x: mlp.down_proj(activation(mlp.gate_proj(x)) * mlp.up_proj(x))


@each_backend
@pytest.mark.parametrize(
    ("model", "options", "start", "offset"),
    [("llama", {}, 1, 0), ("qwen3_5", {"offset": 1}, 1, 1), ("gemma3", {}, 0, 1)],
)
def test_norms(backend, model, options, start, offset):
    norm = ops.get_rms_norm_module(model, backend=backend)(16, 1e-5, **options)
    assert (norm.hidden_size, norm.variance_epsilon, norm.offset) == (16, 1e-5, offset)
    assert {name: value.tolist() for name, value in norm.state_dict().items()} == {"weight": [start] * 16}
    norm.variance_epsilon = 0.5
    assert_trains_as(norm, lambda twin, x: F.rms_norm(x, (16,), twin.weight + offset, 0.5), backend)


def test_gemmas_norm_refuses_what_it_would_not_do():
    norm = ops.get_rms_norm_module("gemma3")
    assert not norm(16, casting_mode="gemma", init_fn="zeros", in_place=True).weight.any()
    for name, value in (("casting_mode", "llama"), ("init_fn", "ones")):
        with pytest.raises(ValueError, match=f"{name}: .* got '{value}'"):
            norm(16, **{name: value})


@each_backend
@pytest.mark.parametrize(("factory", "has_bias"), [("get_swiglu_module", True), ("get_fused_swiglu_module", False)])
def test_swiglu_modules(backend, factory, has_bias):
    mlp = getattr(ops, factory)(backend=backend)(config(hidden_act="swish", mlp_bias=has_bias), intermediate_size=40)
    assert mlp.down_proj.weight.shape == (16, 40)
    assert len(mlp.state_dict()) == (6 if has_bias else 3)
    assert_trains_as(mlp, gated(F.silu), backend)


@pytest.mark.parametrize(
    ("name", "approximate"), [("gelu_pytorch_tanh", "tanh"), ("gelu_new", "tanh"), ("gelu", "none")]
)
def test_geglu_module(name, approximate):
    mlp = PartiallyFusedGEGLUMLP(config(hidden_activation=name))
    assert mlp.approximate == approximate
    with tilegym.use_backend("cutile"):
        assert_trains_as(mlp, gated(lambda x: F.gelu(x, approximate=approximate)), "cutile")
    mlp.approximate = other = "none" if approximate == "tanh" else "tanh"
    assert mlp.approximate == other


@each_backend
def test_swiglu(backend):
    a, b = randn(2, 3, 16, dtype=torch.float32)
    with tilegym.record_calls() as calls:
        assert_same(ops.get_swiglu(backend=backend)(a, b), a * a.sigmoid() * b)
    assert calls == {("gated_activation", backend): 1}


def test_variants_are_accepted_and_the_rest_is_refused():
    assert ops.get_fused_swiglu_module() is PartiallyFusedSwiGLUMLP
    mlp, norm, x = PartiallyFusedSwiGLUMLP(config(hidden_act="silu")), ops.get_rms_norm_module()(16), torch.randn(2, 16)
    mlp.update_fused_weights()
    assert torch.equal(mlp(x, use_torch_matmul=True), mlp(x))
    assert torch.equal(norm(x, mode="static_persistent"), norm(x))
    for module in (mlp, norm):
        with pytest.raises(TypeError, match="unexpected keyword argument 'residual'"):
            module(x, residual=x)
    with pytest.raises(ValueError, match="hidden_act: expected 'silu' or 'swish'"):
        PartiallyFusedSwiGLUMLP(config(hidden_act="gelu"))
