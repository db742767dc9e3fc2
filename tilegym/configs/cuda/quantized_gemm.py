"""How a product of many rows with a quantised weight shares out its tiles. `quantized_gemm.cu` has the picture."""

import functools
from typing import NamedTuple

_COLUMNS, _STEP = 128, 64  # of a tile, and the terms that it takes at a time


TILINGS = ((256, 1),)


class Part(NamedTuple):
    """One launch."""

    rows: int  # of a tile
    splits: int  # blocks that share a tile's terms
    blocks: int
    first_tile: int
    end_tile: int
    sharers: int = 1


def count_tiles(m: int, n: int, rows: int) -> int:
    """They come in pairs, side by side."""
    return -(-m // rows) * -(-n // (2 * _COLUMNS)) * 2


@functools.lru_cache(maxsize=1024)
def parts(multiprocessors: int, m: int, n: int, depth: int) -> tuple[Part, ...]:
    rows = 128 if m <= 128 else 256
    tiles = -(-m // rows) * -(-n // (2 * _COLUMNS)) * 2
    return (Part(rows, 1, min(tiles, multiprocessors), 0, tiles),)
