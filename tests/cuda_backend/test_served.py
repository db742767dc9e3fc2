"""The calls that `cuda` must serve. Elsewhere a call that it declines is skipped, or goes to another backend unseen.

They go through its checks and its launchers at their real sizes, on CPU memory that is never touched.
"""

import itertools

import pytest
import torch
import transformers
from torch.utils._pytree import tree_map_only

import tilegym
from tests import conftest, helpers
from tilegym import ops
from tilegym.backend.implementation import tensors_in
from tilegym.backend.launching import chained
from tilegym.backend.op import registry
from tilegym.backend.selector import load_built_in_backends
from tilegym.cases import CASES
from tilegym.cases.models import SHAPES
from tilegym.cases.of_model import ModelSizes
from tilegym.testing.emulator import H100, standing_in
from tilegym.testing.quantized import EXPERT_VARIANTS, VARIANTS, random_weight

BF16, FP16, FP32, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2
LONGEST_ROW = 1792 * 1024  # bytes

load_built_in_backends()
ITS_OPS = {name for name, op in registry.items() if "cuda" in op.implementations}

# The benchmark's rows of its ops that it leaves to others. It must serve all the rest.
LEFT_TO_OTHERS = {
    "attention": ("gemma2-", "sinks-", "alibi-", "fp8-", "causal-d192+128-", "causal-d512-"),
    "matmul": ("m",),  # all but float8
    "linear": ("m16-", "m64-", "m4096-", "m8192-"),
    "gated_linear": ("m8192-",),
    "dequantize": ("int4-",),
}
ROWS = [case for case in CASES if case.op in ITS_OPS and not case.label.startswith(LEFT_TO_OTHERS.get(case.op, ()))]


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def unfilled(make):
    """What `make` returns, without the time and the memory that its random numbers take."""
    with torch.device("meta"):
        made = make()
    return tree_map_only(torch.Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype), made)


def packed(variant, *shape, **options):
    return unfilled(lambda: random_weight(variant, *shape, **options))


def call(op, *args, **options):
    return op, args, options


def assert_served(op, args, options):
    """By `cuda` alone, and with gradients both passes. A quantised op could also unpack its weight with no error."""
    launched = []
    hopper = standing_in(H100, cutile=lambda *_: None, cuda=lambda _, kernel, __: launched.append(kernel))
    with hopper, tilegym.record_calls() as calls:
        result = tensors_in(op(*args, **options, backend="cuda"))[0]
        assert launched
        if leaves := [x for x in tensors_in(*args) if x.requires_grad]:
            launched.clear()
            torch.autograd.grad(result, leaves, torch.empty_like(result))
            assert launched
    assert {backend for _, backend in calls} == {"cuda"}
    return {name for name, _ in calls}


def rows_of(rows, width, dtype):
    scores, target = empty(rows, width, dtype=dtype), torch.zeros(rows, dtype=torch.int64)
    yield call(ops.softmax, scores)
    yield call(ops.choose_tokens, scores)
    if width * FP32.itemsize <= LONGEST_ROW:  # the delays are rows too
        sampling = {"temperature": 0.7, "top_k": 200, "top_p": 0.8, "min_p": 0.1}
        yield call(ops.choose_tokens, scores, empty(rows, width, dtype=FP32), **sampling)
    yield call(ops.cross_entropy, scores, target)
    loss = {"softcap": 30.0, "label_smoothing": 0.1, "ignore_index": 1, "reduction": "none"}
    yield call(ops.cross_entropy, scores.detach().requires_grad_(), target.int(), **loss)


def attention_of(queries, keys, heads, width, dtype=BF16, **options):
    """Heads lie within tokens, as a model's projections leave them."""
    sizes = ((queries, heads[0]), (keys, heads[1]), (keys, heads[1]))
    operands = [empty(2, *size, width, dtype=dtype).transpose(1, 2) for size in sizes]
    yield call(ops.attention, *operands, **options)
    yield call(ops.attention, *(x.detach().requires_grad_() for x in operands), **options)


