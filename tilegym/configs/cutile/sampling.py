"""Configs for sampling."""

from tilegym.configs import Gpu, next_power_of_2
from tilegym.configs.cutile import RowTile
from tilegym.configs.rules import tunable, vary

MAX_CHUNKS = 64  # of a row of scores
GROUPS = 128  # in a chunk


@tunable(vary("warps occupancy", (4, 4), (4, 8), (8, 2), (8, 4), part=0), vary("warps", 4, 8, 16, part=1))
def top_k_top_p(gpu: Gpu, vocabulary: int) -> tuple[RowTile, RowTile]:
    """For a chunk of scores, with a column for each group; and for candidates, with a row for each chunk."""
    chunk = max(next_power_of_2(vocabulary) // MAX_CHUNKS, 4096)
    warps, occupancy = (4, 4) if chunk == 4096 else (16, 1)
    of_scores = RowTile(chunk // GROUPS, GROUPS, warps=warps, occupancy=occupancy)
    return of_scores, RowTile(MAX_CHUNKS, 64, warps=8, occupancy=1)


@tunable(vary("warps occupancy", (4, 4), (8, 2), (8, 4), (16, 1), part=0))
def choose_tokens(gpu: Gpu, vocabulary: int) -> tuple[RowTile, RowTile]:
    """For a chunk of scores, and for the chunks' bids."""
    chunk = max(next_power_of_2(vocabulary) // MAX_CHUNKS, 4096)
    return RowTile(1, chunk, warps=8, occupancy=2), RowTile(1, MAX_CHUNKS, warps=4)


@tunable(vary("columns", 2048, 4096, 8192), vary("warps occupancy", (4, 8), (8, 4)))
def repetition_penalty(gpu: Gpu) -> RowTile:
    return RowTile(1, 4096, warps=8, occupancy=4)
