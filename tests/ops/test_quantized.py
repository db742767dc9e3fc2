"""Quantised weights: the reference against plain loops, and each backend's kernels against the reference."""

import gc
import itertools
import subprocess
import sys
import weakref

import pytest
import torch

import tilegym
from tests.helpers import (
    DEVICE,
    assert_identical,
    check,
    cutile_only,
    each_backend,
    off_by_one,
    on_hopper,
    randn,
    under_test,
)
from tilegym import ops
from tilegym.backend import launching
from tilegym.backend.op import get_op
from tilegym.ops import _quantized_unpacking as unpacking
from tilegym.testing import assert_close, assert_gradients_match_reference
from tilegym.testing.accuracy import exact_result
from tilegym.testing.quantized import EXPERT_VARIANTS, VARIANTS, random_weight
from tilegym.weights.dense import Dense
from tilegym.weights.norm import Norm
from tilegym.weights.quantized import Quantized

BACKENDS = ("cutile", "cuda") if on_hopper() else ("cutile",)
pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.kernel_backends(*BACKENDS)]

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
each_variant = pytest.mark.parametrize("variant", VARIANTS)
each_half = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])
served_by_cuda = pytest.mark.served_by_cuda
NOT_AWQ = [variant for variant in VARIANTS if variant != "awq4"]
GPT_OSS = {"interleaved": True, "limit": 1.0, "alpha": 1.702, "up_offset": 1.0}


def weight(variant, *shape, **options):
    return random_weight(variant, *shape, device=DEVICE, **options)


def norm(k, dtype=BF16):
    return {"norm_weight": randn(k, dtype=dtype), "eps": 0.01, "offset": 1.0}


def routing(tokens, experts, top_k=2):
    return randn(tokens, top_k, dtype=FP32).abs(), torch.randint(-1, experts + 1, (tokens, top_k)).to(DEVICE)


def check_unpacking(w):
    """`cuda` unpacks one format only, and a call that it declines would skip the rest of a test."""
    is_served = under_test() != "cuda" or w.format == "codebook4"
    return check(ops.dequantize, w, BF16) if is_served else ops.dequantize(w, BF16, backend="pytorch")


def field(words, place, bits):
    return (int(words) >> (bits * place)) & (2**bits - 1)