def float8_of(m, n, k, block, float8=E4M3, dtype=BF16):
    x, weight, across = empty(m, k, dtype=float8), empty(n, k, dtype=float8), -(-k // block[1])
    x_scales, scales = empty(m, across, dtype=FP32), empty(-(-n // block[0]), across, dtype=FP32)
    terms = {"bias": empty(n, dtype=dtype), "residual": empty(m, n, dtype=dtype)}
    yield call(ops.w8a8_block_fp8_matmul, x, weight, x_scales, scales, block, dtype, **terms)
    yield call(ops.w8a8_gated_matmul, x, weight, weight, x_scales, scales, scales, block, dtype, activation="gelu")


def quantized_of(variant, rows, n, k, dtype=BF16, **options):
    weight, bias = packed(variant, n, k, **options), empty(n, dtype=dtype)
    for m in rows:
        x, norm = empty(m, k, dtype=dtype), {"norm_weight": empty(k), "offset": 1.0} if m == 1 else {}
        yield call(ops.quantized_linear, x, weight, bias, residual=empty(m, n, dtype=dtype), **norm)
        yield call(ops.quantized_gated_linear, x, weight, weight, activation="gelu_tanh", **norm)
        yield call(ops.quantized_qkv, x, weight, weight, weight.narrow_rows(0, 1), bias, bias, bias[:1], **norm)
        yield call(ops.quantized_linear, x.detach().requires_grad_(), weight)
    if weight.format == "codebook4":
        yield call(ops.dequantize, weight, dtype)


def quantized_experts_of(variant, tokens, hidden, experts, top_k, inner, dtype=BF16):
    weights = packed(variant, experts, 2 * inner, hidden), packed(variant, experts, hidden, inner)
    biases = {"w1_bias": empty(experts, 2 * inner, dtype=dtype), "w2_bias": empty(experts, hidden, dtype=dtype)}
    x, routing = empty(tokens, hidden, dtype=dtype), (empty(tokens, top_k), empty(tokens, top_k, dtype=torch.int64))
    yield call(ops.quantized_moe, x, *weights, *routing)
    yield call(ops.quantized_moe, x, *weights, *routing, **biases, interleaved=True, limit=7.0, alpha=1.7, up_offset=1)


def one_row_of(n, k, dtype=BF16):
    x, gains, weight, bias = (empty(*shape, dtype=dtype) for shape in ((1, k), (k,), (n, k), (n,)))
    yield call(ops.linear, x, weight, bias, activation="gelu", residual=bias[None])
    yield call(ops.gated_linear, x, weight, weight, activation="relu")
    yield call(ops.norm_linear, x, gains, 1e-6, weight, bias, offset=1.0)
    yield call(ops.norm_gated_linear, x, gains, 1e-6, weight, weight, offset=1.0, activation="gelu_tanh")
    yield call(ops.norm_qkv, x, gains, 1e-6, weight, weight[:1], weight[:1], bias, None, bias[:1], offset=1.0)
    if k <= 8192:
        yield call(ops.rms_norm_add, x, x, gains, 1e-6, offset=1.0)


def moe_step_of(hidden, experts, top_k, inner, shared=None, dtype=BF16):
    shapes = ((1, hidden), (hidden,), (experts, hidden), (experts, 2 * inner, hidden), (experts, hidden, inner))
    (x, gains, *weights), options = (empty(*shape, dtype=dtype) for shape in shapes), {"normalize": True, "offset": 1.0}
    if shared:
        parts = {"gate": (shared, hidden), "up": (shared, hidden), "down": (hidden, shared), "router": (1, hidden)}
        options |= {f"shared_{part}_weight": empty(*shape, dtype=dtype) for part, shape in parts.items()}
    yield call(ops.moe_step, x, gains, 1e-6, *weights, top_k, **options)


def attention_step_of(batch, heads, width, rotary, entries=64, dtype=BF16):
    """On the engine's pages, with heads that are views of one projection."""
    q, gate, k, v = empty(batch, 2 * sum(heads), width, dtype=dtype).split((heads[0], heads[0], heads[1], heads[1]), 1)
    caches = empty(9, 2, 16, heads[1], width, dtype=dtype).transpose(2, 3).unbind(1)
    args = (q, k, v, *caches, empty(batch, dtype=torch.int32), *empty(2, batch, rotary, dtype=dtype))
    table, gains = empty(batch, entries, dtype=torch.int32), empty(width, dtype=dtype)
    options = {"q_norm_weight": gains, "k_norm_weight": gains, "offset": 1.0, "gate": gate, "interleaved": True}
    options |= {"scale": 0.1, "window": 128, "softcap": 50.0, "sinks": empty(heads[0], dtype=dtype)}
    yield call(ops.attention_step, *args, block_table=table)
    yield call(ops.attention_step, *args, block_table=table, **options)


def promised(dtype):
    """The edges of the table in docs/cuda.md."""
    for each, width in itertools.product((dtype, FP32), (16, LONGEST_ROW)):
        yield from rows_of(2, width // each.itemsize, each)
    for width in (*range(64, 129, 8), 256):
        yield from attention_of(130, 300, (6, 2), width, dtype, causal=True, scale=0.3, q_offset=-5, return_lse=True)
    for queries, keys, heads in ((1, 1, (1, 1)), (1, 2**17, (71, 1)), (2**17, 3, (3, 3))):
        yield from attention_of(queries, keys, heads, 64, dtype)
    for float8, block in itertools.product((E4M3, E5M2), ((128, 128), (1, 272), (8, 512))):
        yield from float8_of(1, 8, 272, block, float8, dtype)
    yield call(ops.matmul, empty(1, 16, dtype=E4M3), empty(16, 16, dtype=E4M3).T)
    yield call(ops.matmul, empty(3, 16, dtype=E4M3).T, empty(16, 16, dtype=E4M3), True, True)
    for variant in VARIANTS:
        if variant != "awq4":
            yield from quantized_of(variant, (1, 32, 33), 13, 96, dtype, group=32)
    for variant, k in (("uint4", 32), ("int8", 16)):
        yield from quantized_of(variant, (1, 33), 1, k, dtype, group=k)
    for rows, k in (((1, 16), 32768), ((17, 32), 20480), ((33, 5000), 65536)):
        yield from quantized_of("uint4", rows, 8, k, dtype)
    for variant in EXPERT_VARIANTS:
        if variant != "awq4":
            yield from quantized_experts_of(variant, 256, 64, 16, 8, 32, dtype)
    for n, k in ((1, 8), (133, 8192), (3, 32768)):
        yield from one_row_of(n, k, dtype)
    for sizes in ((8, 512, 16, 8), (8, 16, 16, 2048), (8, 16, 15, 2048, 2048), (32768, 2, 1, 8), (8, 8, 2, 14336)):
        yield from moe_step_of(*sizes, dtype=dtype)
    for width, heads in ((64, (1, 1)), (128, (71, 1)), (256, (4, 4))):
        yield from attention_step_of(1, heads, width, 16, 1, dtype)
        yield from attention_step_of(300, heads, width, width, 8192, dtype)


def sizes_of(name):
    config = transformers.AutoConfig.for_model(**SHAPES[name]).get_text_config()
    return ModelSizes.of(config, (None,))


def step_of(model):
    """Decoding one sequence. DeepSeek's attention is latent, but its heads stand for others of that size."""
    for n, k in layers_of(model):
        yield from one_row_of(n, k)
    yield from attention_step_of(1, model.heads, model.head_dim, model.head_dim // 2)
    if model.experts is not None:
        yield from moe_step_of(model.hidden, *model.experts, shared=model.inner)


def layers_of(model):
    queries, inner = model.heads[0] * model.head_dim, model.inner or model.hidden
    return (queries, model.hidden), (model.hidden, queries), (inner, model.hidden), (model.hidden, inner)


def calls_of(model):
    yield from step_of(model)
    yield from one_row_of(model.vocabulary, model.hidden)
    yield from rows_of(64, model.vocabulary, BF16)
    yield from rows_of(1, model.vocabulary, FP32)
    yield from attention_of(2048, 2048, model.heads, model.head_dim, causal=True)
    for n, k in layers_of(model):
        yield from float8_of(2048, n, k, (128, 128))
    for variant, (n, k) in zip(("uint4-gptq", "e4m3", "uint4", "codebook4-nested"), layers_of(model), strict=True):
        yield from quantized_of(variant, (1, 32, 512), n, k)
    if model.experts is not None:
        for tokens in (1, 64):
            yield from quantized_experts_of("mxfp4", tokens, model.hidden, *model.experts)


@pytest.mark.parametrize("case", ROWS, ids=lambda case: case.name)
def test_the_benchmarks_rows(case):
    inputs = unfilled(case.make)
    for index in case.trained:
        inputs[index].requires_grad_()
    if case.op == "cross_entropy":
        inputs[1].zero_()  # a target out of range stops training
    assert case.op in assert_served(case.call, inputs, {})


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_the_edges_that_the_docs_promise_for_each_of_its_ops(dtype):
    assert set().union(*itertools.starmap(assert_served, promised(dtype))) == ITS_OPS


@pytest.mark.parametrize("name", SHAPES)
def test_a_models_shapes(name):
    for op, args, options in calls_of(sizes_of(name)):
        assert op.__name__ in assert_served(op, args, options)


@pytest.mark.parametrize("name", SHAPES)
def test_auto_gives_it_a_models_step(name):
    with standing_in(H100, cutile=lambda *_: None, cuda=lambda *_: None), chained(), tilegym.record_calls() as calls:
        for op, args, options in step_of(sizes_of(name)):
            op(*args, **options)
    assert {backend for _, backend in calls} == {"cuda"}


@pytest.mark.served_by_cuda(width=[8], rows=[1, 2])
@pytest.mark.served_by_cuda(width=[16])
@pytest.mark.parametrize(("width", "rows", "fails"), [(8, 2, True), (8, 3, False), (7, 2, False), (16, 3, True)])
def test_a_decline_fails_a_contract_test_only_where_it_is_marked(width, rows, fails, request, monkeypatch):
    def outcome(message):
        next(hook := conftest.pytest_runtest_call(request.node))
        with pytest.raises((NotImplementedError, pytest.skip.Exception)) as raised:
            hook.throw(NotImplementedError(message))
        return raised.type is NotImplementedError

    monkeypatch.setattr(helpers, "KERNEL_BACKEND", "cuda")
    assert outcome("softmax: backend 'cuda' declines: this") == fails
    monkeypatch.setattr(helpers, "KERNEL_BACKEND", "cutile")
    monkeypatch.setattr(helpers, "gpu_under_test", lambda: H100.typical(80))
    assert not outcome("matmul: backend 'cutile' declines: float8 needs Hopper or later")
