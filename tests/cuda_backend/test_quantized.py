"""What is particular to these kernels. On a Hopper GPU, `tests/ops/test_quantized.py` runs on them too."""

import dataclasses
import itertools
import re

import pytest
import torch

import tilegym
from tests.cuda_backend.helpers import check, randn
from tests.cuda_backend.test_declines import declined, zeros
from tests.helpers import assert_identical, capturing, off_by_one
from tilegym import ops
from tilegym.backend.launching import chained
from tilegym.backend.op import get_op
from tilegym.configs.cuda import quantized as configs
from tilegym.kernels.cuda import compiling, launch
from tilegym.testing.emulator import H100
from tilegym.testing.quantized import VARIANTS, random_weight

SERVED = [variant for variant in VARIANTS if variant != "awq4"]
SHARED_BYTES = 227 * 1024


def on_hopper(test):
    return pytest.mark.gpu(pytest.mark.usefixtures("hopper")(test))


def weight(variant, *shape, **options):
    return random_weight(variant, *shape, device="cuda", **options)


def build(kernel):
    """The bytes that it spills, and those of its static shared memory."""
    _, log = compiling.build(kernel.file, kernel.macros)
    assert "warning" not in log
    return int(re.search(r"(\d+) bytes spill stores", log)[1]), sum(map(int, re.findall(r"(\d+) bytes smem", log)))


@pytest.mark.parametrize(
    ("variant", "m", "k", "dtype"),
    [
        ("uint4", 1, 3584, torch.bfloat16),
        ("uint4", 16, 18944, torch.bfloat16),
        ("uint4-gptq", 1, 4096, torch.float16),
        ("codebook4-nested", 1, 3584, torch.bfloat16),
        ("e4m3-blocks", 1, 3584, torch.bfloat16),
        ("int8-zeros", 8, 2048, torch.float16),
    ],
    ids=str,
)
def test_products_build_with_no_spills(variant, m, k, dtype, launched):
    w, norm = random_weight(variant, 16, k), {"norm_weight": zeros(k)} if m == 1 else {}
    ops.quantized_gated_linear(zeros(m, k, dtype=dtype), w, w, **norm, backend="cuda")
    assert build(*launched)[0] == 0


@pytest.mark.parametrize(("k", "group"), [(3584, 128), (3584, 3584), (18944, 18944)])
def test_one_row_is_rounded_in_its_product_with_no_spills(k, group, launched):
    w = random_weight("e4m3", 16, k)
    ops.quantized_linear(zeros(1, k), w, norm_weight=zeros(k), fp8_group=group, backend="cuda")
    assert build(*launched)[0] == 0


@pytest.mark.parametrize("tokens", [1, 8])
def test_experts_and_unpacking_build(tokens, launched):
    w1, w2 = random_weight("mxfp4", 8, 64, 2880), random_weight("codebook4", 8, 2880, 32)
    ops.quantized_moe(zeros(tokens, 2880), w1, w2, zeros(tokens, 2), zeros(tokens, 2).long(), backend="cuda")
    ops.dequantize(w2, torch.bfloat16, backend="cuda")
    assert [kernel.name for kernel in launched] == ["experts", "experts", "combine", "dequantize"]
    assert all(build(kernel)[0] <= 64 for kernel in launched)


@pytest.mark.parametrize(("m", "k"), [(1, 5120), (32, 20480)])
@pytest.mark.parametrize(("variant", "group"), [("codebook4-nested", 32), ("uint8-zeros", 16)])
def test_the_largest_layouts_fit_in_shared_memory(variant, group, m, k, launched, monkeypatch):
    launches, layout = [], configs.projection(H100, m, (10**5,), k, 4 if "4" in variant else 8)
    monkeypatch.setattr(configs, "projection", lambda *_: layout._replace(tiles=configs.MOST_TILES))
    monkeypatch.setattr(launch.Kernel, "launch", lambda kernel, *args: launches.append((kernel, args[3])))
    w = random_weight(variant, 16, k, group=group)
    ops.quantized_gated_linear(zeros(m, k), w, w, **({"norm_weight": zeros(k)} if m == 1 else {}), backend="cuda")
    ((kernel, dynamic),) = launches
    assert build(kernel)[1] + dynamic <= SHARED_BYTES


