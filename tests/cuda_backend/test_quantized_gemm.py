"""Many rows times a packed weight, in both directions. Here a call that `cuda` declines is a failure, and no skip."""

import itertools

import pytest
import torch

import tilegym
from tests.cuda_backend.helpers import check, check_gradients, randn
from tests.cuda_backend.test_declines import declined, zeros
from tests.cuda_backend.test_quantized import SERVED, on_hopper, weight
from tests.helpers import assert_identical, capturing, off_by_one
from tilegym import ops
from tilegym.backend.plans import RECORDED_CALL, planned
from tilegym.configs.cuda import quantized_gemm as configs
from tilegym.kernels.cuda import compiling
from tilegym.ops import _quantized_unpacking as unpacking
from tilegym.ops._gradients.quantized import quantized_input_gradient
from tilegym.testing import assert_close
from tilegym.testing.quantized import random_weight
from tilegym.weights.quantized import Quantized

BF16, FP16, NF4 = torch.bfloat16, torch.float16, "codebook4-nested"


def names(kernels):
    return [kernel.name for kernel in kernels]


def directions(kernels):
    return [dict(kernel.macros)["TRANSPOSED"] for kernel in kernels]


@pytest.mark.parametrize(
    ("variant", "group", "m", "n", "dtype"),
    [
        (NF4, 64, 512, 18944, BF16),
        (NF4, 64, 100, 512, FP16),
        ("uint4-gptq", 128, 384, 3584, FP16),
        ("uint8-zeros", 16, 1024, 4096, BF16),  # which needs the most room for its codes
    ],
    ids=str,
)
def test_it_builds_with_no_spills_and_no_serialised_products(variant, group, m, n, dtype, launched):
    w = random_weight(variant, n, 1024, group=group)
    ops.quantized_gated_linear(zeros(m, 1024, dtype=dtype), w, w, backend="cuda")
    quantized_input_gradient(zeros(m, n, dtype=dtype), w, None, backend="cuda")
    assert set(names(launched)) == {"quantized_gemm"}
    for kernel in set(launched):
        _, log = compiling.build(kernel.file, kernel.macros)
        assert "warning" not in log
        assert "serialized" not in log
        assert " 0 bytes spill stores" in log


