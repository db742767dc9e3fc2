"""How a product of many rows with a quantised weight shares out its tiles. `quantized_gemm.cu` has the picture."""

import functools
from typing import NamedTuple

_COLUMNS, _STEP = 128, 64  # of a tile, and the terms that it takes at a time

# Microseconds on an H200. A step's go by the rows of a tile, and by the blocks that share the unpacking.
_STEP_TIMES = {(128, 1): 0.62, (192, 1): 0.73, (256, 1): 0.78}
_LAUNCH_TIME, _TILE_TIME = 3.0, 1.0
_EXCHANGE_TIMES = {2: 3.0, 4: 5.0, 8: 6.0}  # of 256 rows of sums, by the blocks that split them


class Part(NamedTuple):
    """One launch."""

    rows: int  # of a block's tile
    sharers: int
    splits: int
    clusters: int
    first_tile: int  # these count a cluster's tiles as one
    end_tile: int


def count_tiles(m: int, n: int, rows: int) -> int:
    return -(-m // rows) * -(-n // _COLUMNS)


@functools.lru_cache(maxsize=1024)
def parts(multiprocessors: int, m: int, n: int, depth: int) -> tuple[Part, ...]:
    """The quickest way. A last wave of few tiles may get a launch of its own, which splits them."""
    steps, ways = -(-depth // _STEP), list[tuple[Part, ...]]()
    for rows, sharers in _STEP_TIMES:
        tiles, wave = count_tiles(m, n, rows * sharers), max(_resident(multiprocessors, sharers), 1)
        ways.append((Part(rows, sharers, 1, min(tiles, wave), 0, tiles),))
        rest = tiles % wave
        first = (Part(rows, sharers, 1, wave, 0, tiles - rest),) if tiles > rest else ()
        for splits in _EXCHANGE_TIMES:
            if (
                splits <= steps
                and rows % (16 * splits) == 0
                and 0 < rest <= _resident(multiprocessors, sharers * splits)
            ):
                ways.append((*first, Part(rows, sharers, splits, rest, tiles - rest, tiles)))
    return min(ways, key=lambda way: sum(_time_of(part, steps) for part in way))


def _resident(multiprocessors: int, cluster: int) -> int:
    """A cluster stays within a GPC, and only 16 of its 18 multiprocessors are sure to work."""
    if cluster > 8:
        return 0
    return multiprocessors // cluster if cluster <= 2 else multiprocessors // 18 * (16 // cluster)


def _time_of(part: Part, steps: int) -> float:
    waves = -(-(part.end_tile - part.first_tile) // part.clusters)
    exchange = _EXCHANGE_TIMES.get(part.splits, 0) * part.rows / 256
    return (
        _LAUNCH_TIME + exchange + waves * (_TILE_TIME + -(-steps // part.splits) * _STEP_TIMES[part.rows, part.sharers])
    )
