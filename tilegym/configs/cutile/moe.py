"""Configs for the experts' products, in 16 bits and in float8, and for moving tokens to them and back."""

import dataclasses

from tilegym._layout import SCALE_BLOCK
from tilegym.configs import Gpu, next_power_of_2
from tilegym.configs.cutile import GemmTile, RowTile
from tilegym.configs.rules import tunable, vary

PADDING = RowTile(8, 512)
ONE_TOKEN_GATE = RowTile(4, 256, warps=4, occupancy=8)  # a row for each warp, so that no sum crosses warps
ONE_TOKEN_DOWN = RowTile(2, 512, warps=4, occupancy=8)


@tunable(
    *(vary("n", 32, 64, 128, 256, part=part) for part in (0, 1)),
    vary("occupancy", 1, 2, part=1),
    lengths=["rows_per_expert"],
)
def moe(gpu: Gpu, rows_per_expert: int, itemsize: int, aligned: bool) -> tuple[GemmTile, GemmTile]:
    """For the product with gate and up, which is twice `n` wide, and for the product with down."""
    if itemsize == 4 or not aligned:
        return GemmTile(16, 32, 32), GemmTile(16, 64, 32)
    if rows_per_expert <= 12:  # nearly every expert fits one tile
        depth, latency = (128, 10) if gpu.is_roomy else (64, 2 if gpu.arch == 80 else None)
        return GemmTile(16, 32, depth, latency, occupancy=2), GemmTile(16, 64, depth, latency, occupancy=2)
    if not gpu.is_roomy:
        return GemmTile(128, 64, 32, warps=8), GemmTile(128, 128, 32, warps=8)
    return GemmTile(128, 128, 64, 6, warps=8, occupancy=1), GemmTile(128, 256, 64, 6, warps=8, occupancy=1)


def moe_backward(gpu: Gpu, rows_per_expert: int, itemsize: int, aligned: bool) -> tuple[GemmTile, GemmTile]:
    """For the products with transposed weights, and for the weights' gradients."""
    _, down = moe(gpu, rows_per_expert, itemsize, aligned)
    if down.m == 16:
        return down, GemmTile(64, 64, 16)
    return down, dataclasses.replace(down, k=32)


@tunable(vary("rows columns", (2, 512), (4, 512), (8, 128), (8, 256)), vary("occupancy", 4, 8))
def moe_gate(gpu: Gpu, inner: int, is_plain: bool) -> RowTile:
    """For the gate's gradients. Its columns are whole blocks of float8's scales."""
    return RowTile(4, 256) if is_plain else RowTile(4, 256, warps=4, occupancy=6)  # or it takes 138 registers


@tunable(vary("rows columns", (32, 64), (128, 64), (16, 256), (32, 256), (64, 128)), vary("occupancy", 4, 8))
def moe_bias_gradient(gpu: Gpu) -> RowTile:
    """Narrow, so that an expert with most of the rows still has many blocks."""
    return RowTile(64, 64, warps=4, occupancy=6)


@tunable(
    *(vary("latency", 3, 4, 6, 10, part=part) for part in (0, 1)),
    vary("n", 32, 64, part=0),
    vary("n", 64, 128, part=1),
    lengths=["rows_per_expert"],
)
def float8_moe(gpu: Gpu, rows_per_expert: int, aligned: bool) -> tuple[GemmTile, GemmTile]:
    """Like `moe`."""
    down = float8_tile(gpu, 16 if rows_per_expert <= 12 else 64 if rows_per_expert <= 96 else 128, aligned)
    # With a lower latency the compiler gives up loading ahead for gate and up.
    return dataclasses.replace(down, n=down.n // 2, latency=6 if down.cluster else down.latency), down


def float8_moe_backward(gpu: Gpu, rows_per_expert: int, itemsize: int, aligned: bool) -> GemmTile:
    """For the products with unpacked weights. It has the rows to which the forward pass padded."""
    rows, (tile, _) = (
        float8_moe(gpu, rows_per_expert, aligned)[0].m,
        moe_backward(gpu, rows_per_expert, itemsize, aligned),
    )
    if tile.m == rows:
        return tile
    return GemmTile(rows, 64, 32) if itemsize == 4 else GemmTile(rows, 64, 64, 6 if gpu.is_roomy else None, occupancy=2)


def float8_tile(gpu: Gpu, rows: int, aligned: bool) -> GemmTile:
    """It lies within one block of the scales. With two accumulators, four warps hold 64x128; eight warps spill."""
    if not aligned:
        return GemmTile(16, 64, SCALE_BLOCK)
    if rows < 64:
        return GemmTile(rows, 64, SCALE_BLOCK, 10 if gpu.is_roomy else 2, occupancy=2)
    if gpu.arch != 90:
        return GemmTile(64, 64, SCALE_BLOCK, 2, warps=4, occupancy=2)
    if rows == 64:
        return GemmTile(64, 128, SCALE_BLOCK, 6, warps=4, occupancy=2)
    return GemmTile(128, 128, SCALE_BLOCK, 4, warps=4, occupancy=2, cluster=2)


def moe_routing(assignments: int, experts: int) -> tuple[RowTile, RowTile, RowTile]:
    """For ranking assignments, for placing them, and for moving their rows."""
    ranker = RowTile(1, 512) if assignments <= 2048 else RowTile(1, 4096, warps=16)
    return ranker, RowTile(32, next_power_of_2(experts)), RowTile(1, 1024)


def one_token_spread(top_k: int) -> RowTile:
    return RowTile(max(next_power_of_2(top_k), 2), 256)
