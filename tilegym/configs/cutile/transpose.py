"""The config for transposing a matrix."""

from tilegym.configs import Gpu
from tilegym.configs.cutile import RowTile
from tilegym.configs.rules import tunable, vary


@tunable(
    vary("rows columns", (32, 32), (64, 64), (64, 128), (128, 64), (128, 128)),
    vary("warps occupancy", (4, 4), (4, 8), (8, 2), (8, 4), (8, 6)),
)
def transpose(gpu: Gpu, itemsize: int) -> RowTile:
    """A side is a 128-byte cache line or more."""
    side = 128 if itemsize == 1 else 64
    return RowTile(side, side, warps=8, occupancy=4)
