"""Configs for the gated delta rule. Its forward pass by chunks has those of `chunk_scan.py`."""

from tilegym.configs import Gpu, padded_head_dims
from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile.chunk_scan import ChunkTile, chunk_sizes
from tilegym.configs.rules import tunable, vary


@tunable(
    vary("values warps occupancy", (64, 4, 1), (64, 4, 2), (64, 8, 1), (128, 8, 1)),
    vary("latency", 1, 2, 3),
    lengths=["scans"],
)
def delta_rule_scan_back(gpu: Gpu, scans: int, features: int, value_features: int, itemsize: int) -> ChunkTile:
    """As for `chunk_scan`, a head's values are split while that leaves multiprocessors idle."""
    tokens, features = chunk_sizes(gpu, features, itemsize, solves=True)
    if itemsize == 4 or features > 128:
        return ChunkTile(tokens, features, 32 if itemsize == 2 else 16, 1, warps=8 if itemsize == 2 else 4)
    if not gpu.is_roomy:
        return ChunkTile(tokens, features, 32, 1, warps=4)
    is_whole = value_features > 64 and 2 * scans > gpu.multiprocessors
    return ChunkTile(tokens, features, 128 if is_whole else 64, 3, warps=8, occupancy=1)


@tunable(*(vary("values warps occupancy", (32, 4, 2), (64, 4, 1), (64, 8, 1), part=part) for part in range(3)))
def delta_rule_gradients(gpu: Gpu, features: int, itemsize: int) -> tuple[ChunkTile, ...]:
    """For the kernels of the mixes, the queries and the keys."""
    tokens, features = chunk_sizes(gpu, features, itemsize, solves=True)
    if itemsize == 4 or features > 128 or not gpu.is_roomy:
        return (ChunkTile(tokens, features, 16, 1, warps=8),) * 3
    return (ChunkTile(tokens, features, 64, 2, warps=4, occupancy=2),) * 3


@tunable(
    vary("columns warps occupancy", (16, 4, 6), (32, 4, 4), (32, 8, 4), (64, 8, 2), (128, 8, 2)), lengths=["scans"]
)
def delta_rule_steps(gpu: Gpu, scans: int, features: int) -> RowTile:
    """A band of a state's columns, narrower where few heads would leave multiprocessors idle."""
    rows, _ = padded_head_dims(features, 1)
    if scans <= 64 and rows <= 128:
        return RowTile(rows, 16, warps=4, occupancy=6)
    return RowTile(rows, 32, warps=8, occupancy=4 if rows <= 128 else 3)


@tunable(vary("columns warps occupancy", (16, 4, 6), (32, 4, 4), (32, 8, 4), (64, 8, 2)))
def delta_rule_step(gpu: Gpu, features: int) -> RowTile:
    """A band of a state's columns."""
    rows, _ = padded_head_dims(features, 1)
    return RowTile(rows, 32 if rows <= 128 else 16, warps=4, occupancy=4)


def delta_rule_step_norm(value_features: int) -> RowTile:
    """A head for each warp."""
    return RowTile(4, padded_head_dims(1, value_features)[1], warps=4, occupancy=8)