@pytest.mark.parametrize("multiprocessors", [16, 114, 132])
def test_a_layout_covers_its_rows(multiprocessors):
    gpu = dataclasses.replace(H100, multiprocessors=multiprocessors)
    for m, bits, depth in itertools.product((1, 2, 9, 17, 32), (4, 8), range(32, 32769, 352)):
        if depth <= configs.deepest(m):
            layout = configs.projection(gpu, m, (depth // 7, 3), depth, bits)
            assert layout.tokens >= m
            assert layout.cluster * layout.warps * layout.pieces * 128 // bits >= depth
            assert layout.warps * layout.occupancy <= 20


def test_the_width_and_nearby_row_counts_compile_nothing(launched):
    for m, n in itertools.product(range(2, 9), (8, 100, 4000)):
        ops.quantized_linear(zeros(m, 256), random_weight("uint4", n, 256), backend="cuda")
    assert len(set(launched)) == 1


@pytest.mark.parametrize(
    ("m", "variant", "k", "options", "reason"),
    [
        (1, "awq4", 128, {}, "AWQ"),
        (1, "uint4", 40, {}, "multiples of 32"),
        (1, "e4m3", 128, {"group": 8}, "multiples of 16"),
        (1, "uint4", 32800, {}, "1 to 32768"),
        (17, "uint4", 20512, {}, "1 to 20480"),
    ],
)
def test_declines(m, variant, k, options, reason, launched):
    with declined(reason):
        ops.quantized_linear(zeros(m, k), random_weight(variant, 8, k, **options), backend="cuda")


def test_gains_and_routing_weights_in_float64_are_narrowed_first(launched):
    x, w, experts = zeros(1, 64), random_weight("uint4", 8, 64), random_weight("mxfp4", 4, 192, 64)
    w1, w2, wide = experts.narrow_rows(0, 128), experts.narrow_rows(128, 192), zeros(64, dtype=torch.float64)
    ops.quantized_linear(x, w, norm_weight=wide)
    ops.quantized_moe(x, w1, w2, wide[None, :2], zeros(1, 2).long())
    assert dict(launched[0].macros)["GAINS"] == dict(launched[-1].macros)["ROUTING"] == "f32"
    assert not launched[0].awaits_inputs  # or it could read the gains before they are written


def test_auto_asks_it_first_unless_the_experts_are_crowded(launched):
    w1, w2 = random_weight("mxfp4", 4, 64, 64), random_weight("mxfp4", 4, 64, 32)

    def chosen(tokens):
        routing = zeros(tokens, 2), zeros(tokens, 2).long()
        return tilegym.explain(ops.quantized_moe, zeros(tokens, 64), w1, w2, *routing).backend

    assert (chosen(32), chosen(33)) == ("cuda", "pytorch")
    assert get_op("quantized_linear").ranking[0].backend == "cuda"


@on_hopper
@pytest.mark.parametrize("variant", SERVED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_one_in_x_picks_out_each_weight(variant, dtype):
    w = weight(variant, 40, 256)
    picked = [ops.quantized_linear(rows, w, backend="cuda") for rows in torch.eye(256).to("cuda", dtype).split(32)]
    expected = ops.dequantize(w, dtype, backend="pytorch")
    roundings = 2 if w.codebook is not None else 0  # a codebook is rounded before its scale
    torch.testing.assert_close(torch.cat(picked).T, expected, rtol=roundings * torch.finfo(dtype).eps, atol=1e-7)


@on_hopper
@pytest.mark.parametrize("variant", ["uint4-zeros", "uint4-gptq", "e4m3-blocks", "codebook4-nested"])
@pytest.mark.parametrize(("m", "k"), [(1, 5120), (1, 8192), (1, 32768), (7, 18944), (16, 18944), (32, 18944)])
def test_rows_that_span_a_cluster(variant, m, k):
    x, n, norm = randn(m, k), 1003, {"norm_weight": randn(k)} if m == 1 else {}
    check(ops.quantized_linear, x, weight(variant, n, k), randn(n), residual=randn(m, n), **norm)


@on_hopper
@pytest.mark.parametrize("m", [1, 16, 32])
def test_many_tiles_for_each_block(m):
    check(ops.quantized_gated_linear, randn(m, 3584), weight("uint4", 40001, 3584), weight("uint4", 40001, 3584))


@on_hopper
@pytest.mark.parametrize(("tokens", "hidden"), [(1, 2880), (2, 7168), (50, 7168), (500, 256)])
def test_many_experts(tokens, hidden):
    w1, w2 = weight("mxfp4", 16, 192, hidden), weight("mxfp4", 16, hidden, 96)
    check(ops.quantized_moe, randn(tokens, hidden), w1, w2, randn(tokens, 4), torch.randint(17, (tokens, 4)).cuda())


@on_hopper
@pytest.mark.parametrize("m", [1, 16])
def test_a_chain_gives_what_plain_launches_do(m):
    x, up, down = randn(m, 1024), weight("uint4", 8192, 1024), weight("uint4", 1024, 8192)
    w1, w2, logits = weight("mxfp4", 8, 512, 1024), weight("mxfp4", 8, 1024, 256), weight("uint4", 8, 1024)

    def layers():
        stream = x
        for _ in range(6):
            inner = ops.quantized_linear(stream, up, backend="cuda")
            stream = ops.quantized_linear(inner, down, residual=stream, backend="cuda")
            routing = ops.topk_router(ops.quantized_linear(stream, logits, backend="cuda"), 2)
            stream = ops.quantized_moe(stream, w1, w2, *routing, limit=3.0, backend="cuda")
        return stream

    with chained():
        layers()
        with capturing() as graph:
            result = layers()
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert_identical(result, layers())


def test_a_product_does_not_start_early_after_a_copy_of_a_constant(launched):
    w, x = random_weight("int8", 16, 256), zeros(1, 256)
    shifted = w._replace(codes=off_by_one(w.codes))
    for weight, bias, gains in [(w, zeros(16), zeros(256)), (shifted, None, None), (w, zeros(32)[::2], None)]:
        ops.quantized_linear(x, weight, bias, norm_weight=gains, backend="cuda")
    ops.quantized_linear(x, w, norm_weight=off_by_one(zeros(256)), backend="cuda")
    assert [kernel.awaits_inputs for kernel in launched] == [True, False, False, False]
