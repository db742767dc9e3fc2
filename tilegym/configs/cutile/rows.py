"""Configs for softmax, the loss, RoPE, activations, dropout and sums."""

import dataclasses
import functools

from tilegym.configs import Gpu, next_power_of_2
from tilegym.configs.cutile import RowTile
from tilegym.configs.rules import tunable, vary

ELEMENTWISE = RowTile(1, 1024)
SCALING = RowTile(1, 4096, occupancy=8)
TALL_SUM = RowTile(128, 16)
_BLOCK_SIZES = vary("columns warps", (1024, 4), (2048, 4), (4096, 4), (2048, 8), (4096, 8), (8192, 8))


def held_rows(columns: int, resident_warps: int = 48) -> RowTile:
    """A thread holds two 16-byte loads, and has so few registers that a multiprocessor holds `resident_warps`."""
    warps = min(max(columns // 512, 4), 32)
    return RowTile(max(1, 2048 // columns), columns, warps=warps, occupancy=max(1, resident_warps // warps))


def holds_softmax_rows(width: int) -> bool:
    """Whether a row stays in registers. Its width may be a length, so only four tiles are used for that."""
    return width % 16 == 0 and (width <= 4096 or 16384 < width <= 32768)


@functools.cache
def softmax(width: int) -> RowTile:
    if holds_softmax_rows(width):
        return held_rows(next(columns for columns in (256, 1024, 4096, 32768) if width <= columns))
    if width > 32768 and width % 16 == 0:
        return RowTile(1, 32768, warps=32, occupancy=1)
    return RowTile(1, 2048, warps=4, occupancy=6 if width % 16 else 10)  # ragged rows need more registers


@functools.cache
def softmax_backward(width: int) -> tuple[RowTile, bool]:
    """The tile, and whether it holds whole rows. There are two inputs, so half as many columns fit."""
    if width <= 4096 and holds_softmax_rows(width):
        tile = softmax(width)
        return dataclasses.replace(tile, occupancy=32 // (tile.warps or 4)), True
    return RowTile(1, 4096, warps=8, occupancy=3), False


@tunable(vary("columns warps occupancy", (4096, 8, 4), (8192, 16, 2), (16384, 16, 2), (32768, 32, 1)))
def cross_entropy(gpu: Gpu, classes: int) -> RowTile:
    if classes > 32768 and classes % 16 == 0:
        return RowTile(1, 32768, warps=32, occupancy=1)
    return RowTile(1, 2048, warps=4, occupancy=6)


@tunable(vary("rows", 8, 16, 32, 64))
def rope(gpu: Gpu, pairs: int) -> RowTile:
    columns = max(next_power_of_2(pairs), 8)
    return RowTile(max(1, 1024 // columns), columns, warps=4, starts_early=gpu.arch == 90)


@tunable(_BLOCK_SIZES)
def activation(gpu: Gpu, name: str) -> RowTile:
    """GELU is nearly bound by arithmetic, so a thread takes enough elements to make finding them cheap."""
    return RowTile(1, 2048 if name == "relu" else 4096, warps=4)


def halved_rows(width: int) -> RowTile:
    return RowTile(16, 128, warps=4) if width <= 512 else RowTile(2, 1024, warps=4)


@tunable(_BLOCK_SIZES)
def dropout(gpu: Gpu) -> RowTile:
    return RowTile(1, 2048, warps=4)
