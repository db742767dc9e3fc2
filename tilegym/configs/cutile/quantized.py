"""Configs for the kernels on quantised weights."""

import dataclasses

from tilegym._quantized import QuantizedWeight
from tilegym.configs import Gpu, next_power_of_2
from tilegym.configs.cutile import GemmTile, RowTile


def traits(weight: QuantizedWeight, itemsize: int) -> tuple[str, bool, bool]:
    """Its format, whether its codes are transposed, and whether it is of a kind that the tiles were tuned for."""
    is_transposed = weight.codes.stride(-1) != 1 or weight.format == "awq4"
    has_long_runs = weight.block[1] % 32 == 0 or weight.block[1] >= weight.in_features
    return weight.format, is_transposed, itemsize == 2 and has_long_runs


def row_class(m: int) -> int:
    """Row counts within a class share a config, and so a compile."""
    return min(max(next_power_of_2(m), 16), 128)


def dequantize(gpu: Gpu, format: str, transposed: bool, usual: bool) -> RowTile:
    if transposed:  # a tile's codes are read down its rows, and a word of AWQ's holds eight
        return RowTile(256, 32, warps=4) if format == "awq4" else RowTile(64, 64, warps=4)
    return RowTile(16, 128 if format == "codebook4" else 256, warps=4)


def rounded_rows(gpu: Gpu, width: int) -> RowTile:
    columns = min(next_power_of_2(width), 4096)
    return RowTile(1, columns, warps=max(columns // 256, 4))


def quantized_gemv(gpu: Gpu, bits: int, operands: int) -> RowTile:
    return RowTile(8 // operands, 4096 // bits, warps=4, occupancy=4)


def quantized_few_rows(
    gpu: Gpu, rows: int, n: int, k: int, operands: int, format: str, transposed: bool, usual: bool
) -> GemmTile:
    tile = _tile(gpu, rows, operands, usual)
    if usual and gpu.is_roomy and operands == 1 and rows <= 64 and format in ("uint4", "awq4"):
        tile = dataclasses.replace(tile, occupancy=4 if rows <= 32 else 3)
    most = min(tile.resident_blocks(gpu) // -(-n // tile.n), k // (2 * tile.k), 8)
    return dataclasses.replace(tile, splits=max(most, 1))


def quantized_moe(
    gpu: Gpu, rows: int, up: tuple[str, bool, bool], down: tuple[str, bool, bool]
) -> tuple[GemmTile, GemmTile]:
    usual = up[2] and down[2]
    return _tile(gpu, min(rows, 64), 2, usual), _tile(gpu, min(rows, 64), 1, usual)


def part_adder(tile: GemmTile) -> RowTile:
    return RowTile(8, tile.n, warps=4, occupancy=8)


def _tile(gpu: Gpu, rows: int, operands: int, usual: bool) -> GemmTile:
    if not usual:
        return GemmTile(min(rows, 32), 64, 32, warps=4)
    return GemmTile(min(rows, 128 // operands), 64, 128, 10, warps=4, occupancy=2)
