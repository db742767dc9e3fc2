import subprocess
import sys

import pytest
import torch

import tilegym
from tilegym import ops
from tilegym.backend import plans
from tilegym.backend.op import get_op
from tilegym.configs import Gpu
from tilegym.kernels.cuda import registration
from tilegym.kernels.cuda.rows import MAX_ROW_BYTES
from tilegym.testing.emulator import H100, standing_in

pytestmark = pytest.mark.usefixtures("launched")


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def declined(reason):
    return pytest.raises(NotImplementedError, match=f"backend 'cuda' declines: .*{reason}")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("window", 4),
        ("softcap", 30.0),
        ("sinks", zeros(2)),
        ("key_mask", zeros(1, 8, dtype=torch.bool)),
        ("kv_lens", torch.tensor([3])),
        ("q_offset", torch.tensor([3])),
        ("segment_ids", zeros(1, 8, dtype=torch.int32)),
        ("bias", zeros(8, 8)),
        ("alibi_slopes", zeros(2)),
        ("scale", 0.0),
        ("scale", -1.0),
    ],
)
def test_attention_options(name, value):
    with declined(f"`{name}`"):
        ops.attention(*zeros(3, 1, 2, 8, 64), **{name: value}, backend="cuda")


@pytest.mark.parametrize(
    ("n", "k", "options", "reason"),
    [
        (8, 256, {"block_size": (64, 128)}, "128x128"),
        (8, 16, {"output_dtype": torch.float32}, "bf16 or fp16"),
        (8, 24, {}, "multiple of 16"),
        (12, 16, {}, "multiple of 8"),
    ],
)
def test_float8_products(n, k, options, reason):
    A, B = (zeros(rows, k, dtype=torch.float8_e4m3fn) for rows in (4, n))
    with declined(reason):
        ops.w8a8_block_fp8_matmul(A, B, zeros(4, -(-k // 128)), zeros(1, -(-k // 128)), **options, backend="cuda")


@pytest.mark.parametrize(
    ("b", "reason"),
    [
        (zeros(16, 16).T, "float8_e4m3fn only"),
        (zeros(16, 16, dtype=torch.float8_e5m2).T, "float8_e4m3fn only"),
        (zeros(16, 16, dtype=torch.float8_e4m3fn), "dense along K"),
        (zeros(8, 16, dtype=torch.float8_e4m3fn).T, "N that is a multiple of 16"),
    ],
)
def test_plain_products(b, reason):
    with declined(reason):
        ops.matmul(zeros(4, 16, dtype=b.dtype), b, backend="cuda")


@pytest.mark.parametrize(
    ("q", "v", "reason"),
    [
        (zeros(1, 2, 8, 64, dtype=torch.float32), zeros(1, 2, 8, 64, dtype=torch.float32), "bf16 and fp16"),
        (*zeros(2, 1, 2, 8, 64, dtype=torch.float8_e4m3fn), "bf16 and fp16"),
        (*zeros(2, 1, 2, 8, 100), "head dims"),
        (*zeros(2, 1, 2, 8, 160), "head dims"),
        (zeros(1, 2, 8, 128), zeros(1, 2, 8, 64), "head dims"),
        (zeros(1, 2, 8, 64), zeros(1, 2, 64, 8).mT, "dense features"),
        (zeros(1, 2, 8, 64), zeros(1, 2, 8, 65)[..., :64], "multiples of 16 bytes"),
        (zeros(1, 2, 8, 64), zeros(1, 1, 8, 64).expand(1, 2, 8, 64), "positive multiples"),
        (*zeros(2, 1, 2, 8, 512).requires_grad_(), "head dims"),
    ],
)
def test_attention_tensors(q, v, reason):
    with declined(reason):
        ops.attention(q, q, v, backend="cuda")


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (zeros(2, 50257), "multiples of 16 bytes"),
        (zeros(2, 65)[:, :64], "multiples of 16 bytes"),
        (zeros(2, 128)[:, ::2], "dense rows"),
        (zeros(1, MAX_ROW_BYTES // 2 + 8), "a row of up to"),
        (zeros(1, 8).expand(2**28, 8), "rows"),
        (zeros(2, 64, dtype=torch.float64), "float64"),
    ],
)
def test_rows(x, reason):
    with declined(reason):
        ops.softmax(x, backend="cuda")
    with declined(reason):
        ops.cross_entropy(x, torch.tensor(0).expand(x.shape[0]), backend="cuda")


@pytest.mark.parametrize("shape", [(), (64, 64)])
def test_softmax_along_another_dim(shape):
    with declined("last dim"):
        ops.softmax(zeros(*shape), dim=0, backend="cuda")


def test_the_checks_can_be_traced(launched):
    def calls(x, target):
        rows = ops.attention(x, x, x, causal=True, backend="cuda").flatten(0, 2)
        return ops.cross_entropy(ops.softmax(rows, backend="cuda"), target, backend="cuda")

    torch.compile(calls, fullgraph=True, dynamic=True, backend="eager")(zeros(2, 3, 8, 64), torch.arange(48))
    assert [kernel.name for kernel in launched] == ["attention", "softmax", "cross_entropy_forward"]


@pytest.mark.parametrize("features", [128, 256])
def test_training_attention_has_plans_and_can_be_traced(features, launched, only_plans, monkeypatch):
    monkeypatch.setattr(plans, "RECORDED_CALL", 1)

    def launches_of(attention):
        launched.clear()
        x = zeros(2, 300, 4, features).requires_grad_()
        attention(*x.transpose(1, 2).split([2, 1, 1], 1), causal=True, backend="cuda").sum().backward()
        return [kernel.name for kernel in launched]

    expected = launches_of(ops.attention)
    assert (expected[:2], expected[-1]) == (["attention", "prepare"], "add_up")
    with only_plans():
        assert launches_of(ops.attention) == expected
    compiled = torch.compile(lambda *a, **k: ops.attention(*a, **k), fullgraph=True, dynamic=True, backend="aot_eager")
    assert launches_of(compiled) == expected


@pytest.mark.parametrize(
    ("cuda", "arch", "reason"), [("13.0", 80, "sm_80"), ("13.0", 100, "sm_100"), (None, 90, "NVIDIA")]
)
def test_other_gpus(cuda, arch, reason, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(registration, "describe_gpu", lambda index: Gpu.typical(arch))
    assert reason in registration.gpu_problem(0)


def test_the_package_loads_without_cuda_python_and_says_how_to_get_it():
    program = (
        "import sys, torch; sys.modules['cuda.core'] = sys.modules['cuda.bindings'] = None; "
        "import tilegym.kernels.cuda as backend; print(backend.unavailable_reason()); "
        "print(backend.registration.compiler_problem())"
    )
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert ["pip install '.[cuda]'" in line for line in printed.splitlines()] == [True, True]


@pytest.mark.parametrize("trains", [False, True])
def test_autos_choice_of_it_can_be_traced(trains):
    launched, x = [], zeros(1, 2, 1024, 96).requires_grad_(trains)
    with standing_in(H100, cutile=print, cuda=lambda grid, kernel, arguments: launched.append(kernel.name)):
        torch.compile(lambda x: ops.attention(x, x, x, causal=True), fullgraph=True, backend="aot_eager")(x)
    assert launched == ["attention"]


def test_auto_takes_long_prompts_of_an_odd_head_dim():
    with standing_in(H100, cutile=print, cuda=print):
        answers = [tilegym.explain("attention", *zeros(3, 1, 2, n, 96), causal=True) for n in (256, 4096)]
    assert [answer.backend for answer in answers] == ["cutile", "cuda"]


@pytest.mark.parametrize(
    ("tokens", "features", "options", "expected"),
    [
        *((2048, features, {"causal": True}, "cuda") for features in (64, 96, 128, 256)),
        (300, 128, {"return_lse": True}, "cuda"),
        (20, 128, {}, "cutile"),
        (2048, 192, {}, "cutile"),
        (2048, 128, {"window": 100}, "cutile"),
    ],
    ids=str,
)
def test_what_auto_trains_on(tokens, features, options, expected):
    with standing_in(H100, cutile=print, cuda=print):
        plan = tilegym.explain("attention", *zeros(3, 1, 2, tokens, features).requires_grad_(), **options)
    assert plan.backend == expected


def test_a_ranking_for_heads_of_128_does_not_cover_narrower_ones():
    op = get_op("attention")
    names = [op.bucket(tuple(zeros(3, 1, 2, 8, width)), {}) for width in (96, 128)]
    assert names == ["attention bfloat16 16x16x16 by 96x96", "attention bfloat16 16x16x16 by 128x128"]
