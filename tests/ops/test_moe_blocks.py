"""The building blocks of MoE layers, under our names and NVIDIA's."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.calls import call_of
from tests.helpers import DEVICE, assert_identical, check, cutile_only, each_backend, randn, tensor, under_test
from tests.ops.test_moe import layer
from tests.ops.test_moe_options import in_float8
from tilegym import ops
from tilegym.ops.moe_interface import fused_moe, invoke_fused_moe_kernel, moe_align_block_size
from tilegym.testing import assert_close, relative_error

pytestmark = [pytest.mark.usefixtures("kernels"), cutile_only]


@each_backend
@pytest.mark.parametrize(
    ("tokens", "experts", "block_size"),
    [(0, 3, 4), (1, 1, 1), (33, 12, 16), (350, 5, 3), pytest.param(9, 600, 2, marks=pytest.mark.thorough)],
)
def test_align_equals_a_loop(tokens, experts, block_size, backend):
    ids = torch.randint(-1, experts + 1, (2, tokens), device=DEVICE).T
    ids[:1, 0] = 2**32
    flat, places, blocks, offsets, sizes = ids.flatten().tolist(), [], [], [0], []
    for expert in range(experts):
        sizes.append(len(own := [place for place, chosen in enumerate(flat) if chosen == expert]))
        places += own + [len(flat)] * (-len(own) % block_size)
        blocks += [expert] * math.ceil(len(own) / block_size)
        offsets.append(len(places))
    length = len(flat) + experts * (block_size - 1)
    results = moe_align_block_size(ids, block_size, experts, backend=backend)
    assert {result.dtype for result in results} == {torch.int32}
    assert [result.tolist() for result in results] == [
        places + [len(flat)] * (length - len(places)),
        blocks + [-1] * (math.ceil(length / block_size) - len(blocks)),
        [len(places)],
        offsets,
        [max(sizes)],
    ]


def invoke(a, b, c, weights, ids, block_size, top_k, backend, scales=(None, None), **changes):
    lists = moe_align_block_size(ids, block_size, len(b), backend="pytorch")[:3]
    options = {"config": {"TILE_SIZE_M": block_size}, "compute_type": c.dtype, "use_fp8_w8a8": scales[0] is not None}
    arguments = (a, b, c, *scales, weights, ids, *lists, weights is not None, top_k)
    assert invoke_fused_moe_kernel(*arguments, **options | changes, backend=backend) is None
    return c


@each_backend
def test_two_products_make_fused_moe(backend):
    x, w1, w2, weights, ids = layer(11, 5, dtype=torch.float32)
    gate, up = invoke(x, w1, x.new_empty((11, 2, 48)), None, ids, 16, 2, backend).chunk(2, -1)
    strided = x.new_empty((2, 11, 40)).transpose(0, 1)
    results = invoke((F.silu(gate) * up).flatten(0, 1), w2, strided, weights, ids, 16, 1, backend)
    assert_close(results.sum(1), fused_moe(x.double(), w1.double(), w2.double(), weights, ids))


@pytest.mark.parametrize("block_size", [3, 32, 64, 160])
def test_blocks_of_any_size(block_size):
    ids = torch.randint(2, (8 if block_size < 32 else 150, 2), device=DEVICE)
    lists = moe_align_block_size(ids, block_size, 2, backend="pytorch")[:3]
    check(ops.sorted_expert_matmul, randn(136, len(ids)).T, randn(2, 264, 136), *lists, block_size, top_k=2)


def test_a_result_of_another_dtype():
    op, args, options = call_of("sorted_expert_matmul")
    assert check(op, *args, **options, dtype=torch.float16).dtype == torch.float16


@each_backend
@pytest.mark.parametrize("total", [4, 2**40, -5])
def test_rows_that_are_not_listed_are_kept(total, backend):
    x, weights, out = randn(6, 16), randn(2, 8, 16), randn(6, 8)
    lists = (tensor([4, -1, 2**32, 1, 0, 6, 2, 2, 3]), tensor([1, 0, 1, 2**32, -1]), tensor([total]))
    expected = out.double()
    for row, expert in {4: {4: 1, 1: 0}, 2**40: {4: 1, 1: 0, 0: 1}, -5: {}}[total].items():
        expected[row] = weights[expert].double() @ x[row].double()
    assert ops.sorted_expert_matmul(x, weights, *lists, 2, out, backend=backend) is out
    assert_close(out, expected)


def test_a_compiled_call_writes_to_out():
    op, args, options = call_of("sorted_expert_matmul")
    torch.compiler.reset()
    torch.compile(op, fullgraph=True, backend="aot_eager")(*args, out := randn(40, 48), **options)
    assert_close(out, op(*args, **options, backend="pytorch"))


@each_backend
@pytest.mark.parametrize(("block_size", "block_shape"), [(16, [128, 128]), (128, [128, 128]), (64, None)])
def test_float8_scales_are_honoured(block_size, block_shape, backend):
    (b, b_scale), ids = in_float8(3, 144, 272), torch.randint(3, (9, 2), device=DEVICE)
    a, a_scale = ops.per_token_group_quant_fp8(randn(9, 272) * randn(9, 1), backend="pytorch")
    if block_shape is None:
        a_scale, b_scale = a_scale[0, 0], b_scale[:, 0, 0]
        x, weights = a.double() * a_scale, b.double() * b_scale[:, None, None]
    else:
        blocks = torch.arange(272, device=DEVICE) // 128
        x, weights = a.double() * a_scale[:, blocks], b.double() * b_scale[:, blocks[:144]][:, :, blocks]
    c = invoke(a, b, randn(9, 2, 144), None, ids, block_size, 2, backend, (a_scale, b_scale), block_shape=block_shape)
    assert_close(c, torch.einsum("tjnk,tk->tjn", weights[ids], x))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"use_int8_w8a16": True}, NotImplementedError, "use_int8_w8a16"),
        ({"use_fp8_w8a8": True}, TypeError, "A_scale: expected"),
        ({"scales": (randn(1), randn(5)), "use_fp8_w8a8": False}, ValueError, "use_fp8_w8a8: expected True"),
        ({"scales": (randn(1), randn(5))}, TypeError, "A: expected dtype"),
        ({"scales": (randn(1), randn(5, 48))}, ValueError, "block_shape: expected"),
        ({"scales": (randn(1), randn(5)), "block_shape": [64, 64]}, NotImplementedError, "block_shape"),
        ({"config": {"TILE_SIZE_M": 64}}, ValueError, "aligned to another size"),
        ({"config": {}}, ValueError, "config: expected TILE_SIZE_M"),
        ({"compute_type": torch.int8}, TypeError, "compute_type: expected"),
    ],
)
def test_what_is_not_honoured_is_refused(changes, error, message):
    x, w1, _, _, ids = layer(4, 5)
    with pytest.raises(error, match=message):
        invoke(x, w1, randn(4, 2, 48), None, ids, 16, 2, under_test(), **changes)


ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "relu": F.relu, "relu_sq": lambda x: x.relu() ** 2}
GATES = {"swiglu": F.silu, "geglu": F.gelu, "reglu": F.relu}


@each_backend
@pytest.mark.parametrize("kind", ACTIVATIONS | GATES)
def test_actgrad_equals_autograd(kind, backend):
    _, (*floats, offsets, tokens, places), _ = call_of("expert_activation_backward", 5)
    dout, h, w2, scores = (randn(*x.shape, dtype=torch.float32) for x in floats)
    h = h if kind in GATES else h[:, :32]
    with torch.enable_grad():
        leaf, own = h.double().requires_grad_(), scores[places].double().requires_grad_()
        a = GATES[kind](leaf[:, :32]) * leaf[:, 32:] if kind in GATES else ACTIVATIONS[kind](leaf)
        rows, total = a * own[:, None], 0
        for expert, (start, stop) in enumerate(itertools.pairwise(offsets.tolist())):
            total += (rows[start:stop] @ w2[expert].double() * dout[tokens[start:stop]]).sum()
        expected = torch.autograd.grad(total, (leaf, own))
    dh, ds, a_prime = torch.empty_like(h), torch.ones_like(scores), h.new_empty((32, 10)).T
    arguments = (dout, h, w2, dh, ds, None, None, a_prime, scores.view(5, 2), offsets, tokens, places, kind, 10)
    assert ops.moe_actgrad_bwd(*arguments, kernel_configs=None, backend=backend) is None
    for actual, exact in zip((dh, ds, a_prime), (expected[0], expected[1] + 1, rows), strict=True):
        assert_close(actual, exact)


def test_activation_backward_on_wide_rows_and_in_place():
    _, (grad, _, _, *rest), _ = call_of("expert_activation_backward", 5)
    args = (grad, h := randn(10, 600), randn(7, 300, 96), *rest)
    expected = check(ops.expert_activation_backward, *args, activation="gelu_tanh")
    results = ops.expert_activation_backward(*args, h, activation="gelu_tanh", backend=under_test())
    assert results[0] is h
    assert_identical(results, expected)


@each_backend
def test_rows_in_no_group_or_with_bad_ids_give_zeros(backend):
    floats = (randn(3, 16), randn(8, 16), randn(2, 8, 16), randn(8))
    tables = (tensor([1, 4, 7]), tensor([0, -1, 3, 2**32, 1, 1, 2, 2]), tensor([0, 1, 2, 3, 2**32, -1, 6, 7]))
    floats[1][[0, 1, 2, 3, 4, 5, 7]] = math.nan
    for result in ops.expert_activation_backward(*floats, *tables, backend=backend):
        assert result.view(8, -1).any(1).tolist() == [False] * 6 + [True, False]
        assert result.isfinite().all()


def test_the_tanh_gelus_slope_in_the_reference():
    grad, h, one = (tensor(x, torch.float64) for x in ([[1.0]], [[-2.0], [0.5], [3.0]], [1.0] * 3))
    tables = (tensor([0, 3]), tensor([0] * 3), tensor([0, 1, 2]))
    actual = ops.expert_activation_backward(grad, h, grad[None], one, *tables, activation="gelu_tanh", gated=False)[0]
    with torch.enable_grad():
        (expected,) = torch.autograd.grad(F.gelu(h.requires_grad_(), approximate="tanh").sum(), h)
    assert relative_error(actual, expected) < 1e-12


def test_an_unknown_activation_type_is_refused():
    with pytest.raises(ValueError, match=r"^activation_type: expected"):
        ops.moe_actgrad_bwd(*[None] * 12, "tanh")
