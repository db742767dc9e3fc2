"""Configs for many matrix products in one launch. `count` is how many, and `m` and `n` are a result's mean sides."""

from dataclasses import dataclass, replace

from tilegym.configs import Gpu
from tilegym.configs.cutile import GemmTile
from tilegym.configs.rules import tunable, vary

_SHAPES = (
    (128, 256, 8, 1, None),
    (256, 128, 8, 1, None),
    (128, 128, 8, 1, None),
    (128, 128, 4, 2, None),
    (64, 64, 4, 2, None),
)
_FIELDS = "m n warps occupancy cluster"
_LOADS = (vary("k", 32, 64), vary("latency", None, 3, 6, 10))


@dataclass(frozen=True)
class RaggedTile(GemmTile):
    slices_input: bool = False  # then a group's last tile multiplies zeros, but each tile waits for a TMA descriptor


@tunable(vary(_FIELDS, (256, 256, 8, 1, 2), *_SHAPES), *_LOADS, lengths=["count", "m", "n"])
def batched_gemm(gpu: Gpu, count: int, m: int, n: int, itemsize: int, aligned: bool) -> GemmTile:
    tile = _tile(gpu, count, m, n, itemsize, aligned)
    return GemmTile(256, 256, 64, warps=8, occupancy=1, cluster=2) if tile.n == 256 and m >= 1024 else tile


@tunable(vary(_FIELDS, *_SHAPES), *_LOADS, lengths=["count", "m"])
def grouped_gemm(gpu: Gpu, count: int, m: int, n: int, itemsize: int, aligned: bool) -> GemmTile:
    return _tile(gpu, count, m, n, itemsize, aligned)


@tunable(
    vary(_FIELDS, (256, 256, 8, 1, 2), *_SHAPES[:2], *_SHAPES[3:]),  # for sm_90, tileiras fails on 128x128 with 8 warps
    *_LOADS,
    vary("slices_input", True),
    lengths=["count", "m"],
)
def ragged_gemm(gpu: Gpu, count: int, m: int, n: int, itemsize: int, aligned: bool) -> RaggedTile:
    """No cluster, unlike `batched_gemm`: each group would leave half of a 256-row tile empty, on average."""
    tile = RaggedTile(**vars(_tile(gpu, count, m, n, itemsize, aligned)))
    does_not_compile = (tile.m, tile.n, gpu.compiled_for) == (128, 128, 90)  # another card's tile, on Hopper
    return replace(tile, warps=4) if does_not_compile else tile


def _tile(gpu: Gpu, count: int, m: int, n: int, itemsize: int, aligned: bool) -> GemmTile:
    """The tiles of `gemm` and `moe`, chosen by the work of all the products together."""
    if itemsize == 4 or not aligned:
        return GemmTile(64, 64, 32, warps=None if itemsize == 4 else 8)
    if min(m, n) <= 64 or max(m, n) <= 128 or count * m * n < 24 * 256 * 256:
        return GemmTile(64, 64, 64, 6 if gpu.is_roomy else None, occupancy=2)
    if not gpu.is_roomy:
        return GemmTile(128, 128, 32, warps=8)
    # 128x128 spills on four warps, and on eight its tensor-core instructions can come out waiting for each other.
    rows, columns = (256, 128) if n <= 128 else (128, 256)
    return GemmTile(rows, columns, 64, 6, warps=8, occupancy=1)
