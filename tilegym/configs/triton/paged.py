"""The config for writing to a paged cache."""

from tilegym.configs import Gpu, next_power_of_2
from tilegym.configs.triton import RowTile


def pages_write(gpu: Gpu, width: int) -> RowTile:
    """Each thread moves eight features of a key, and eight of a value."""
    columns = min(max(next_power_of_2(width), 16), 512)
    return RowTile(1024 // columns, columns)
