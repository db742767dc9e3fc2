"""Configs for matrix products, of many rows down to one."""

import dataclasses

from tilegym.configs import Gpu, next_power_of_2
from tilegym.configs.cutile import FewRowsTile, GemmTile, GemvTile, RowTile
from tilegym.configs.rules import tunable, vary

PART_ADDER = RowTile(1, 512, warps=4, occupancy=12)

# For few rows: m, n, k, the occupancy, and the widths that an extra tile may have.
_TILES = (
    (32, 64, 256, 1, ()),
    (64, 32, 256, 1, ()),
    (64, 64, 128, 1, ()),
    (128, 64, 128, 1, (16, 32)),
    (128, 128, 64, 1, (32,)),
    (256, 128, 64, 1, ()),
)
_GATED_TILES = ((16, 64, 256, 1, ()), (32, 64, 128, 2, ()), (64, 32, 128, 2, ()), (128, 128, 64, 1, (16,)))
# Where blocks are too many to split the depth and too few for the GPU, each one's own speed sets the time.
_SINGLE_WAVE = FewRowsTile(16, 64, 128, 10, warps=4, occupancy=2)
_SHAPES = vary("n k extra", (32, 128, 0), (32, 256, 0), (64, 64, 0), (64, 128, 0), (64, 256, 0), (128, 64, 0))

# Per microsecond: for the whole GPU, and for one multiprocessor.
_BYTES_FROM_MEMORY, _BYTES_OF_PARTS = 3e6, 2e6
_BYTES_FROM_L2, _FLOPS = 9e4, 6.5e6


@tunable(
    vary(
        "m n warps occupancy cluster",
        (256, 256, 8, 1, 2),
        (128, 256, 8, 1, None),
        (128, 128, 8, 1, None),
        (128, 128, 4, 2, None),
        (64, 64, 4, 2, None),
    ),
    vary("k", 32, 64),
    lengths=["m"],
)
def gemm(gpu: Gpu, m: int, n: int, itemsize: int, gated: bool, aligned: bool) -> GemmTile:
    if itemsize == 4:
        return GemmTile(64, 64, 32)
    if not aligned:  # without TMA each thread loads element by element, and a larger tile takes 12 s to compile
        return GemmTile(64, 64, 32, warps=8)
    if m <= 64 or m * n < 24 * 256 * 256:  # large tiles would leave most multiprocessors idle
        return GemmTile(64, 64, 64, 6 if gpu.is_roomy and not gated else None, occupancy=2)
    if not gpu.is_roomy:  # a gated product spills if it loads further ahead without TMA
        return GemmTile(128, 64 if gated else 128, 32, 2 if gated and not gpu.has_tma else None, warps=8)
    if gated:
        return GemmTile(128, 128, 64, warps=8, occupancy=1)
    return GemmTile(256, 256, 64, warps=8, occupancy=1, cluster=2)


