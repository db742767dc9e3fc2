"""DDP, FSDP2, and tensor and context parallelism under torchrun; `ranks.py` does the comparing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


def ops_by_way(folder, ranks, *ways, **environment):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", "-m", "tests.transformers.ranks", str(folder), *ways]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-6000:]
    lines = [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("agrees:")]
    assert len(lines) == 2 * len(ways)
    return {way: {op for name, _, *ops in lines if name == way for op in ops} for way in ways}


def test_two_cpu_ranks_get_the_numbers_of_one_process(tmp_path):
    ways = ("ddp", "fsdp", "fsdp_then_patch", "tensor_parallel", "ddp_lora", "fsdp_lora")
    ran = ops_by_way(tmp_path, 2, *ways, CUDA_VISIBLE_DEVICES="")
    assert all(ops >= {"rms_norm", "rope", "attention"} for ops in ran.values())
    assert ran["ddp"] & ran["fsdp"] >= {"gated_linear", "fused_moe", "fused_linear_cross_entropy"}
    assert "cross_entropy" in ran["fsdp_then_patch"] & ran["tensor_parallel"]


@pytest.mark.gpu
def test_fsdp_on_the_gpu(tmp_path):
    ran = ops_by_way(tmp_path, min(2, torch.cuda.device_count()), "fsdp")
    assert ran["fsdp"] >= {"attention", "gated_linear", "fused_moe", "fused_linear_cross_entropy"}
