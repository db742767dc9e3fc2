"""Configs for the cross entropy, the log-probabilities and the divergence."""

from tilegym.configs import Gpu
from tilegym.configs.cutile import RowTile
from tilegym.configs.rules import tunable, vary

SCALING = RowTile(1, 4096, occupancy=8)


@tunable(vary("columns warps occupancy", (4096, 8, 4), (8192, 16, 2), (16384, 16, 2), (32768, 32, 1)))
def cross_entropy(gpu: Gpu, classes: int) -> RowTile:
    if classes > 32768 and classes % 16 == 0:
        return RowTile(1, 32768, warps=32, occupancy=1)
    return RowTile(1, 2048, warps=4, occupancy=6)


@tunable(vary("columns warps occupancy", (4096, 8, 4), (8192, 8, 3), (8192, 16, 2), (16384, 16, 2), (16384, 32, 1)))
def log_probs(gpu: Gpu, classes: int) -> RowTile:
    """The cross entropy's, as it makes the same passes."""
    if classes > 32768 and classes % 16 == 0:
        return RowTile(1, 32768, warps=32, occupancy=1)
    return RowTile(1, 2048, warps=4, occupancy=6)


@tunable(vary("columns warps occupancy", (2048, 4, 8), (8192, 8, 4), (8192, 16, 2), (16384, 16, 2)))
def log_prob_gradients(gpu: Gpu) -> RowTile:
    return RowTile(1, 4096, warps=8, occupancy=4)


_PAIRS = vary("columns warps occupancy", (2048, 8, 4), (2048, 4, 6), (4096, 8, 3), (8192, 16, 2), (16384, 32, 1))


@tunable(_PAIRS)
def divergence(gpu: Gpu) -> RowTile:
    """A chunk of 512 rows is one wave of an H100's blocks."""
    return RowTile(1, 4096, warps=8, occupancy=4)


@tunable(_PAIRS)
def divergence_gradients(gpu: Gpu) -> RowTile:
    return RowTile(1, 2048, warps=4, occupancy=8)
