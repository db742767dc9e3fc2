"""How the products of one row share out their work. `row_stream.cuh` has the picture."""

from typing import NamedTuple

from tilegym.configs import Gpu

WARPS = 16
WIDEST = 1024  # columns for a warp, where the row has enough warps for that
DEEPEST = 32768

RING_BYTES = 120 * 1024
# Of a multiprocessor's shared memory. If two blocks fit, a product that starts early takes up to 3 times as long.
_OVER_HALF = 116 * 1024
_MOST_STAGES = 32  # a lane sets up the barrier of each
_BARRIER_BYTES = 8


class Team(NamedTuple):
    """The warps that share a row."""

    warps: int
    width: int  # of the columns that each takes


class Layout(NamedTuple):
    blocks: int
    warps: int
    shared_bytes: int
    stages: int


def team_for(depth: int) -> Team:
    """Each warp's piece starts a line of the cache."""
    width = -(-depth // (64 * min(-(-depth // WIDEST), WARPS))) * 64
    return Team(-(-depth // width), width)


def team_for_experts(top_k: int, inner: int, shared: int) -> Team | None:
    """For their down products, in which a warp's piece lies within one expert. None if they are too wide."""
    for pieces in range(-(-inner // WIDEST), 0, -1):
        width = -(-inner // (64 * pieces)) * 64
        warps = top_k * -(-inner // width) + -(-shared // width)
        if warps <= WARPS and width * WARPS <= DEEPEST:
            return Team(warps, width)
    return None


def layout(gpu: Gpu, results: int, rows_each: int, team: Team) -> Layout:
    """A thread makes at most one result, so a large product runs in several waves."""
    teams = max(WARPS // team.warps, 1)
    warps = teams * team.warps
    blocks = min(results, gpu.multiprocessors * -(-results // (gpu.multiprocessors * warps * 32)))
    rows, stage_bytes = -(-results // blocks) * rows_each, warps * team.width * 2
    turns = -(-rows // teams)
    stages = min(turns, max(RING_BYTES // stage_bytes, 2), _MOST_STAGES)
    shared_bytes = stages * (stage_bytes + warps * _BARRIER_BYTES) + rows * team.warps * 4
    return Layout(blocks, warps, to_claim(shared_bytes, stages, turns), stages)


def to_claim(shared_bytes: int, stages: int, turns: int) -> int:
    """A block whose weights do not all fit in its ring has to be alone on its multiprocessor."""
    return shared_bytes if stages == turns else max(shared_bytes, _OVER_HALF)
