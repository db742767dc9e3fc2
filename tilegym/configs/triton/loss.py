"""Configs for the cross entropy, the log-probabilities and the divergence, beside `rows.streamed_row`."""

from tilegym.configs import Gpu
from tilegym.configs.rules import tunable, vary
from tilegym.configs.triton import RowTile

SCALING = RowTile(1, 4096, occupancy=8)

_STEPS = vary("columns warps", (2048, 4), (2048, 8), (4096, 8), (8192, 8), (8192, 16))


@tunable(_STEPS)
def log_prob_gradients(gpu: Gpu) -> RowTile:
    return RowTile(1, 4096, warps=8)


@tunable(_STEPS)
def divergence(gpu: Gpu) -> RowTile:
    return RowTile(1, 4096, warps=8)


@tunable(_STEPS)
def divergence_gradients(gpu: Gpu) -> RowTile:
    return RowTile(1, 2048, warps=4)