@pytest.mark.parametrize("multiprocessors", [16, 114, 132])
def test_the_parts_cover_every_tile_once(multiprocessors):
    for m, n, depth in itertools.product((1, 129, 600, 4096), (1, 512, 3584, 18944), (1, 64, 200, 3584)):
        parts = configs.parts(multiprocessors, m, n, depth)
        (rows,) = {part.rows * part.sharers for part in parts}
        assert [part.first_tile for part in parts] == [0, *(part.end_tile for part in parts[:-1])]
        assert parts[-1].end_tile == configs.count_tiles(m, n, rows)
        for part in parts:
            tiles = part.end_tile - part.first_tile
            assert part.clusters == tiles if part.splits > 1 else 0 < part.clusters <= tiles
            assert part.splits <= -(-depth // 64)
            assert part.rows % (16 * part.splits) == 0


@pytest.mark.parametrize(
    ("variant", "k", "dtype", "reason"),
    [("awq4", 128, BF16, "AWQ"), ("uint4", 40, BF16, "multiples of 32"), (NF4, 128, torch.float32, "bf16 and fp16")],
)
def test_declines(variant, k, dtype, reason, launched):
    w = random_weight(variant, 8, k)
    with declined(reason):
        ops.quantized_linear(zeros(300, k, dtype=dtype), w, backend="cuda")
    with declined(reason):
        quantized_input_gradient(zeros(300, 8, dtype=dtype), w, None, backend="cuda")
    assert not Quantized(w, dtype).stays_packed(zeros(300, k, dtype=dtype))
    assert not Quantized(w, dtype).stays_packed(zeros(300, 8, dtype=dtype), transposed=True)


def test_scales_that_are_trained_are_left_to_the_reference(launched):
    w = random_weight("uint4", 8, 128)
    w.scales.requires_grad_()
    with declined("scales"):
        ops.quantized_linear(zeros(300, 128), w, backend="cuda")
    ops.quantized_linear(zeros(300, 128), w).sum().backward()
    assert w.scales.grad is not None
    assert not launched


@pytest.mark.parametrize(
    ("variant", "m", "n", "is_packed"),
    [
        (NF4, 64, 3584, True),
        (NF4, 192, 3584, True),
        (NF4, 1024, 3584, False),
        (NF4, 256, 512, False),
        (NF4, 512, 18944, True),
        (NF4, 4096, 18944, False),
        ("uint4", 1024, 18944, True),
        ("uint4", 4096, 18944, False),
    ],
)
def test_auto_takes_it_where_it_measured_faster(variant, m, n, is_packed, launched):
    packed, (x, grad) = Quantized(random_weight(variant, n, 3584), BF16), (zeros(1).expand(m, k) for k in (3584, n))
    assert (packed.stays_packed(x), packed.stays_packed(grad, transposed=True)) == (is_packed, is_packed)
    assert tilegym.explain(ops.quantized_linear, x, packed.values).op.startswith("quantized") == is_packed
    with tilegym.use_backend("pytorch"):
        assert not packed.stays_packed(grad, transposed=True)


def test_both_passes_have_plans(launched, only_plans):
    w, x, bias = random_weight(NF4, 3584, 3584), zeros(2, 90, 3584).requires_grad_(), zeros(3584).requires_grad_()
    for _ in range(RECORDED_CALL):
        ops.quantized_linear(x, w, bias).sum().backward()
    first = launched[: len(launched) // RECORDED_CALL]
    launched.clear()
    with only_plans():
        ops.quantized_linear(x, w, bias).sum().backward()
    assert launched == first
    assert directions(first) == [0, 1]


@pytest.mark.parametrize(("compiler", "dynamic"), [("eager", None), ("aot_eager", None), ("aot_eager", True)])
def test_both_passes_compile(compiler, dynamic, launched):
    torch.compiler.reset()
    w, x = random_weight(NF4, 3584, 3584), zeros(180, 3584).requires_grad_()
    compiled = torch.compile(lambda x: ops.quantized_linear(x, w), backend=compiler, fullgraph=True, dynamic=dynamic)
    for rows in (180, 170):
        launched.clear()
        compiled(x[:rows].detach().requires_grad_()).sum().backward()
        assert directions(launched) == [0, 1]


def test_an_input_gradient_can_be_part_of_a_plan(launched, only_plans):
    packed, add = Quantized(random_weight(NF4, 3584, 3584), BF16), planned(Quantized.add_input_gradient)
    for _ in range(RECORDED_CALL):
        add(packed, zeros(180, 3584), zeros(180, 3584))
    with only_plans():
        add(packed, zeros(180, 3584), zeros(180, 3584))
    assert directions(launched) == [1] * (RECORDED_CALL + 1)


def test_an_input_gradient_goes_through_scratch_in_runs(monkeypatch, only_plans):
    monkeypatch.setattr(unpacking, "SCRATCH_BYTES", 2**14)
    packed, add = Quantized(random_weight(NF4, 70, 128), torch.float32), planned(Quantized.add_input_gradient)

    def check_once():
        total, grad = torch.randn(9, 128), torch.randn(9, 70)
        expected = total + grad @ matrix
        assert add(packed, total, grad) is total
        torch.testing.assert_close(total, expected)

    matrix = packed.dequantize()
    for _ in range(RECORDED_CALL):
        check_once()
    with only_plans():
        check_once()
    assert not packed.add_input_gradient(torch.zeros(9, 128), torch.ones(9, 70, requires_grad=True)).requires_grad


@on_hopper
@pytest.mark.parametrize(("variant", "dtype"), [*zip(SERVED, itertools.cycle((BF16, FP16))), (NF4, FP16)], ids=str)
def test_weights_round_as_dequantize_does(variant, dtype):
    w = weight(variant, 144, 288).narrow_rows(5, 144)
    expected = ops.dequantize(w, dtype, backend="pytorch" if w.nested is None else "cuda")  # which fuses a multiply-add
    ones = [torch.eye(size, dtype=dtype, device="cuda") for size in w.shape]
    picked = (
        quantized_input_gradient(ones[0], w, None, backend="cuda"),
        ops.quantized_linear(ones[1], w, backend="cuda").T,
    )
    torch.testing.assert_close(picked, (expected, expected), rtol=0, atol=0)


@on_hopper
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(33, 1, 32), (129, 1003, 1056), (256, 512, 3584), (512, 3584, 3584), (500, 18944, 1024), (2309, 4112, 1120)],
)
def test_shapes_in_both_passes(m, n, k):
    bias, residual = randn(n).requires_grad_(), randn(m, n).requires_grad_()
    check_gradients(ops.quantized_linear, randn(m, k), weight(NF4, n, k), bias, residual=residual)
    check(quantized_input_gradient, randn(m, n), weight(NF4, n, k), randn(m, k))


