"""Configs for the mHC kernels."""

from tilegym.configs import Gpu, next_power_of_2
from tilegym.configs.cutile import GemmTile, RowTile
from tilegym.configs.rules import tunable, vary

MAX_SPLITS = 16  # blocks that share one sum of a product
PART_ADDER = RowTile(4, 1024)


@tunable(
    vary("m warps", (64, 4), (128, 8)), vary("k", 64, 128, 256), vary("latency", 3, 6, 10), vary("occupancy", 1, 2, 4)
)
def mhc_gemm(gpu: Gpu, width: int, itemsize: int, aligned: bool) -> GemmTile:
    columns = min(max(next_power_of_2(width), 16), 128)
    if itemsize == 4:
        return GemmTile(64, min(columns, 32), 32, 2)
    if not (gpu.is_roomy and aligned):
        return GemmTile(64, columns, 32, occupancy=2)
    if columns <= 32:
        return GemmTile(128, columns, 128, 10, warps=8, occupancy=1)
    return GemmTile(64, columns, 64, 10, warps=4, occupancy=2)


@tunable(vary("rows", 8, 32, 64, 128))
def mhc_sinkhorn(gpu: Gpu, streams: int) -> RowTile:
    """`rows` matrices, each padded to a side of `columns`."""
    side = next_power_of_2(streams)
    return RowTile(max(1, 512 // side**2), side, warps=4)


@tunable(vary("columns warps", (512, 4), (1024, 4), (2048, 8)), vary("occupancy", 2, 4, 6, 8))
def mhc_residual(gpu: Gpu, streams: int, width: int) -> RowTile:
    """`rows` of a token's new streams. A narrower tile is taken where it leaves less of the last one empty."""
    columns = 1024 if streams <= 4 and -width % 1024 < 512 else 512
    rows, occupancy = min(next_power_of_2(streams), 8), 6 if streams <= 4 else 3
    return RowTile(rows, min(columns, next_power_of_2(width)), warps=4, occupancy=occupancy)


def mhc_scaling_backward(width: int) -> RowTile:
    columns = min(max(next_power_of_2(width), 16), 128)
    return RowTile(2048 // columns, columns, warps=8, occupancy=2)


@tunable(
    vary("m k warps occupancy", (64, 64, 4, 2), (64, 128, 4, 2), (64, 256, 8, 1), (128, 128, 8, 1)),
    vary("latency", 3, 6, 10),
)
def mhc_gemm_backward(gpu: Gpu, width: int, itemsize: int, aligned: bool) -> GemmTile:
    """`m` tokens by `k` features, and `n` coefficients. `itemsize` is that of the products' operands."""
    columns = min(max(next_power_of_2(width), 16), 128)
    if itemsize == 4:
        return GemmTile(32, min(columns, 32), 64, 2)
    if not (gpu.is_roomy and aligned) or columns > 32:
        return GemmTile(64, columns, 64, 3, warps=8 if columns > 64 else 4, occupancy=1 if columns > 64 else 2)
    return GemmTile(64, columns, 128, 6, warps=4, occupancy=2)


@tunable(vary("rows", 8, 16, 32, 64))
def mhc_sinkhorn_backward(gpu: Gpu, streams: int) -> RowTile:
    """Like `mhc_sinkhorn`. A thread also holds the 38 sums of each of its elements."""
    side = next_power_of_2(streams)
    return RowTile(max(1, 512 // side**2), side, warps=4 if side <= 16 else 16, occupancy=4 if side <= 8 else None)


@tunable(vary("columns warps", (256, 4), (512, 4), (1024, 4), (2048, 8)), vary("occupancy", 2, 3, 4, 6))
def mhc_residual_backward(gpu: Gpu, streams: int, width: int) -> RowTile:
    """`rows` holds all streams."""
    rows = next_power_of_2(streams)
    return RowTile(
        rows, max(8, min(1024, 16384 // rows**2, next_power_of_2(width))), warps=4, occupancy=4 if rows <= 4 else 2
    )
