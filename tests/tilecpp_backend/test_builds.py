"""The kernels build as their launchers call them, with no GPU."""

import ctypes
import re
import subprocess

import pytest
import torch

from tests.kernels.test_cubins import SHARED_MEMORY, shared_kib
from tests.tilecpp_backend.calls import CALLS, USUAL
from tilegym import ops
from tilegym.cli import main
from tilegym.configs import Gpu
from tilegym.kernels.tilecpp import compiling
from tilegym.testing.emulator import standing_in

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and compiling.find_nvcc() is None, reason="this GPU host has no nvcc for tiles"
)


def launches_of(arch, op, *args, **options):
    found = []
    with standing_in(Gpu.typical(arch), tilecpp=lambda _, kernel, arguments: found.append((kernel, arguments))):
        op(*(x.cpu() if isinstance(x, torch.Tensor) else x for x in args), **options, backend="tilecpp")
    return found


def parameter_sizes(cubin, folder):
    from triton import knobs

    (path := folder / "kernel.cubin").write_bytes(cubin)
    listing = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-elf", path], text=True)
    found = re.findall(r"Ordinal : (\w+)\s+Offset  : \w+\s+Size    : (\w+)", listing)
    return [size for _, size in sorted((int(place, 16), int(size, 16)) for place, size in found)]


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        pytest.param(name, arch, marks=() if name in USUAL and arch == 90 else pytest.mark.thorough)
        for arch in SHARED_MEMORY
        for name in CALLS
    ],
)
def test_a_kernel_builds_fits_and_takes_the_arguments_that_it_is_given(name, arch, tmp_path):
    op, args, options = CALLS[name]()
    launches = launches_of(arch, op, *args, **options)
    assert launches
    for kernel, arguments in launches:
        cubin = compiling.build(kernel.file, kernel.macros, arch)
        assert f".text.{kernel.name}\0".encode() in cubin
        assert shared_kib(cubin) <= SHARED_MEMORY[arch]
        given = [8 if x is None or isinstance(x, torch.Tensor) else ctypes.sizeof(x) for x in arguments]
        assert parameter_sizes(cubin, tmp_path) == given


@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=() if arch == 90 else pytest.mark.thorough) for arch in SHARED_MEMORY]
)
def test_fp32_products_have_a_kernel_for_torchs_tf32_setting(arch):
    op, args, _ = CALLS["fp32 matmul"]()
    cubins = []
    for precision in ("high", "highest"):  # the default goes last
        torch.set_float32_matmul_precision(precision)
        ((kernel, _),) = launches_of(arch, op, *args)
        cubins.append(compiling.build(kernel.file, kernel.macros, arch))
    assert cubins[0] != cubins[1]
    assert shared_kib(cubins[0]) <= SHARED_MEMORY[arch]


def test_what_is_precompiled_for_an_absent_card_serves_a_host_without_nvcc(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TILEGYM_CACHE_DIR", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(compiling, "build", lambda file, macros, arch: f"{file} {arch}".encode())
        assert main(["precompile", "Qwen2-7B", "--tilecpp", "sm_86"]) == 0
    assert "sm_86" in capsys.readouterr().out
    assert compiling.has_cubins_for(86)
    assert not compiling.has_cubins_for(90)

    monkeypatch.setattr(compiling, "find_nvcc", lambda: None)
    q, k, x = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((3, 28, 50, 128), (3, 4, 50, 128), (700, 3584)))
    for op, *args in ((ops.attention, q, k, k), (ops.matmul, x, x.new_empty(512, 3584).T)):
        ((kernel, _),) = launches_of(86, op, *args)
        assert compiling.cached_cubin(kernel.file, kernel.macros, 86) == f"{kernel.file} 86".encode()
    with pytest.raises(RuntimeError, match="cannot build one: it needs nvcc"):
        compiling.cached_cubin(kernel.file, kernel.macros, 90)
    assert main(["precompile", "Qwen2-7B", "--tilecpp", "sm_90"]) == 2
    assert "it needs nvcc" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--batch", "--max-prompt"])
def test_precompile_refuses_lengths_which_these_kernels_do_not_depend_on(option, capsys):
    assert main(["precompile", "Qwen2-7B", "--tilecpp", "sm_90", option, "8"]) == 2
    assert "any length" in capsys.readouterr().err
