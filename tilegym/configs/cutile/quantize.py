"""Configs for the quantisers."""

from tilegym._layout import NVFP4_TILE
from tilegym.configs import Gpu, next_power_of_2
from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile.rms_norm import norm_tile
from tilegym.configs.rules import tunable, vary

LONG_ROW = 8192

_HINTS = vary("warps occupancy", (4, 6), (4, 8), (4, 12), (8, 3), (8, 6))


@tunable(_HINTS)
def fp8_groups(gpu: Gpu, group_size: int) -> RowTile:
    """A row of the tile is a group. Each thread makes 16 bytes of float8."""
    columns = next_power_of_2(group_size)
    warps = min(max(columns // 512, 4), 32)
    return RowTile(max(1, 2048 // columns), columns, warps=warps, occupancy=max(1, 40 // warps))


@tunable(vary("warps occupancy", (8, 2), (8, 3), (8, 4), (16, 1), (16, 2)))
def long_fp8_rows(gpu: Gpu, width: int) -> RowTile:
    return RowTile(1, 4096, warps=16, occupancy=2)


@tunable(_HINTS)
def normed_fp8_groups(gpu: Gpu, width: int) -> RowTile:
    return norm_tile(width, 16384, 48)


@tunable(vary("warps occupancy", (4, 4), (4, 6), (4, 8), (8, 3), (8, 4), (16, 2)))
def nvfp4(gpu: Gpu) -> RowTile:
    return RowTile(*NVFP4_TILE, warps=4, occupancy=6)
