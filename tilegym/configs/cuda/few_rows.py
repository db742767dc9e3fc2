"""How the products of 2 to 8 rows share out their work. `gemm_few_rows.cu` has the picture."""

from tilegym.configs import Gpu
from tilegym.configs.cuda.row_stream import RING_BYTES, WARPS, Layout, Team, to_claim

MOST_ROWS = 8
DEEPEST = 7168  # beyond that, the rows no longer fit in the registers

_TURN = 8  # rows of weights
_SUMS_BYTES = (2 * 40 + 1) * MOST_ROWS * 4  # of each warp, in `Shared`
_MOST_LOADS = 32  # that a lane has under way


def layout(gpu: Gpu, results: int, rows_each: int, depth: int) -> tuple[Team, Layout]:
    """All of a block's warps are one team."""
    width = -(-depth // (64 * WARPS)) * 64
    warps, blocks = -(-depth // width), min(results, gpu.multiprocessors)
    turns, stage_bytes = -(-results // blocks * rows_each // _TURN), warps * _TURN * width * 2
    stages = max(min(turns, RING_BYTES // stage_bytes, _MOST_LOADS // (width // 32)), 1)
    shared_bytes = stages * stage_bytes + warps * _SUMS_BYTES
    return Team(warps, width), Layout(blocks, warps, to_claim(shared_bytes, stages, turns), stages)
