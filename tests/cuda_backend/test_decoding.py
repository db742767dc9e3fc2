"""The kernels of a step that decodes one row or a few: its products, its attention and its experts."""

import contextlib
import math

import pytest
import torch

import tilegym
from tests.calls.moe_step import shared_expert, sure_router
from tests.cuda_backend.helpers import check
from tests.cuda_backend.test_compiling import assert_builds_cleanly
from tests.cuda_backend.test_declines import declined, zeros
from tests.cuda_backend.test_quantized import SHARED_BYTES, on_hopper
from tests.helpers import DEVICE, assert_identical, capturing, off_by_one, randn, tensor
from tests.ops.test_attention_step import check_drafts, drafts, inputs, step
from tilegym import ops
from tilegym.backend.launching import chained
from tilegym.configs.cuda import few_rows
from tilegym.configs.cuda import row_stream as configs
from tilegym.testing import assert_close
from tilegym.testing.accuracy import exact_result, relative_error
from tilegym.testing.emulator import H100, standing_in


def weight(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE, dtype=dtype).mul_(shape[-1] ** -0.5)


def paged(positions, heads, width, page=16, entries=32, dtype=torch.bfloat16):
    """`attention_step`'s arguments and its table. Page 0 is nobody's."""
    args = inputs(positions, 1, heads, width, dtype)
    pool = randn(1 + len(positions) * entries, 2, page, heads[1], width, dtype=dtype)
    args[3:6] = (*(pages.transpose(1, 2) for pages in pool.unbind(1)), args[5].int())
    return args, torch.randperm(len(pool) - 1, device=DEVICE).view(-1, entries).int() + 1


def check_step(args, **options):
    results = step(*args, **options, backend="cuda")
    others = step(*args, **options, backend="pytorch"), exact_result(step, *args, **options)
    for actual, pytorch, exact in zip(results, *others, strict=True):
        assert_close(actual, exact, pytorch=pytorch)
        for row in range(len(actual) if actual is results[0] else 0):  # a short row's large values would hide the rest
            assert_close(actual[row], exact[row], pytorch=pytorch[row])
    return results


def moe_arguments(experts, hidden, inner, top_k, dtype=torch.bfloat16):
    layers = (weight(experts, 2 * inner, hidden, dtype=dtype), weight(experts, hidden, inner, dtype=dtype))
    x, gains = randn(1, hidden, dtype=dtype, scale=0.1), randn(hidden, dtype=dtype)
    return [x, gains, 1e-6, sure_router(experts, hidden, dtype), *layers, top_k]


@on_hopper
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [
        *((m, 1, 8, torch.float16) for m in (1, 2)),
        *((m, 133, 1032, torch.bfloat16) for m in (1, 5)),
        *((m, 70001, 896, torch.bfloat16) for m in (1, 8)),
        (1, 900, 32768, torch.float16),
        (7, 5000, few_rows.DEEPEST, torch.float16),
    ],
    ids=str,
)
def test_products(m, n, k, dtype):
    x, gains, w = randn(m, k, dtype=dtype), randn(k, dtype=dtype), weight(2, n, k, dtype=dtype)
    bias, residual = randn(n, dtype=dtype), randn(m, n, dtype=dtype)
    check(ops.linear, x, w[0], bias, activation="gelu", residual=residual)
    check(ops.norm_gated_linear, x, gains, 0.5, *w, offset=1.0)
    check(ops.norm_qkv, x, gains, 1e-6, w[0], w[1, :7], w[1, -200:], bias, None, bias[-200:].clone())


@on_hopper
@pytest.mark.parametrize(
    ("width", "dtype"), [(8, torch.float16), (3592, torch.bfloat16), (8192, torch.float16)], ids=str
)
def test_the_norm_of_a_branch(width, dtype):
    check(ops.rms_norm_add, *randn(2, 1, width, dtype=dtype), randn(width, dtype=dtype), 0.5, offset=1.0)