@on_hopper
@pytest.mark.parametrize(
    ("rows", "sharers", "splits"), [(128, 1, 1), (192, 1, 4), (256, 1, 2), (256, 2, 1), (192, 2, 4)]
)
def test_every_tiling_repeats_bit_for_bit(rows, sharers, splits, monkeypatch):
    def parts(_, m, n, depth):
        tiles = configs.count_tiles(m, n, rows * sharers)
        return (configs.Part(rows, sharers, splits, tiles if splits > 1 else 3, 0, tiles),)

    monkeypatch.setattr(configs, "parts", parts)
    w, x, residual = weight(NF4, 1000, 1056), randn(700, 1056), randn(700, 1000)
    first = check(ops.quantized_linear, x, w, residual=residual)
    for _ in range(20):
        assert_identical(ops.quantized_linear(x, w, residual=residual, backend="cuda"), first)


@on_hopper
@pytest.mark.parametrize(("m", "n", "activation"), [(40, 67, "gelu"), (300, 1000, "gelu_tanh"), (520, 18944, "silu")])
def test_gate_and_qkv(m, n, activation):
    x, weights = randn(m, 1024), [weight("uint4-zeros", n, 1024) for _ in range(2)]
    check(ops.quantized_gated_linear, x, *weights, activation=activation, norm_weight=randn(1024))
    check(ops.quantized_qkv, x, *weights, weights[0].narrow_rows(3, 43), randn(n), randn(n), randn(40))
    check_gradients(ops.quantized_gated_linear, x, *weights, activation=activation)


@on_hopper
def test_strided_empty_and_single_rows():
    w = weight(NF4, 72, 256)
    check(ops.quantized_linear, off_by_one(randn(70, 256)), w, randn(144)[::2], residual=randn(72).expand(70, -1))
    check(ops.quantized_linear, randn(70, 512)[:, 256:], w._replace(codes=off_by_one(w.codes)))
    check(quantized_input_gradient, randn(72, 70).T, w, randn(70, 512)[:, ::2])
    check_gradients(ops.quantized_linear, randn(1, 256), w, norm_weight=randn(256))
    total = randn(70, 256)
    assert_identical(quantized_input_gradient(randn(70, 0), w.narrow_rows(0, 0), total, backend="cuda"), total)
    assert quantized_input_gradient(randn(0, 72), w, None, backend="cuda").shape == (0, 256)


@on_hopper
def test_a_graph_holds_both_passes_and_no_unpacked_weight():
    packed, x = Quantized(weight(NF4, 3584, 3584), BF16), randn(180, 3584)

    def passes():
        return packed.add_input_gradient(x.clone(), packed.linear(x, None, None, None))

    with tilegym.use_backend("auto"):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        passes()
        assert torch.cuda.max_memory_allocated() - before < 4 * x.nbytes
        with capturing() as graph:
            result = passes()
    x.normal_()
    graph.replay()
    matrix = packed.dequantize()
    exact = x.double() + x.double() @ matrix.double().T @ matrix.double()
    assert_close(result, exact, pytorch=x + x @ matrix.T @ matrix)
