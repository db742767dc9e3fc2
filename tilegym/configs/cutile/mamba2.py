"""Configs for Mamba2's gradients. Its forward pass has those of `chunk_scan.py`."""

from tilegym.configs import Gpu
from tilegym.configs.cutile.chunk_scan import ChunkTile, chunk_sizes
from tilegym.configs.rules import tunable, vary


@tunable(vary("features", 32, 64), vary("warps occupancy", (4, 1), (4, 2), (8, 1), (8, 2)), vary("latency", 1, 2, 3))
def mamba2_groups(gpu: Gpu, features: int, itemsize: int) -> ChunkTile:
    tokens, features = chunk_sizes(gpu, features, itemsize, solves=False)
    return ChunkTile(tokens, min(features, tokens), tokens, 2, warps=4, occupancy=2)


def mamba2_decays(chunk: ChunkTile) -> ChunkTile:
    return ChunkTile(chunk.tokens, 1, 1, warps=4, occupancy=8)
