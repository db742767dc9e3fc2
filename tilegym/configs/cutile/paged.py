"""Configs for a paged cache.

`longest_run` is the largest power of two that divides the size of a page. Pages are `aligned` if TMA can read them.
"""

import dataclasses
from dataclasses import dataclass
from typing import cast

from tilegym.configs import Gpu, next_power_of_2
from tilegym.configs.cutile import AttentionTile, RowTile
from tilegym.configs.cutile.attention import LATENCY, decode, padded_prefill
from tilegym.configs.rules import Rule, tunable, vary


@dataclass(frozen=True)
class PagedTile(AttentionTile):
    longest_run: int = 1
    allows_tma: bool = False  # tileiras would also use it for an indexed load whose inner strides rule it out


@tunable(vary("rows keys warps occupancy", (64, 64, 4, 2), (128, 32, 8, 1), (128, 64, 8, 1), (128, 128, 8, 1)), LATENCY)
def paged_prefill(
    gpu: Gpu, features: int, value_features: int, itemsize: int, page_itemsize: int, longest_run: int, aligned: bool
) -> PagedTile:
    tile = padded_prefill(gpu, features, value_features, itemsize)
    if tile.occupancy == 2 and max(features, value_features) > 64:  # two blocks would overflow shared memory
        tile = dataclasses.replace(tile, rows=128, warps=8, occupancy=1)
    return in_runs(tile, longest_run, aligned)


@tunable(
    vary("rows keys", (16, 64), (16, 128), (64, 32), (64, 64), (64, 128)),
    LATENCY,
    vary("occupancy", 1, 2),
    vary("peels", False, True),
    lengths=["groups", "rows"],
)
def paged_decode(
    gpu: Gpu,
    groups: int,
    rows: int,
    features: int,
    value_features: int,
    itemsize: int,
    page_itemsize: int,
    longest_run: int,
    aligned: bool,
) -> PagedTile:
    tile = cast(Rule, decode).default(gpu, groups, rows, features, value_features, itemsize, False)
    if tile.rows == 64 and max(features, value_features) <= 128 and (page_itemsize == 1 or longest_run < 16):
        # One block cannot widen float8, or ask for short runs, as fast as memory answers.
        height = 16 if page_itemsize == 1 and rows <= 16 else 64
        tile = dataclasses.replace(tile, rows=height, keys=64, latency=3, peels=False, occupancy=2)
    elif tile.rows == 64 and max(features, value_features) <= 64:  # its runs have half the bytes
        tile = dataclasses.replace(tile, latency=3, occupancy=2)
    return dataclasses.replace(in_runs(tile, longest_run, aligned), starts_early=gpu.arch == 90)


def in_runs(tile: AttentionTile, longest_run: int, aligned: bool) -> PagedTile:
    """The loads of a tile's runs are unrolled, and many of them would spill."""
    keys = min(tile.keys, max(8 * longest_run, 32) if aligned else 32)
    return dataclasses.replace(PagedTile(**vars(tile)), keys=keys, longest_run=longest_run, allows_tma=aligned)


def run_lister(gpu: Gpu) -> RowTile:
    return RowTile(1, 256, warps=4, starts_early=gpu.arch == 90)


@tunable(vary("rows", 8, 16, 32), vary("warps occupancy", (4, 6), (4, 12), (8, 3), (8, 6)))
def pages_write(gpu: Gpu, width: int, page_itemsize: int) -> RowTile:
    """Each thread moves eight features of a key, and eight of a value."""
    columns = min(max(next_power_of_2(width), 16), 512)
    return RowTile(1024 // columns, columns, warps=4, occupancy=12)
