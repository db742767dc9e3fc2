import re
import shutil

import pytest
import torch

from tilegym import ops
from tilegym.backend.launching import compile_ahead
from tilegym.kernels.cuda import compiling, launch
from tilegym.logger import warn_once

MACROS = (("ELEMENT", "bf16"), ("CLUSTER", 2), ("THREADS", 256))


def assert_builds_cleanly(kernel):
    cubin, log = compiling.build(kernel.file, kernel.macros)
    assert kernel.name.encode() in cubin
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}
    assert not re.search("Performance Loss|warning", log)  # such as that `wgmma` was serialised
    return log


@pytest.mark.parametrize(
    ("dtype", "features"),
    [(torch.bfloat16, 128), (torch.float16, 64), (torch.bfloat16, 72), (torch.bfloat16, 96), (torch.float16, 112)],
    ids=str,
)
def test_attention_builds(dtype, features, launched):
    ops.attention(*torch.zeros(3, 1, 2, 8, features, dtype=dtype), backend="cuda")
    # With fewer, the consumers would wait for ever for the registers that they ask for.
    assert "Used 168 registers" in assert_builds_cleanly(*launched)


@pytest.mark.parametrize(
    ("dtype", "features"),
    [(torch.bfloat16, 128), (torch.float16, 64), (torch.bfloat16, 80), (torch.bfloat16, 256)],
    ids=str,
)
def test_attentions_backward_pass_builds(dtype, features, launched):
    ops.attention(*torch.zeros(3, 1, 2, 8, features, dtype=dtype, requires_grad=True), backend="cuda").sum().backward()
    logs = {kernel.name: assert_builds_cleanly(kernel) for kernel in launched[features < 256 :]}
    wide = ["attention", "attention_backward_wide_keys", "attention_backward_wide_queries"]
    large = ["attention_backward"] if features < 256 else wide
    assert [name for name, log in logs.items() if "Used 168 registers" in log] == large


