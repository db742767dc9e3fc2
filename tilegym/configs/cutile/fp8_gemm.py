"""The config for matrix products of float8."""

from tilegym.configs import Gpu
from tilegym.configs.cutile import GemmTile
from tilegym.configs.rules import tunable, vary

FP8_FEW_ROWS = 64


@tunable(
    vary(
        "m n cluster warps occupancy",
        (128, 128, 2, 4, 2),
        (64, 256, 2, 4, 2),
        (64, 64, None, 4, 2),
        (64, 32, None, 4, 2),
        (64, 128, None, 4, 2),
        (64, 128, None, 4, 3),
        (128, 128, None, 8, 1),
        (128, 256, 2, 8, 1),
    ),
    vary("latency", None, 1, 2, 3, 6, 10),
    lengths=["m"],
)
def fp8_gemm(gpu: Gpu, m: int, n: int, depth: int, out_itemsize: int, aligned: bool) -> GemmTile:
    """`depth` is the longest step that stays within a block of scales.

    With scales and 8 warps the compiler starts a step before it has scaled the last, and the third accumulator spills.
    """
    if not aligned:
        return GemmTile(64, 64, 32, warps=8)
    if not gpu.is_roomy:  # 4 warps would spill
        return GemmTile(64, 64, depth, 2, warps=8, occupancy=1)
    if out_itemsize == 4:
        return GemmTile(64, 64, min(depth, 64), warps=4, occupancy=2)
    if max(m, FP8_FEW_ROWS) * n < 64 * 128 * 128:  # large tiles would leave most multiprocessors idle
        return GemmTile(64, 32 if m <= FP8_FEW_ROWS else 64, depth, 10, warps=4, occupancy=2)
    if m <= FP8_FEW_ROWS or out_itemsize == 2:  # a product with scales is a fifth slower in a cluster
        return GemmTile(64, 128, depth, 6, warps=4, occupancy=2)
    return GemmTile(128, 256, depth, warps=8, occupancy=1, cluster=2)
