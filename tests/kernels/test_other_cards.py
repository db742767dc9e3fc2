"""`--rules-of`, which runs another card's tiles on the GPU that is present, or in the emulator."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.helpers import ON_GPU, check, check_gradients, gpu_under_test, randn, trainable
from tilegym import configs, ops, testing
from tilegym.backend.launching import chained
from tilegym.configs import Gpu, describe_gpu
from tilegym.configs.cutile import attention
from tilegym.configs.triton import AttentionTile
from tilegym.kernels.cuda.registration import gpu_problem
from tilegym.kernels.cutile.launch import Kernel
from tilegym.testing.cards import OTHER_ARCHS, rules_of


@pytest.fixture
def tiles(monkeypatch):
    """Each cuTile kernel's last config."""
    seen, launch = {}, Kernel.launch

    def note(kernel, blocks, tile, *arguments):
        seen[kernel.function.__name__] = tile
        launch(kernel, blocks, tile, *arguments)

    monkeypatch.setattr(Kernel, "launch", note)
    return seen


@pytest.mark.usefixtures("training")
def test_the_tiles_and_overlaps_are_those_of_the_card_under_test(tiles, request):
    card = request.config.getoption("--rules-of")
    gpu = Gpu.typical(int(card.removeprefix("sm_")) if card else gpu_under_test().arch)
    with torch.no_grad(), chained():
        check(ops.attention, *randn(3, 1, 1, 80, 48), causal=True)
        check(ops.linear, randn(1, 64), randn(8, 64))
    assert tiles["attention_prefill"] == attention.attention(gpu, 48, 48, 2)
    assert tiles["gemv"].starts_early == (gpu.arch == 90)


def test_the_option_reaches_a_test():
    name = f"{__file__}::{test_the_tiles_and_overlaps_are_those_of_the_card_under_test.__name__}"
    command = [sys.executable, "-m", "pytest", name, "--rules-of", "sm_86"]
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "rules forced: sm_86" in run.stdout


@pytest.mark.usefixtures("kernel_backend")
@pytest.mark.parametrize("arch", OTHER_ARCHS)
@pytest.mark.parametrize("features", [64, 128, 256])
def test_each_cards_attention_is_right(features, arch, tiles):
    with rules_of(arch), testing.poisoned_allocations() if ON_GPU else testing.emulate():
        check_gradients(ops.attention, *trainable(*randn(3, 1, 1, 150, features)), causal=True)
    launched = tuple(tiles[f"attention_{name}_gradients"] for name in ("query", "key"))
    assert launched == attention.attention_backward(Gpu.typical(arch), features, features, 2)


def test_a_real_gpu_loses_its_tables_and_cuda_and_keeps_its_compiler(monkeypatch):
    sizes = {"multi_processor_count": 114, "shared_memory_per_block_optin": 227 * 1024}
    h100 = SimpleNamespace(name="NVIDIA H100 PCIe", major=9, minor=0, **sizes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: h100)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    before = configs.forced_arch
    with rules_of(120):
        assert describe_gpu(0) == Gpu(120, 114, 99, "", real_arch=90)
        assert "for Hopper" in gpu_problem(0)
        assert AttentionTile(64, 64, 32, 32).fit_for(describe_gpu(0)).rows == 32  # Triton's fault there is avoided
    assert configs.forced_arch == before
    assert describe_gpu.cache_info().currsize == 0


@pytest.mark.parametrize("arch", [90, 75, "sm_86"])
def test_only_another_supported_card_can_be_forced(arch):
    with pytest.raises(ValueError, match="expected one of"), rules_of(arch):
        pass
