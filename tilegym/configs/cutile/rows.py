"""Configs for the gated norm. They are the largest occupancies at which nothing spills on Hopper."""

from tilegym.configs import Gpu, next_power_of_2
from tilegym.configs.cutile import RowTile
from tilegym.configs.rules import tunable, vary

_FORWARD_HINTS = vary("warps occupancy", (4, 6), (4, 8), (4, 12), (8, 3), (8, 4), (8, 6), (16, 2), (16, 3), (32, 1))
_BACKWARD_HINTS = vary("warps occupancy", (4, 2), (4, 3), (4, 4), (8, 1), (8, 2), (8, 3), (16, 1), (16, 2))


def _norm_tile(width: int, most_columns: int, resident_warps: int) -> RowTile:
    """A thread holds 16 elements, which are two 16-byte loads."""
    columns = min(max(next_power_of_2(width), 16), most_columns)
    warps = max(columns // 512, 4)
    return RowTile(max(1, 2048 // columns), columns, warps=warps, occupancy=max(1, resident_warps // warps))


@tunable(_FORWARD_HINTS)
def gated_rms_norm(gpu: Gpu, width: int) -> RowTile:
    return _norm_tile(width, 16384, 32)


@tunable(_BACKWARD_HINTS)
def gated_rms_norm_backward(gpu: Gpu, width: int) -> RowTile:
    return _norm_tile(width, 4096, 12)
