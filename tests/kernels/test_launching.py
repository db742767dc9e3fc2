"""Compiling ahead, and chains of kernels that start early."""

import subprocess
import sys
import threading

import pytest
import torch
import triton

from tests.helpers import assert_identical, capturing, on_each_language, randn
from tilegym import ops
from tilegym.backend.launching import chained, compile_ahead
from tilegym.configs.triton import RowTile
from tilegym.kernels.cutile import compiling
from tilegym.kernels.triton import sums as triton_sums
from tilegym.kernels.triton.arrays import as_array
from tilegym.testing.cubins import collect_launches


def test_two_compiles_run_at_once_and_a_launch_finds_them(monkeypatch):
    with collect_launches(90) as launches:
        for width in (208, 240):
            ops.rms_norm(torch.empty(2, width), None, None, 0.5, backend="cutile")
    both_are_in, run_tileiras = threading.Barrier(2, timeout=60), compiling._run_tileiras

    def meet_and_run(*args, **kwargs):
        both_are_in.wait()
        return run_tileiras(*args, **kwargs)

    monkeypatch.setattr(compiling, "_run_tileiras", meet_and_run)
    monkeypatch.setattr(compiling._compile, "cache_lookup", lambda *_: None)
    threads = [threading.Thread(target=x.kernel.compile_beside_others, args=(x.signature, (9, 0))) for x in launches]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    monkeypatch.setattr(compiling._compile, "compile_tile", lambda *_: pytest.fail("it was compiled again"))
    assert len({launch.kernel._compile(launch.signature, None, (9, 0))[0] for launch in launches}) == 2


@pytest.mark.gpu
@pytest.mark.usefixtures("kernels")
def test_compiling_ahead_launches_nothing_and_leaves_nothing_to_compile(monkeypatch):
    x, results = randn(3, 176), []
    compile_ahead(lambda: results.append(ops.rms_norm(x, None, None, 0.5, backend="cutile")))
    assert results[0].isnan().all()
    monkeypatch.setattr(compiling._compile, "compile_tile", lambda *_: pytest.fail("it was compiled again"))
    assert ops.rms_norm(x, None, None, 0.5, backend="cutile").isfinite().all()


@pytest.mark.gpu
@on_each_language
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("batch", [1, 16])
def test_a_chain_gives_the_bits_of_launches_in_turn(batch):
    """A kernel that read before its wait would get NaN or an older result."""
    x, gains, square = randn(batch, 2048), randn(2048), randn(2048, 2048, scale=0.02)
    caches, table = randn(8, 2, batch, 4, 512, 128), randn(batch, 128)
    positions, experts = torch.full((batch,), 400, device="cuda"), (randn(8, 512, 2048), randn(8, 2048, 256))

    def layers():
        stream = x
        for cache in caches:
            heads = (
                y.unflatten(1, (-1, 128)) for y in ops.norm_qkv(stream, gains, 1e-6, square, *square.split(512)[:2])
            )
            out = ops.attention_step(*heads, *cache, positions, table, table).flatten(1)
            stream = ops.linear(ops.norm_gated_linear(out, gains, 1e-6, square, square), square, residual=stream)
            mixed = ops.fused_moe(stream, *experts, *ops.topk_router(ops.linear(stream, square[:8]), 2))
            stream = ops.rms_norm_add(mixed, stream, gains, 1e-6)
        return stream

    expected = layers()
    torch.use_deterministic_algorithms(False)  # its fills would come between the kernels
    with capturing() as graph, chained():
        actual = layers()
    for _ in range(20):
        graph.replay()
        assert_identical(actual, expected)


def test_what_is_compiled_ahead_serves_every_length():
    with collect_launches(90) as launches:
        for length in (20, 21, 32, 48):
            q, mask = torch.empty(2, length, 4, 64).transpose(1, 2), torch.empty(2, length, dtype=torch.int32)
            ops.attention(q, q, q, key_mask=mask, backend="cutile")
    assert len(launches) == 3
    general, *others = (launch.kernel.for_any_length(launch.signature) for launch in launches)
    assert others == [general, general]
    assert general.parameters[2].shape_divisible_by == (1, 1, 1, 16)  # the features are still loaded as vectors


def test_a_pipeline_that_does_not_fit_loses_stages_and_is_not_tried_again(monkeypatch):
    tried, kernel, x = [], triton_sums.sum_rows, as_array(torch.ones(4, 16))

    def run(*_, num_stages, **__):
        tried.append(num_stages)
        if num_stages > fitting:
            raise triton.OutOfResources(2, 1, "shared memory")

    monkeypatch.setattr(kernel.jit, "run", run)
    monkeypatch.setattr(kernel, "_too_large", {})
    fitting, tile = 2, RowTile(4, 16, stages=4)
    for _ in range(2):
        kernel._run(1, tile, [x, x, 4, 16])
    assert tried == [4, 3, 2, 2]
    fitting = 0
    with pytest.raises(triton.OutOfResources):
        kernel._run(1, tile, [x, x, 4, 16])


PRINT_CACHE_KEYS = """
import importlib, pkgutil, sys
from tilegym.kernels import triton
from tilegym.kernels.triton.launch import Kernel
modules = [importlib.import_module(f"{triton.__name__}.{x.name}") for x in pkgutil.iter_modules(triton.__path__)]
kernels = [x for module in modules for x in vars(module).values() if isinstance(x, Kernel)]
print(*sorted(x.jit.cache_key for x in kernels[:: int(sys.argv[1])]))
"""


def test_a_triton_kernels_cache_key_does_not_depend_on_what_ran_before():
    forward, backward = (
        subprocess.check_output([sys.executable, "-c", PRINT_CACHE_KEYS, step], text=True).split()
        for step in ("1", "-1")
    )
    assert len(forward) > 20
    assert forward == backward
