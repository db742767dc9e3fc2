"""Configs for low-rank adapters."""

from dataclasses import dataclass
from typing import Any

from tilegym.configs import Gpu, next_power_of_2
from tilegym.configs.cutile import GemmTile


@dataclass(frozen=True, kw_only=True)
class WidenTile(GemmTile):
    ranks: int  # in a step of the thin product
    has_more_ranks: bool


def has_few_rows(rows: int, ranks: int, part_features: int) -> bool:
    """Whether a shrink does without the tensor cores. A block then holds its part of the weights in registers."""
    return rows <= 64 and part_features <= 4096


def few_rows_shrink(gpu: Gpu, rows: int, ranks: int, features: int) -> GemmTile:
    """`n` counts ranks."""
    return GemmTile(1, 1, 512, warps=4) if rows == 1 else GemmTile(4, 2, 512, warps=4)


def shrink(gpu: Gpu, rank: int) -> GemmTile:
    return GemmTile(64, _rank_tile(rank), 64, warps=4, occupancy=2)


def expand(gpu: Gpu, rows: int, rank: int, parts: int) -> GemmTile:
    """`k` counts ranks."""
    k = _rank_tile(rank)
    if rows == 1:
        return GemmTile(1, 512 // k, k, splits=parts, warps=4)
    if rows <= 256:
        return GemmTile(16, 32, k, splits=parts, warps=4)
    return GemmTile(64, 64, k, splits=parts, warps=4, occupancy=4)


def narrow(gpu: Gpu, width: int, itemsize: int) -> GemmTile:
    """`width` is the padded rank, which `n` counts. Blocks are few, so each has much in flight."""
    if itemsize == 4 or not gpu.is_roomy:
        return GemmTile(32, _rank_tile(width), 32 if itemsize == 4 else 64, 2, warps=4)
    return GemmTile(64, _rank_tile(width), 4096 // _rank_tile(width), 6, warps=4, occupancy=1)


def widen(gpu: Gpu, width: int, itemsize: int, elements: int, products: int, is_masked: bool) -> WidenTile:
    """`elements` counts those of all the results, and `products` the base products in each."""
    ranks: dict[str, Any] = {"ranks": _rank_tile(width), "has_more_ranks": width > 64}
    if itemsize == 4:
        return WidenTile(32, 32, 32, **ranks, warps=4, occupancy=2)
    if not gpu.is_roomy:
        return WidenTile(64, 64, 32, 2, **ranks, warps=4)
    if not products:
        return WidenTile(64 if is_masked else 128, 64, 64, **ranks, warps=4, occupancy=2 if is_masked else 4)
    if elements < 2**21:
        return WidenTile(64, 64, 64, 6, **ranks, warps=4, occupancy=2)
    if products > 1:  # each one's loop takes its own share of shared memory
        return WidenTile(64, 128, 64, 6, **ranks, warps=4, occupancy=2)
    return WidenTile(128, 128, 64, 6, **ranks, warps=8, occupancy=1)


def matrix_gradients(gpu: Gpu, width: int, itemsize: int) -> GemmTile:
    """`m` counts features, `n` ranks and `k` rows."""
    if itemsize == 4 or not gpu.is_roomy:
        return GemmTile(32 if itemsize == 4 else 64, _rank_tile(width), 32, 2, warps=4)
    return GemmTile(64, _rank_tile(width), 128, 6, warps=4, occupancy=2)


def _rank_tile(rank: int) -> int:
    return min(max(next_power_of_2(rank), 16), 64)