@on_hopper
@pytest.mark.parametrize("rows", [1, 3])
def test_a_norm_stays_within_fp16(rows):
    x, gains = randn(rows, 2048, dtype=torch.float16, scale=1e4), randn(2048, dtype=torch.float16, scale=20)
    for scale in (1, 1e-8):
        check(ops.norm_linear, (x.float() * scale).half(), gains, 0.0, weight(50, 2048, dtype=torch.float16))


@on_hopper
def test_products_copy_what_starts_off_a_boundary():
    x, gains, w = randn(1, 1, 256), randn(256), weight(40, 256)
    with chained():
        for op, args in ((ops.norm_linear, (x, gains, 1e-6, w)), (ops.gated_linear, (x, w, -w))):
            shifted = [off_by_one(each) if torch.is_tensor(each) else each for each in args]
            assert_identical(op(*shifted, backend="cuda"), check(op, *args))


@on_hopper
@pytest.mark.parametrize(
    ("heads", "width", "page", "dtype"),
    [((14, 2), 64, 16, torch.bfloat16), ((20, 1), 128, 48, torch.float16), ((4, 2), 256, 16, torch.bfloat16)],
    ids=str,
)
def test_attention_around_tiles_and_past_the_end_of_the_cache(heads, width, page, dtype):
    args, table = paged([0, 1, 15, 16, 300, 511, 512, 1055, 1056, 3000], heads, width, page, 1056 // page, dtype)
    for window in (None, 40):
        check_step(args, block_table=table, window=window)


@on_hopper
@pytest.mark.parametrize(("width", "rotary", "interleaved"), [(128, 64, True), (256, 64, False), (64, 48, False)])
def test_attention_options(width, rotary, interleaved):
    args, table = paged([0, 77, 400], (12, 2), width)
    angles = randn(3, rotary // 2).repeat(1, 2)
    args[0], gate = randn(3, 12, 2 * width).chunk(2, -1)
    options = {"q_norm_weight": randn(width), "k_norm_weight": randn(width), "eps": 0.1, "offset": 1.0, "gate": gate}
    options |= {"scale": 0.05, "softcap": 3.0, "sinks": randn(12), "interleaved": interleaved}
    check_step([*args[:6], angles.cos(), angles.sin()], block_table=table, **options)


@on_hopper
@pytest.mark.parametrize(("heads", "width", "count"), [((14, 2), 64, 2), ((20, 2), 128, 8), ((4, 2), 256, 5)], ids=str)
def test_a_drafts_tokens_see_each_other(heads, width, count):
    args, options = drafts([0, 13, 509, 700], count, heads, width)
    norms = {"q_norm_weight": randn(width), "k_norm_weight": randn(width), "window": 3}
    for more in ({}, norms):
        check_drafts(args, options | more, "cuda")


@on_hopper
def test_attention_hides_nan_only_out_of_sight_and_stays_in_bounds():
    args, table = paged([37, -1, -(2**31)], (14, 2), 64)
    table[0, 3:], table[1, -1], table[2, 0] = 0, 2**31 - 1, -5
    table[0, :3] = tensor([1, 2, 3])
    expected = check_step(args, block_table=table)[0]
    for cache in args[3:5]:
        cache[0] = cache[3, :, 5:] = math.nan
    assert_identical(step(*args, block_table=table, backend="cuda")[0], expected)
    args[3][2, 0, 0, 0] = math.nan
    is_nan = step(*args, block_table=table, backend="cuda")[0][0].isnan().all(1)
    assert is_nan.tolist() == [True] * 7 + [False] * 7


@on_hopper
@pytest.mark.parametrize(
    ("sizes", "shared", "parts", "normalize"),
    [
        ((128, 2048, 768, 8), 0, 0, True),
        ((256, 1024, 512, 8), 512, 4, True),
        ((60, 264, 1408, 4, torch.float16), 5632, 3, False),
        ((3, 64, 8, 3), 8, 4, False),
    ],
    ids=str,
)
def test_experts(sizes, shared, parts, normalize):
    args = moe_arguments(*sizes)
    options = dict(list(shared_expert(sizes[1], shared or 8, args[0].dtype).items())[:parts])
    for sign in (1, -1):
        check(ops.moe_step, sign * args[0], *args[1:], normalize=normalize, offset=1.0, **options)


@on_hopper
def test_of_equal_experts_the_first_are_chosen_and_nan_is_not_hidden():
    args = moe_arguments(3, 64, 8, 2)
    args[3].zero_()
    args[4][2] = math.nan
    check(ops.moe_step, *args)
    args[3][1] = math.nan
    assert ops.moe_step(*args, backend="cuda").isnan().all()


@on_hopper
def test_a_chain_gives_the_bits_of_launches_in_turn():
    """A kernel that read before its wait would get NaN or an older result."""
    (x, gains, _, _, *experts), square = moe_arguments(16, 2048, 512, 4), weight(2048, 2048)
    shared, steps = shared_expert(2048, 512), [paged([400], (16, 4), 128) for _ in range(6)]

    def layers(backend):
        stream = x
        for args, table in steps:
            rows = ops.norm_qkv(stream, gains, 1e-6, square, *square.split(512)[:2], backend=backend)
            heads = (row.unflatten(1, (-1, 128)) for row in rows)
            mixed = ops.attention_step(*heads, *args[3:], block_table=table, backend=backend).flatten(1)
            inner = ops.norm_gated_linear(mixed, gains, 1e-6, square, square, backend=backend)
            stream = ops.linear(inner, square, residual=stream, backend=backend)
            stream = ops.rms_norm_add(stream, x, gains, 1e-6, backend=backend)
            stream = ops.moe_step(stream, gains, 1e-6, square[:16], *experts, **shared, backend=backend)
        return stream

    layers("cuda")
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)  # its fills would come between the kernels
    with capturing() as graph, chained():
        actual = layers("auto")
    torch.use_deterministic_algorithms(is_deterministic)
    for _ in range(20):
        x.normal_()
        graph.replay()
        assert_identical(actual.clone(), layers("cuda"))
    assert relative_error(actual, x) > 0.1


def a_layer(hidden, heads, width, **options):
    x, gains, w = zeros(1, hidden), zeros(hidden), zeros(8, hidden)
    q, k, cache, angles = (
        zeros(1, heads[0], width),
        zeros(1, heads[1], width),
        zeros(2, heads[1], 16, width),
        zeros(1, 64),
    )
    table = zeros(1, 32, dtype=torch.int32)
    ops.norm_qkv(x, gains, 1e-6, w, w, w, **options)
    norms = {"q_norm_weight": q[0, 0], "k_norm_weight": q[0, 0], "gate": q}
    ops.attention_step(q, k, k, cache, cache, table[0, :1], angles, angles, block_table=table, **norms, **options)
    ops.linear(x, w, **options)
    ops.rms_norm_add(x, x, gains, 1e-6, **options)
    shared = {"shared_gate_weight": w, "shared_up_weight": w, "shared_down_weight": w.T.contiguous()}
    ops.moe_step(x, gains, 1e-6, w, zeros(8, 128, hidden), zeros(8, hidden, 64), 8, **shared, **options)


@pytest.mark.parametrize("sizes", [(896, (14, 2), 64), pytest.param((2048, (16, 2), 256), marks=pytest.mark.thorough)])
def test_a_layer_builds_with_no_spills(sizes, launched):
    a_layer(*sizes, backend="cuda")
    assert len(launched) == 7
    for kernel in launched:
        assert_builds_cleanly(kernel)


@pytest.mark.parametrize(
    ("hidden", "width"), [(896, 64), (3584, 128), pytest.param(few_rows.DEEPEST, 256, marks=pytest.mark.thorough)]
)
def test_a_drafts_layer_takes_them_and_builds_with_no_spills(hidden, width, launched):
    x, gains, w, q = zeros(8, hidden), zeros(hidden), zeros(2000, hidden), zeros(8, 2, width)
    cache, table = zeros(2, 2, 16, width), zeros(8, 32, dtype=torch.int32)
    options = {"block_table": table, "query_length": 8, "q_norm_weight": q[0, 0], "k_norm_weight": q[0, 0]}
    with chained():
        ops.norm_qkv(x, gains, 1e-6, w, w, w)
        ops.attention_step(q, q, q, cache, cache, table[0, :8], q[:, 0], q[:, 0], **options)
        ops.norm_gated_linear(x, gains, 1e-6, w, w)
    assert [kernel.name for kernel in launched] == ["project_rows", "attention_of_step", "project_rows"]
    for kernel in launched:
        assert_builds_cleanly(kernel)


@pytest.mark.parametrize("depth", [8, 896, 1032, 3584, 5120, few_rows.DEEPEST])
@pytest.mark.parametrize("results", [1, 133, 262208])
def test_every_layout_of_a_few_rows_covers_its_product_and_fits(results, depth):
    team, layout = few_rows.layout(H100, results, 2, depth)
    assert (team.warps - 1) * team.width < depth <= team.warps * team.width
    assert team.warps <= configs.WARPS
    assert layout.shared_bytes < SHARED_BYTES


@pytest.mark.parametrize(("mode", "backend"), [(chained, "cuda"), (contextlib.nullcontext, "cutile")])
def test_auto_takes_them_only_in_a_chain(mode, backend):
    with standing_in(H100, cutile=lambda *_: None, cuda=lambda *_: None), mode(), tilegym.record_calls() as calls:
        a_layer(896, (14, 2), 64)
    assert {served for _, served in calls} == {backend}


@pytest.mark.parametrize("depth", [8, 896, 1032, 3584, 18944, configs.DEEPEST])
@pytest.mark.parametrize("results", [1, 133, 18944, 262208])
def test_every_layout_covers_its_product_and_fits(results, depth):
    team = configs.team_for(depth)
    layout = configs.layout(H100, results, 2, team)
    assert (team.warps - 1) * team.width < depth <= team.warps * team.width
    assert layout.blocks <= results <= layout.blocks * layout.warps * 32
    assert layout.shared_bytes < SHARED_BYTES
    is_streamed = layout.stages * layout.warps * team.width * layout.blocks < 2 * results * depth
    assert not is_streamed or 2 * layout.shared_bytes > SHARED_BYTES  # or an early start could crowd its blocks


@pytest.mark.usefixtures("launched")
@pytest.mark.parametrize(
    ("x", "w", "reason"),
    [
        (zeros(9, 64), zeros(8, 64), "up to 8 rows"),
        (zeros(2, 8200), zeros(8, 8200), "one row"),
        (zeros(1, 64), zeros(0, 64), "nothing empty"),
        (zeros(1, 64).float(), zeros(8, 64).float(), "bf16 and fp16"),
        (zeros(1, 60), zeros(8, 60), "multiple of 8"),
        (zeros(1, 64), zeros(64, 8).T, "contiguous"),
    ],
)
def test_products_decline(x, w, reason):
    with declined(reason):
        ops.linear(x, w, backend="cuda")


@pytest.mark.usefixtures("launched")
def test_attention_declines_a_result_that_int32_cannot_index():
    rows, cache, table = 2**17 + 1, zeros(1, 1, 16, 256), zeros(1, 1, dtype=torch.int32)
    q, k, angles = (zeros(256).expand(rows, *heads, 256) for heads in ((64,), (1,), ()))
    positions = zeros(rows, dtype=torch.int32)
    with declined("indexes its result"):
        ops.attention_step(
            q, k, k, cache, cache, positions, angles, angles, block_table=table.expand(rows, 1), backend="cuda"
        )


@pytest.mark.usefixtures("launched")
def test_attention_and_experts_decline():
    args, table = paged([3], (4, 2), 64)
    changes = {
        "block_table": {"starts": args[5]},
        "int32": {"block_table": table.long()},
        "both of q and k": {"q_norm_weight": randn(64)},
        "one dtype": {"sinks": randn(4).float()},
        "16-byte": {"gate": off_by_one(args[0])},
    }
    for reason, options in changes.items():
        with declined(reason):
            step(*args, **{"block_table": table} | options, backend="cuda")
    for reason, sizes in {"512 experts": (513, 8, 8, 1), "that many experts": (20, 64, 8, 20)}.items():
        with declined(reason):
            ops.moe_step(*moe_arguments(*sizes), backend="cuda")