def element(w, n, k):
    """`QuantizedWeight`'s table, one number at a time."""
    row, column, awq = n // w.block[0], k // w.block[1], (0, 4, 1, 5, 2, 6, 3, 7)
    scale, zero = float(w.scales[row, column]), 0
    if w.format in ("uint4", "uint8"):
        bits = int(w.format[-1])
        value = field(w.codes[n, k * bits // 32], k % (32 // bits), bits)
        zero = (
            2 ** (bits - 1) if w.zeros is None else field(w.zeros[row * bits // 32, column], row % (32 // bits), bits)
        )
    elif w.format == "awq4":
        value, zero = field(w.codes[n // 8, k], awq[n % 8], 4), field(w.zeros[row // 8, column], awq[row % 8], 4)
    elif w.format == "codebook4":
        value = float(w.codebook[field(w.codes[n, k // 2], 1 - k % 2, 4)])
    elif w.format == "mxfp4":
        code, scale = field(w.codes[n, k // 2], k % 2, 4), 2 ** (scale - 127)
        value = (0, 0.5, 1, 1.5, 2, 3, 4, 6)[code % 8] * (-1) ** (code // 8)
    else:
        value, zero = float(w.codes[n, k]), 0 if w.zeros is None else int(w.zeros[row, column])
    if w.nested is not None:
        outer = w.nested.scales[(row * w.scales.shape[1] + column) // w.nested.block]
        scale = float(w.nested.codebook[int(scale)]) * float(outer) + float(w.nested.offset)
    return (value - zero) * scale


@each_variant
@cutile_only
def test_the_reference_follows_the_table(variant):
    n = 16 if variant == "awq4" else 13
    w = random_weight(variant, n, 24, group=1 if "nested" in variant else 10)  # two blocks of nested scales
    expected = [[element(w, row, column) for column in range(24)] for row in range(n)]
    assert_identical(ops.dequantize(w, torch.float64), torch.tensor(expected, dtype=torch.float64))


@each_variant
@each_half
@served_by_cuda(variant=("codebook4", "codebook4-nested"))
def test_dequantize_rounds_once(variant, dtype):
    w = weight(variant, 72, 576)
    actual, expected = (ops.dequantize(w, dtype, backend=backend) for backend in (under_test(), "pytorch"))
    if w.nested is None:
        assert_identical(actual, expected)
    assert_close(actual, ops.dequantize(w, torch.float64))


@pytest.mark.parametrize("variant", ["mxfp4", "e4m3"])
def test_every_code_and_the_extreme_scales(variant):
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE).repeat(16, 1)
    w = weight(variant, 16, 512 if variant == "mxfp4" else 256)
    w = w._replace(codes=codes.view(w.codes.dtype))
    if variant == "mxfp4":
        w = w._replace(scales=codes[0].clamp(max=252).view(16, 16))
    actual, expected = (ops.dequantize(w, BF16, backend=backend) for backend in (under_test(), "pytorch"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@each_variant
@each_half
@pytest.mark.parametrize("m", [1, 5])
@served_by_cuda(variant=NOT_AWQ)
def test_linear_with_all_its_options(variant, dtype, m):
    n, k = 72, 576
    x, bias, residual = (randn(*shape, dtype=dtype) for shape in ((m, k), (n,), (m, n)))
    check(ops.quantized_linear, x, weight(variant, n, k), bias, residual=residual, **norm(k, dtype))


@each_variant
@pytest.mark.parametrize("m", [1, 16])
@served_by_cuda(variant=NOT_AWQ)
def test_gate_and_qkv(variant, m):
    x, options = randn(m, 256), norm(256)
    check(ops.quantized_gated_linear, x, weight(variant, 80, 256), weight(variant, 80, 256), **options)
    weights = [weight(variant, n, 256) for n in (128, 32, 32)]
    check(ops.quantized_qkv, x, *weights, randn(128), randn(32), randn(32), **options)


@pytest.mark.parametrize("variant", ["uint4-zeros", "uint4-gptq", "awq4", "uint8-zeros", "e4m3-blocks", "codebook4"])
@pytest.mark.parametrize("group", [32, 64, 128, None, 40])
@served_by_cuda(variant=NOT_AWQ, group=(32, 64, 128, None))
def test_group_sizes(variant, group):
    w = weight(variant, 48, 384, group=group)
    for m in (1, 3):
        check(ops.quantized_linear, randn(m, 384), w)
    check_unpacking(w)


@pytest.mark.parametrize("variant", ["uint4", "e4m3"])
@pytest.mark.parametrize("m", [2, 8, 9, 17, 33, 64, 65, 130, 256, 300])
@served_by_cuda
def test_any_number_of_rows(variant, m):
    x, (gate, up) = randn(m, 512), (weight(variant, 96, 512) for _ in range(2))
    check(ops.quantized_linear, x, gate, residual=randn(m, 96))
    check(ops.quantized_gated_linear, x, gate, up, activation="gelu_tanh")


@pytest.mark.parametrize("variant", NOT_AWQ)
@pytest.mark.parametrize(("n", "k"), [(13, 2880), (67, 72)])
@served_by_cuda(k=[2880])
def test_tails(variant, n, k):
    w = weight(variant, n, k)
    for m in (1, 4):
        check(ops.quantized_linear, randn(m, k), w)
    check_unpacking(w)


@each_variant
@pytest.mark.parametrize("m", [1, 6])
@served_by_cuda(variant=NOT_AWQ)
def test_rows_of_a_joined_weight(variant, m):
    whole, x = weight(variant, 208, 256), randn(m, 256)
    ends = (0, 136, 168, 208) if variant == "awq4" else (0, 131, 165, 208)
    parts = [whole.narrow_rows(*run) for run in itertools.pairwise(ends)]
    check(ops.quantized_qkv, x, *parts)
    assert_identical(torch.cat([check_unpacking(part) for part in parts]), check_unpacking(whole))


@pytest.mark.parametrize("variant", ["uint4-zeros", "awq4", "int8-zeros", "codebook4-nested"])
@pytest.mark.parametrize("m", [1, 4])
@pytest.mark.parametrize("strided", [lambda x: torch.stack((x, x), -1)[..., 1], off_by_one], ids=["apart", "unaligned"])
@served_by_cuda(variant=["uint4-zeros"])
@served_by_cuda(variant=NOT_AWQ, strided=[off_by_one])
def test_strides(variant, m, strided):
    w = weight(variant, 40, 256)
    w = w._replace(**{name: strided(x) for name, x in w._asdict().items() if isinstance(x, torch.Tensor)})
    check(ops.quantized_linear, strided(randn(m, 256)), w, strided(randn(40)), residual=strided(randn(m, 40)))


@pytest.mark.parametrize("m", [1, 4])
@served_by_cuda
def test_one_scale_for_a_whole_tensor(m):
    w = weight("e4m3-blocks", 72, 256, group=None)
    assert w.scales.shape == (1, 1)
    check(ops.quantized_linear, randn(m, 256), w)


@pytest.mark.parametrize("variant", ["uint4-zeros", "awq4", "int8", "codebook4", "mxfp4"])
@pytest.mark.parametrize("m", [1, 4])
def test_fp32(variant, m):
    check(ops.quantized_linear, randn(m, 256, dtype=FP32), weight(variant, 40, 256))


@pytest.mark.parametrize("m", [1, 4])
@served_by_cuda
def test_scales_that_fp16_cannot_hold(m):
    w = weight("e4m3", 40, 256, scale_dtype=FP32)
    check(ops.quantized_linear, randn(m, 256, dtype=FP16, scale=100), w._replace(scales=w.scales / 4000))


@pytest.mark.parametrize("m", [1, 4])
@served_by_cuda
def test_mixed_formats(m):
    x, (a, b, c) = randn(m, 256), (weight(variant, 48, 256) for variant in ("uint4", "e4m3", "uint4-zeros"))
    check(ops.quantized_qkv, x, a, b, c, randn(48), **norm(256))
    check(ops.quantized_gated_linear, x, a, b, **norm(256))


@cutile_only
@pytest.mark.parametrize("is_packed", [(True, False, True), (False, True, True), (True, True, True)])
def test_dense_and_quantized_weights_side_by_side(is_packed):
    x, rms = randn(2, 128, dtype=FP32), Norm(randn(128, dtype=FP32), 0.01, 1.0)
    packed = Quantized(weight("uint4-zeros", 60, 128), FP32).split([20, 20, 20])
    dense = [Dense(each.dequantize()) for each in packed]
    q, k, v = (pair[flag] for *pair, flag in zip(dense, packed, is_packed, strict=True))
    biases = [randn(20, dtype=FP32), None, None]
    torch.testing.assert_close(list(q.qkv(x, rms, k, v, biases)), list(dense[0].qkv(x, rms, *dense[1:], biases)))
    torch.testing.assert_close(q.gated(x, rms, k, "silu"), dense[0].gated(x, rms, dense[1], "silu"))


@pytest.mark.parametrize("variant", EXPERT_VARIANTS)
@pytest.mark.parametrize("tokens", [1, 7])
@served_by_cuda(variant=NOT_AWQ)
def test_experts(variant, tokens):
    w1, w2 = weight(variant, 3, 128, 192), weight(variant, 3, 192, 64)
    check(ops.quantized_moe, randn(tokens, 192), w1, w2, *routing(tokens, 3, 4))


@each_half
@pytest.mark.parametrize("variant", ["mxfp4", "uint4-zeros", "uint4-gptq"])
@pytest.mark.parametrize("tokens", [1, 3, 90])
@served_by_cuda
def test_experts_with_the_options_of_gpt_oss(variant, dtype, tokens):
    w1, w2 = weight(variant, 3, 192, 160), weight("mxfp4", 3, 160, 96)
    biases = {"w1_bias": randn(3, 192, dtype=dtype), "w2_bias": randn(3, 160, dtype=dtype)}
    check(ops.quantized_moe, randn(tokens, 160, dtype=dtype), w1, w2, *routing(tokens, 3, 4), **biases, **GPT_OSS)


def test_a_stack_of_experts_is_dequantized():
    w = weight("uint4-zeros", 3, 21, 256)
    assert_identical(check(ops.dequantize, w, BF16)[1:2], check(ops.dequantize, w.narrow_experts(1, 2), BF16))


@pytest.fixture
def unpacked(monkeypatch):
    """Weak references to all that `dequantize` returns, with little scratch space."""
    found, dequantize = [], unpacking.dequantize

    def watched(*args, **kwargs):
        result = dequantize(*args, **kwargs)
        assert result.numel() * result.element_size() <= unpacking.SCRATCH_BYTES
        found.append(weakref.ref(result))
        return result

    monkeypatch.setattr(unpacking, "SCRATCH_BYTES", 2**16)
    monkeypatch.setattr(unpacking, "dequantize", watched)
    return found


def _experts_call(tokens):
    w1, w2 = weight("mxfp4", 5, 64, 64), weight("mxfp4", 5, 64, 32)
    return (randn(tokens, 64), w1, w2, *routing(tokens, 5, 5)), {"w1_bias": randn(5, 64), "w2_bias": randn(5, 64)}


def _projections_call(rows, count):
    return (randn(rows, 128), *(weight("uint4-zeros", 300, 128) for _ in range(count))), norm(128)


CALLS = {
    "quantized_linear": lambda n: ((*_projections_call(n, 1)[0], randn(300)), {"residual": randn(n, 300)}),
    "quantized_gated_linear": lambda n: _projections_call(n, 2),
    "quantized_qkv": lambda n: _projections_call(n, 3),
    "quantized_moe": _experts_call,
}


@cutile_only
@pytest.mark.parametrize("op", CALLS)
def test_many_rows_unpack_a_weight_in_parts(op, unpacked, monkeypatch):
    args, kwargs = CALLS[op](260)
    monkeypatch.setattr(unpacking, "SCRATCH_BYTES", 2**15)
    actual = getattr(ops, op)(*args, **kwargs, backend=under_test())
    assert len(unpacked) > 2
    monkeypatch.undo()
    expected, pytorch = (
        exact_result(getattr(ops, op), *args, **kwargs),
        getattr(ops, op)(*args, **kwargs, backend="pytorch"),
    )
    for ours, exact, theirs in zip(
        *(x if op == "quantized_qkv" else [x] for x in (actual, expected, pytorch)), strict=True
    ):
        assert_close(ours, exact, pytorch=theirs)


@cutile_only
@each_backend
@pytest.mark.parametrize("op", CALLS)
def test_gradients_keep_no_unpacked_weight(op, backend, unpacked):
    args, kwargs = CALLS[op](9)
    kwargs = {} if op == "quantized_moe" else kwargs  # no kernel has the gradients of experts' biases
    for x in (*args, *kwargs.values()):
        if isinstance(x, torch.Tensor) and x.is_floating_point():
            x.requires_grad_()
    with torch.enable_grad():
        result = getattr(ops, op)(*args, **kwargs, backend=backend)
    gc.collect()
    assert result is not None
    assert unpacked
    assert all(copy() is None for copy in unpacked)
    assert_gradients_match_reference(getattr(ops, op), *args, **kwargs, backend=backend)


@cutile_only
def test_gradients_are_those_of_the_dense_product(unpacked):
    w, (x, bias) = weight("int8", 300, 128), (randn(*shape, dtype=torch.float64) for shape in ((2, 3, 128), (300,)))
    leaves, grad = [x.requires_grad_(), bias.requires_grad_()], randn(2, 3, 300, dtype=torch.float64)
    with torch.enable_grad():
        expected = torch.autograd.grad(x @ ops.dequantize(w, x.dtype).T + bias, leaves, grad)
        torch.testing.assert_close(torch.autograd.grad(ops.quantized_linear(x, w, bias), leaves, grad), expected)


@cutile_only
def test_a_result_with_gradients_can_be_changed_in_place():
    w, (x, bias) = weight("int8", 16, 32), (randn(*shape, dtype=torch.float64) for shape in ((2, 3, 32), (16,)))
    with torch.enable_grad():
        expected = torch.autograd.grad((x.requires_grad_() @ ops.dequantize(w, x.dtype).T + bias).relu().sum(), x)
        torch.testing.assert_close(torch.autograd.grad(ops.quantized_linear(x, w, bias).relu_().sum(), x), expected)


@cutile_only
def test_scales_that_are_trained_get_their_gradient():
    w, x = weight("int8", 8, 32, scale_dtype=FP32), randn(2, 32, dtype=FP32)
    with torch.enable_grad():
        (grad,) = torch.autograd.grad(
            ops.quantized_linear(x, w._replace(scales=w.scales.requires_grad_())).sum(), w.scales
        )
    torch.testing.assert_close(grad[:, 0], w.codes.float() @ x.sum(0))


@cutile_only
def test_a_dense_kernel_does_not_start_before_its_weight_is_unpacked(monkeypatch):
    seen, dense = [], get_op("linear").implementations["cutile"]
    monkeypatch.setattr(dense, "run", lambda *_, **__: seen.append(launching.state.is_chained))
    with launching.chained():
        ops.quantized_linear(randn(300, 128), weight("uint4", 16, 128), backend="cutile")
    assert seen == [False]


@cutile_only
def test_autocast():
    x, w, residual = randn(2, 128, dtype=FP32), weight("uint4", 16, 128), randn(2, 16, dtype=FP32)
    with torch.autocast(DEVICE, BF16):
        actual = ops.quantized_linear(x, w, residual=residual)
    assert_identical(actual, ops.quantized_linear(x.bfloat16(), w) + residual)


@cutile_only
def test_awq_rows_within_a_word_are_left_to_the_reference():
    whole = weight("awq4", 16, 128)
    assert tilegym.explain(ops.dequantize, whole.narrow_rows(3, 9), BF16).backend == "pytorch"
    assert_identical(ops.dequantize(whole.narrow_rows(3, 9), BF16), ops.dequantize(whole, BF16)[3:9])


BAD = {
    "weight: expected a QuantizedWeight": lambda w: w.codes,
    "weight.format": lambda w: w._replace(format="int3"),
    "weight.codes: expected dtype torch.int32": lambda w: w._replace(codes=w.codes.long()),
    "weight.codes: expected 2 dimensions": lambda w: w._replace(codes=w.codes[0]),
    r"weight: expected a weight of shape \[N, 256\]": lambda w: w._replace(codes=w.codes[:, :16]),
    "weight.block: expected a tuple": lambda w: w._replace(block=128),
    r"weight.block\[1\]": lambda w: w._replace(block=(1, 0)),
    r"weight.scales: expected shape \[16, 4\]": lambda w: w._replace(block=(1, 64)),
    r"weight.zeros: expected shape \[2, 2\]": lambda w: w._replace(zeros=w.zeros[:1]),
    r"weight.rows\[1\]": lambda w: w._replace(rows=(8, 17)),
    "weight.codebook: expected None": lambda w: w._replace(codebook=w.scales),
    "weight.codebook: expected a tensor": lambda w: weight("codebook4", 16, 256)._replace(codebook=None),
    "weight.zeros: expected a tensor": lambda w: weight("awq4", 16, 256)._replace(zeros=None),
    "weight.zeros: expected None": lambda w: weight("e4m3", 16, 256)._replace(zeros=w.zeros),
    "weight.scales: expected dtype torch.uint8": lambda w: weight("mxfp4", 16, 256)._replace(scales=w.scales),
    "weight.nested.scales: expected shape": lambda w: (x := weight("codebook4-nested", 16, 256))._replace(
        nested=x.nested._replace(block=2)
    ),
}


@cutile_only
@pytest.mark.parametrize("message", BAD)
def test_a_bad_weight_is_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.quantized_linear(randn(1, 256), BAD[message](weight("uint4-zeros", 16, 256)))


@cutile_only
def test_a_product_may_be_the_first_call_of_a_program():
    """On a GPU it asks which backend would serve it, before any call has loaded them."""
    program = (
        "import torch, tilegym.ops; from tilegym.backend.op import get_op; "
        "from tilegym.testing.quantized import random_weight; "
        "args = torch.zeros(1, 128), random_weight('uint4', 8, 128), None; "
        "print(get_op('quantized_linear').choose('pytorch', args, {}).backend)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "pytorch\n"
