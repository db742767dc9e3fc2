"""`tilecpp` serves only where it is named, and says why it declines."""

import pytest
import torch

import tilegym
from tests.tilecpp_backend.calls import USUAL
from tilegym import ops
from tilegym.backend import has_backend_impl
from tilegym.backend.op import Op
from tilegym.configs import Gpu
from tilegym.testing.emulator import standing_in


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with standing_in(Gpu.typical(90), tilecpp=lambda *_: None):
        yield


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def test_it_has_these_ops():
    assert {name for name in ops.__all__ if has_backend_impl(name, "tilecpp")} == set(USUAL)


@pytest.mark.parametrize("name", USUAL)
def test_auto_never_takes_it_even_if_a_table_does(name, monkeypatch):
    op, args, options = USUAL[name]()
    args = [x.cpu() if isinstance(x, torch.Tensor) else x for x in args]
    monkeypatch.setattr(Op, "measured", lambda *_: ("tilecpp",))
    assert tilegym.explain(op, *args, **options, backend="tilecpp").backend == "tilecpp"
    explanation = tilegym.explain(op, *args, **options)
    assert explanation.backend == "pytorch"
    assert "only where it is named" in str(explanation)


@pytest.mark.parametrize(
    ("q", "options", "reason"),
    [
        (zeros(1, 2, 8, 64), {"sinks": zeros(2)}, "no `sinks`"),
        (zeros(1, 2, 8, 64), {"scale": -1.0}, "positive `scale`"),
        (zeros(1, 2, 8, 64, dtype=torch.float32), {}, "bf16 and fp16"),
        (zeros(1, 2, 8, 20), {}, "steps of 8"),
        (zeros(1, 1, 1, 64).expand(1, 2, 2**24, 64), {}, "32 bits"),
        (zeros(1, 2, 8, 64).requires_grad_(), {}, "backward"),
    ],
)
def test_attention_declines(q, options, reason):
    with pytest.raises(NotImplementedError, match=reason):
        ops.attention(q, q, q, **options, backend="tilecpp")


@pytest.mark.parametrize(
    ("inner", "options", "reason"),
    [(8, {"activation": "gelu"}, "no `activation`"), (8, {"limit": 7.0}, "no `limit`"), (12, {}, "steps of 8")],
)
def test_fused_moe_declines(inner, options, reason):
    args = (zeros(3, 16), zeros(2, 2 * inner, 16), zeros(2, 16, inner), zeros(3, 1), zeros(3, 1, dtype=torch.int64))
    with pytest.raises(NotImplementedError, match=reason):
        ops.fused_moe(*args, **options, backend="tilecpp")


def test_matmul_declines_float8():
    x = zeros(16, 16, dtype=torch.float8_e4m3fn)
    with pytest.raises(NotImplementedError, match="bf16, fp16 and fp32"):
        ops.matmul(x, x, backend="tilecpp")


def test_matmuls_gradients_are_two_more_products():
    launched, (a, b) = [], (zeros(*shape).requires_grad_() for shape in ((8, 16), (16, 24)))
    with standing_in(Gpu.typical(90), tilecpp=lambda _, kernel, args: launched.append([x.value for x in args[3:6]])):
        ops.matmul(a, b, backend="tilecpp").backward(zeros(8, 24))
    assert sorted(map(sorted, launched)) == [[8, 16, 24]] * 3