@tunable(
    vary(
        "rows chunks occupancy", (1, 2, 12), (2, 2, 4), (2, 2, 8), (4, 1, 5), (4, 1, 7), (4, 2, 4), (8, 1, 4), (8, 2, 3)
    )
)
def gemv(gpu: Gpu, rows: int, depth: int, normed: bool, gated: bool) -> GemvTile:
    """Each has the highest occupancy at which it does not spill. More rows share the work of a norm."""
    chunks = -(-depth // 1024)
    if gated:
        return GemvTile(4, 1024, 1, warps=4, occupancy=3) if chunks == 1 else GemvTile(2, 1024, 2, warps=4, occupancy=4)
    if normed and (rows <= 32768 if chunks == 1 else rows < 8192):
        return GemvTile(4, 1024, 1, warps=4, occupancy=5)
    if normed:
        return GemvTile(8, 1024, 1, warps=4, occupancy=4) if chunks == 1 else GemvTile(4, 1024, 2, warps=4, occupancy=4)
    if rows <= 1024 and chunks <= 5:  # all blocks are resident, with all of their weights in flight
        return GemvTile(2, 1024, chunks, warps=4, occupancy=4)
    return GemvTile(2, 1024, min(chunks, 2), warps=4, occupancy=7 if gpu.arch == 80 else 8)


def row_class(m: int, least: int = 16) -> int:
    """Row counts within a class share a config, and so a compile."""
    return -(-m // 128) * 128 if m > 256 else max(next_power_of_2(m), least)


@tunable(_SHAPES, vary("occupancy", 1, 2))
def stacked_gemm(gpu: Gpu, rows: int, n: int, k: int, itemsize: int, aligned: bool) -> FewRowsTile:
    """`n` is the sum of three widths."""
    if not _is_tuned(gpu, itemsize, aligned):
        return _small_tile(rows, itemsize)
    # Each of the three ends in a partial tile.
    return min(_tiles(rows, False), key=lambda tile: _estimate(gpu, tile, rows, n + 2 * tile.n, k, False))


@tunable(_SHAPES, vary("occupancy", 1, 2), vary("splits", 1, 2, 4, 8))
def few_rows_gemm(gpu: Gpu, rows: int, n: int, k: int, itemsize: int, gated: bool, aligned: bool) -> FewRowsTile:
    def with_splits(tile: FewRowsTile) -> FewRowsTile:
        most = min(gpu.multiprocessors // _count_tiles(tile, rows, n), k // (2 * tile.k), 8)
        return dataclasses.replace(tile, splits=max(most, 1))

    if not _is_tuned(gpu, itemsize, aligned):
        tile = _small_tile(rows, itemsize)
        return with_splits(tile) if k >= 1024 else tile
    is_single_wave = gpu.multiprocessors // 2 < _count_tiles(_SINGLE_WAVE, 16, n) <= gpu.multiprocessors
    if is_single_wave and rows == 16:
        return _SINGLE_WAVE
    if not gated:  # a shape gets at most four compiles
        rows = max(rows, 64 if is_single_wave else 32)
    tiles = _tiles(rows, gated)
    tiles += [with_splits(tile) for tile in tiles if not tile.extra]
    return min(tiles, key=lambda tile: _estimate(gpu, tile, rows, n, k, gated))


def _is_tuned(gpu: Gpu, itemsize: int, aligned: bool) -> bool:
    return gpu.is_roomy and aligned and itemsize == 2


def _small_tile(rows: int, itemsize: int) -> FewRowsTile:
    return FewRowsTile(32, 64, 128 // itemsize, occupancy=2) if rows <= 32 else FewRowsTile(64, 64, 32, warps=8)


def _tiles(rows: int, gated: bool) -> list[FewRowsTile]:
    return [
        FewRowsTile(m, n, k, 10, extra=extra, warps=4 if m <= 64 else 8, occupancy=occupancy)
        for m, n, k, occupancy, extras in (_GATED_TILES if gated else _TILES)
        for extra in (0, *extras)
        if m == rows or 32 <= m < rows
    ]


def _count_tiles(tile: FewRowsTile, rows: int, n: int) -> int:
    return -(-rows // tile.m) * -(-n // (tile.n + tile.extra))


def _estimate(gpu: Gpu, tile: FewRowsTile, rows: int, n: int, k: int, gated: bool) -> float:
    """Microseconds on an H100. It only ranks tiles, and was fitted to the layers of models of 0.5B to 8B in a chain."""
    columns = (1 + gated) * (tile.n + tile.extra)
    waves = -(-_count_tiles(tile, rows, n) * tile.splits // gpu.multiprocessors)
    busiest = waves * k / tile.splits * max(2 * (tile.m + columns) / _BYTES_FROM_L2, 2 * tile.m * columns / _FLOPS)
    # Memory is slower for short runs of a row, and for blocks that share their weights.
    reading = 2 * (1 + gated) * n * k / _BYTES_FROM_MEMORY * (1 + 8 / tile.k + 0.05 * (tile.m < rows))
    adding = 0 if tile.splits == 1 else 2 + 4 * tile.splits * rows * n / _BYTES_OF_PARTS
    return max(reading, busiest) + 0.3 * min(reading, busiest) + adding
