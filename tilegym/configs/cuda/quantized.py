"""How the products with quantised weights share out their work. `quantized_product.cuh` has the picture."""

import functools
from typing import NamedTuple

from tilegym.configs import Gpu

MOST_ROWS = 32  # of x; with more, `wgmma` is the faster way
MOST_CHOICES = 2048  # of experts, all of which every block reads
MOST_TILES = 36  # whose sums wait in shared memory

_CLUSTERS = (1, 2, 4, 5, 8)


class Layout(NamedTuple):
    tokens: int
    pieces: int  # of 16 bytes of a row, for each warp
    warps: int
    cluster: int
    stages: int  # or as many as fit
    occupancy: int
    tiles: int  # of 16 rows, for each cluster


def deepest(rows: int) -> int:
    """The largest K for which that many rows of x fit in a cluster's registers."""
    return 32768 if rows <= 16 else 20480


@functools.lru_cache(maxsize=1024)
def projection(gpu: Gpu, m: int, tiles: tuple[int, ...], depth: int, bits: int) -> Layout:
    """`tiles` has a count for each weight."""
    layout = _across_warps(next(tokens for tokens in (1, 8, 16, MOST_ROWS) if m <= tokens), depth, bits)
    return _in_waves(gpu, layout, tiles)


@functools.lru_cache(maxsize=1024)
def experts(gpu: Gpu, choices: int, experts: int, tiles: int, depth: int, bits: int) -> Layout:
    """Few choices seldom meet in an expert, so each has blocks of its own."""
    if 2 * choices <= experts:
        return _in_waves(gpu, _across_warps(1, depth, bits)._replace(stages=3), (tiles,) * choices)
    layout = _across_warps(8 if choices <= 4 * experts else 16, depth, bits)
    return layout._replace(tiles=-(-tiles // -(-tiles // 12)))  # short blocks, as the experts have unequal shares


def _across_warps(tokens: int, depth: int, bits: int) -> Layout:
    """A multiprocessor gets one block, unless that has few warps. With two, an early start crowds some of them."""
    columns = 256 if tokens <= 16 else 128  # of x, in a warp's registers
    shares, most = -(-depth // columns), 20 if tokens <= 8 else 16
    cluster = next((cluster for cluster in _CLUSTERS if shares <= cluster * most), _CLUSTERS[-1])
    warps = -(-shares // cluster)
    return Layout(tokens, columns * bits // 128, warps, cluster, stages=2, occupancy=max(16 // warps, 1), tiles=1)


def _in_waves(gpu: Gpu, layout: Layout, tiles: tuple[int, ...]) -> Layout:
    """The fewest tiles for each cluster with which they all run at once, or else in as few waves as can be."""
    if layout.cluster <= 2:
        resident = gpu.multiprocessors * layout.occupancy // layout.cluster
    else:  # a cluster stays within a GPC, and only 16 of its 18 multiprocessors are sure to work
        resident = gpu.multiprocessors // 18 * (16 * layout.occupancy // layout.cluster)

    def waves(each: int) -> int:
        return -(-sum(-(-count // each) for count in tiles) // max(resident, 1))

    return layout._replace(tiles=min(range(1, MOST_TILES + 1), key=waves))
