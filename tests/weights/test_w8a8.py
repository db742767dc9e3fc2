import pytest
import torch

import tilegym
from tests.helpers import ON_GPU, assert_identical, capturing, cutile_only, fp8, needs_float8, randn
from tests.ops.test_quantized_inputs import rounded
from tilegym import ops
from tilegym.backend.launching import chained
from tilegym.testing import relative_error
from tilegym.weights.dense import Dense
from tilegym.weights.norm import Norm
from tilegym.weights.quantized import Quantized
from tilegym.weights.w8a8 import FEW_ROWS, W8A8

pytestmark = [pytest.mark.usefixtures("kernels"), cutile_only]

K, MANY = 256, FEW_ROWS + 6
each_block = pytest.mark.parametrize("block", [(1, K), (2**20, K), (128, 128)], ids=["channel", "tensor", "block"])


def weight(n, block, k=K):
    scales = randn(-(-n // block[0]), -(-k // block[1])).abs() / 16 + 0.02
    return W8A8(ops.QuantizedWeight("e4m3", fp8(n, k), scales, block), torch.bfloat16)


def exact(weight):
    return ops.dequantize(weight.values, torch.float32, backend="pytorch").double()


def as_quantized(x, norm, width):
    """What the products get, in float64."""
    if norm is not None:
        x = ops.rms_norm(x.float(), None, norm.weight, norm.eps, offset=norm.offset, backend="pytorch")
    return rounded(x, width).double()


def ops_of(work):
    with tilegym.record_calls() as calls:
        result = work()
    return result, {op: count for (op, _), count in calls.items()}


@each_block
@pytest.mark.parametrize("is_normed", [False, True])
def test_linear(block, is_normed):
    x, own, bias, residual = randn(2, MANY // 2, K), weight(136, block), randn(136), randn(2, MANY // 2, 136)
    norm = Norm(randn(K), 1e-6, 1.0) if is_normed else None
    expected = as_quantized(x, norm, block[1]) @ exact(own).T + bias + residual
    assert relative_error(own.linear(x, norm, bias, residual), expected) < 0.004


@each_block
def test_gate_and_up_share_the_quantised_rows(block):
    needs_float8()
    x, norm, gate, up = randn(MANY, K), Norm(randn(K), 1e-6), weight(136, block), weight(136, block)
    out, called = ops_of(lambda: gate.gated(x, norm, up, "silu"))
    rows = as_quantized(x, norm, block[1])
    assert relative_error(out, torch.nn.functional.silu(rows @ exact(gate).T) * (rows @ exact(up).T)) < 0.005
    assert called == {"rms_norm_quant_fp8": 1, "w8a8_gated_matmul": 1}


@each_block
def test_q_k_and_v_share_them_also_as_parts_of_one_weight(block):
    needs_float8()
    x, norm, whole, sizes = randn(MANY, K), Norm(randn(K), 1e-6), weight(256, block), (128, 64, 64)
    (q, k, v), bias = whole.split(sizes), randn(256)
    results, called = ops_of(lambda: q.qkv(x, norm, k, v, bias.split(sizes)))
    assert relative_error(torch.cat(results, 1), as_quantized(x, norm, block[1]) @ exact(whole).T + bias) < 0.004
    assert called == {"rms_norm_quant_fp8": 1, "w8a8_block_fp8_matmul": 3}


@pytest.mark.parametrize(
    "make",
    [
        lambda: (randn(1, K), weight(128, (128, 128))),
        lambda: (randn(FEW_ROWS, K), weight(128, (1, K))),
        lambda: (randn(MANY, 200), weight(128, (1, 200), 200)),
        lambda: (randn(MANY, K), weight(100, (1, K))),
        lambda: (randn(MANY, K), weight(128, (16, 16))),
        lambda: (randn(MANY, K), weight(256, (128, 128)).split((64, 192))[1]),
    ],
    ids=["one row", "few rows", "odd K", "odd N", "narrow blocks", "rows across blocks"],
)
def test_other_calls_round_the_activations_alike(make):
    x, own = make()
    with tilegym.use_backend("auto"):
        out, called = ops_of(lambda: own.linear(x, None, None, None))
    assert relative_error(out, as_quantized(x, None, own.values.block[1]) @ exact(own).T) < 0.005
    assert list(called) == (["quantized_linear"] if len(x) == 1 else ["round_to_fp8", "quantized_linear"])


def test_fp32_is_not_rounded():
    x, own = randn(MANY, K, dtype=torch.float32), weight(128, (1, K))
    with tilegym.use_backend("auto"):
        out, called = ops_of(lambda: own.linear(x, None, None, None))
        assert_identical(out, Quantized(*own).linear(x, None, None, None))
    assert relative_error(out, x.double() @ exact(own).T) < 0.005
    assert list(called) == ["quantized_linear"]


def test_without_float8_kernels_and_with_gradients_too():
    x, own = randn(MANY, K), weight(128, (1, K))
    expected = as_quantized(x, None, K) @ exact(own).T
    with tilegym.use_backend("pytorch"):
        assert relative_error(own.linear(x, None, None, None), expected) < 0.005
    with tilegym.use_backend("auto"), torch.enable_grad():
        (out := own.linear(x.requires_grad_(), None, None, None)).sum().backward()
    assert relative_error(out, expected) < 0.005
    assert relative_error(x.grad, exact(own).sum(0).expand(MANY, K)) < 0.01


@pytest.mark.parametrize("make_up", [lambda: weight(128, (128, 128)), lambda: Dense(randn(128, K))])
def test_a_partner_of_another_kind(make_up):
    x, gate, up = randn(MANY, K), weight(128, (1, K)), make_up()
    expected = torch.nn.functional.silu(x.double() @ exact(gate).T) * (x.double() @ up.dequantize().double().T)
    with tilegym.use_backend("auto"):
        assert relative_error(gate.gated(x, None, up, "silu"), expected) < 0.04


@pytest.mark.parametrize("m", [1, 4])
def test_a_partner_with_plain_activations_gets_them_unrounded(m):
    x, norm, own = randn(m, K), Norm(randn(K), 1e-6), weight(128, (1, K))
    plain, normed = Quantized(*own), norm(x)
    with tilegym.use_backend("auto"):
        of_own, of_plain = (each.linear(normed, None, None, None) for each in (own, plain))
        assert_identical(torch.cat(plain.qkv(x, norm, own, plain, [None] * 3)), torch.cat((of_plain, of_own, of_plain)))
        assert_identical(plain.gated(x, norm, own, "silu"), ops.gated_activation(of_plain, of_own))
    assert relative_error(of_own, as_quantized(normed, None, K) @ exact(own).T) < 0.005
    assert relative_error(of_plain, normed.double() @ exact(own).T) < 0.005


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@each_block
@pytest.mark.parametrize("m", [1, 16, 2048])
def test_a_chained_mlp_in_a_graph(block, m):
    x, norm = randn(m, K), Norm(randn(K), 1e-6)
    gate, up, down = weight(1024, block), weight(1024, block), weight(K, (block[0], block[1] * 4), 1024)

    def mlp():
        return down.linear(gate.gated(x, norm, up, "silu"), None, None, x)

    with tilegym.use_backend("auto"):
        with chained():
            mlp()
            with capturing() as graph:
                out = mlp()
        x.copy_(randn(m, K))
        graph.replay()
        assert_identical(out, mlp())
