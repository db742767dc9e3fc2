"""The config for a decoding step's attention."""

from tilegym.configs import Gpu, padded_head_dims
from tilegym.configs.cutile import AttentionTile
from tilegym.configs.cutile.attention import OCCUPANCY
from tilegym.configs.cutile.paged import PagedTile, in_runs
from tilegym.configs.rules import tunable, vary


@tunable(vary("keys", 32, 64, 128), vary("latency", 1, 3), OCCUPANCY, lengths=["groups"])
def attention_step(
    gpu: Gpu, groups: int, members: int, features: int, itemsize: int, longest_run: int | None, aligned: bool
) -> PagedTile:
    """There are `groups` KV heads in the batch, with `members` query heads each. Only pages have a `longest_run`."""
    dims, rows = padded_head_dims(features, features), 8 if members <= 8 else 16
    if dims[0] > 256:  # with fewer keys the warps repeat one another, and spill
        tile = AttentionTile(rows, 64 if itemsize == 2 and gpu.is_roomy else 16, *dims, 1, warps=8, occupancy=1)
    elif dims[0] == 128 and itemsize == 2 and aligned and gpu.arch in (86, 89):  # 64 keys spill there
        tile = AttentionTile(rows, 128, *dims, 1, occupancy=2)
    elif itemsize == 4 or not gpu.is_roomy or not aligned or (longest_run or 16) < 16:
        tile = AttentionTile(rows, 64 if dims[0] == 128 and itemsize == 2 else 32, *dims, 1, occupancy=2)
    elif dims[0] <= 64:
        tile = AttentionTile(rows, 128, *dims, 3, occupancy=32 // rows)
    elif dims[0] == 128 and 64 <= groups <= gpu.multiprocessors:  # a block has its multiprocessor to itself
        tile = AttentionTile(rows, 128 if gpu.arch == 90 else 64, *dims, 3, occupancy=2)
    else:
        tile = AttentionTile(rows, 64, *dims, 1, occupancy=max(4096 // (rows * dims[0]), 1))
    return PagedTile(**vars(tile)) if longest_run is None else in_runs(tile, longest_run, aligned)


def step_splits(gpu: Gpu, tile: AttentionTile, blocks: int, keys: int | None) -> int:
    """How many blocks may share a KV head. Without the most `keys` that a row can see, it suits any length."""
    if keys is not None and (keys <= 8 * blocks or keys * tile.features <= 32768):
        return 1  # merging would take longer than the few tiles that it saves
    return min(tile.resident_blocks(gpu), 2 * gpu.multiprocessors) // blocks
