"""The order in which a matrix product makes its output tiles."""

import cuda.tile as ct

from tilegym.kernels.cutile.tile_math import Tile

BAND = 8  # rows of tiles


def place_in_band(index: Tile, rows: Tile, columns: Tile) -> tuple[Tile, Tile]:
    """Go down a band of rows before moving right, so that blocks which run together share operands in the L2 cache."""
    band, within = divmod(index, BAND * columns)
    column, row = divmod(within, ct.minimum(BAND, rows - band * BAND))
    return row + band * BAND, column