@pytest.mark.parametrize(
    ("rows", "block", "dtypes", "activation"),
    [
        (256, (128, 128), (torch.float8_e4m3fn, torch.bfloat16), "silu"),
        (256, (1, 256), (torch.float8_e4m3fn, torch.bfloat16), "gelu"),
        (8, (1, 256), (torch.float8_e5m2, torch.float16), "relu"),
    ],
    ids=str,
)
def test_the_scaled_float8_products_build(rows, block, dtypes, activation, launched):
    x, weight = (torch.zeros(size, 256, dtype=dtypes[0]) for size in (rows, 128))
    x_scales, scales = (torch.ones(size, 256 // block[1]) for size in (rows, 128 // block[0]))
    ops.w8a8_block_fp8_matmul(x, weight, x_scales, scales, block, dtypes[1], backend="cuda")
    gated = (x, weight, weight, x_scales, *[scales.to(dtypes[1])] * 2, block, dtypes[1])
    ops.w8a8_gated_matmul(*gated, activation=activation, backend="cuda")
    assert ["Used 168 registers" in assert_builds_cleanly(kernel) for kernel in launched] == [True, True]


def test_the_plain_float8_product_builds(launched):
    x = torch.zeros(256, 16, dtype=torch.float8_e4m3fn)
    ops.matmul(x, x.T, backend="cuda")
    assert "Used 168 registers" in assert_builds_cleanly(*launched)


@pytest.mark.parametrize(
    ("dtype", "classes", "options"),
    [
        (torch.bfloat16, 152064, {}),
        (torch.float16, 32000, {"softcap": 30.0}),
        (torch.float32, 256000, {"softcap": 30.0, "label_smoothing": 0.1}),
    ],
    ids=str,
)
def test_row_kernels_build(dtype, classes, options, launched):
    logits = torch.zeros(1, classes, dtype=dtype)
    ops.softmax(logits, backend="cuda")
    ops.cross_entropy(logits.requires_grad_(), torch.tensor([0]), **options, backend="cuda").backward()
    softmax, forward, backward = launched
    assert (forward.file, forward.macros) == (backward.file, backward.macros)
    assert_builds_cleanly(softmax)
    assert_builds_cleanly(backward)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_choosing_tokens_builds(dtype, launched):
    scores, delays = torch.zeros(1, 1024, dtype=dtype), torch.ones(1, 1024)
    ops.choose_tokens(scores, backend="cuda")
    ops.choose_tokens(scores, delays, temperature=0.7, backend="cuda")
    ops.choose_tokens(scores, delays, top_k=20, backend="cuda")
    assert len(set(launched)) == 3
    for kernel in launched:
        assert_builds_cleanly(kernel)


def test_lengths_compile_nothing(launched):
    for tokens in range(100, 300, 7):
        ops.attention(*torch.zeros(3, 1, 1, tokens, 64, dtype=torch.float16), causal=tokens % 2 == 0, backend="cuda")
    assert len(set(launched)) == 1


def test_lengths_compile_nothing_in_training(launched):
    for tokens in range(100, 3000, 700):
        x = torch.zeros(1, 2, tokens, 64, dtype=torch.float16, requires_grad=True)
        ops.attention(x, x[:, :1], x[:, :1], causal=tokens > 1000, backend="cuda").sum().backward()
    assert sorted(kernel.name for kernel in set(launched)) == ["add_up", "attention", "attention_backward", "prepare"]


def test_headers_in_the_current_folder_are_ignored(tmp_path, monkeypatch):
    (tmp_path / "rows.cuh").write_text("#error not ours")
    monkeypatch.chdir(tmp_path)
    assert compiling.build("softmax.cu", MACROS)[0].startswith(b"\x7fELF")


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """An empty cache, and a compiler that only lists what it is asked for."""
    asked = []
    monkeypatch.setenv("TILEGYM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiling, "build", lambda *job: (asked.append(job), (repr(job).encode(), ""))[1])
    warn_once.cache_clear()
    return asked


def test_a_cubin_is_built_once(builds, caplog):
    assert compiling.cached_cubin("softmax.cu", MACROS) == compiling.cached_cubin("softmax.cu", MACROS)
    assert len(builds) == 1
    assert not caplog.records


def test_what_a_cubin_is_kept_by(builds, tmp_path, monkeypatch):
    sources = shutil.copytree(compiling.SOURCES, tmp_path / "sources")
    monkeypatch.setattr(compiling, "SOURCES", sources)
    compiling.cached_cubin("softmax.cu", MACROS[1:])
    changes = (
        lambda: None,  # the macros
        lambda: (sources / "softmax.cu").write_text("another kernel"),
        lambda: (sources / "numbers.cuh").write_text("another header"),
        lambda: monkeypatch.setitem(compiling._OPTIONS, "arch", "sm_100a"),
        lambda: monkeypatch.setattr(compiling, "nvrtc_version", lambda: (99, 0)),
    )
    for change in changes:
        change()
        compiling.cached_cubin("softmax.cu", MACROS)
    assert len(builds) == 1 + len(changes)


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: old[:-1] + b"?"])
def test_a_damaged_cache_warns_once_and_is_mended(damage, builds, tmp_path, caplog):
    def both():
        return [compiling.cached_cubin(file, MACROS) for file in ("softmax.cu", "loss.cu")]

    sound = both()
    for path in (tmp_path / "cache" / "cubins").iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert both() == both() == sound
    assert (len(builds), len(caplog.records)) == (4, 1)


def test_a_cache_that_cannot_be_written_warns_once(builds, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file, so that not even root can write under it")
    for file in ("softmax.cu", "loss.cu"):
        assert compiling.cached_cubin(file, MACROS) == repr((file, MACROS)).encode()
    assert len(caplog.records) == 1


def test_compiling_ahead_fills_the_cache(builds, launched, tmp_path, monkeypatch):
    monkeypatch.setattr(launch, "_cubin", compiling.cached_cubin)
    compile_ahead(lambda: [ops.softmax(torch.zeros(rows, 64), backend="cuda") for rows in (1, 2)])
    assert not launched
    assert len(builds) == len(list((tmp_path / "cache" / "cubins").iterdir())) == 1
