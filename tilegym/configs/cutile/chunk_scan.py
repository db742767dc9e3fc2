"""Configs for the kernels that the chunked recurrences share."""

from dataclasses import dataclass

from tilegym.configs import Gpu, padded_head_dims
from tilegym.configs.cutile import Config
from tilegym.configs.rules import tunable, vary


@dataclass(frozen=True)
class ChunkTile(Config):
    tokens: int  # of a chunk; all the kernels of one call agree on it
    features: int  # of the queries and keys
    values: int  # how many of a value's features a block takes at once
    latency: int | None = None


def chunk_sizes(gpu: Gpu, features: int, itemsize: int, solves: bool) -> tuple[int, int]:
    """Its tokens, and its keys' padded features."""
    features, _ = padded_head_dims(features, 1)
    tokens = 64 if itemsize == 2 else 32
    is_too_wide = features > 128 and (itemsize == 4 or not gpu.is_roomy)
    spills = solves and features == 128 and itemsize == 2 and not gpu.is_roomy
    return tokens // 2 if is_too_wide or spills else tokens, features


@tunable(vary("warps occupancy", (4, 2), (4, 3), (4, 4), (8, 2)))
def chunk_mixes(gpu: Gpu, features: int, itemsize: int, solves: bool) -> ChunkTile:
    tokens, features = chunk_sizes(gpu, features, itemsize, solves)
    is_light = gpu.is_roomy and itemsize == 2 and features <= 128 and not solves
    if is_light and gpu.arch != 90:  # on sm_100 it spills unless a block has the multiprocessor to itself
        return ChunkTile(tokens, features, tokens, warps=4, occupancy=1)
    return ChunkTile(tokens, features, tokens, warps=4, occupancy=4 if is_light else 2)


@tunable(
    vary("values warps occupancy", (64, 4, 1), (64, 4, 2), (64, 8, 1), (128, 8, 1)),
    vary("latency", 1, 2, 3, 6),
    lengths=["scans"],
)
def chunk_scan(gpu: Gpu, scans: int, features: int, value_features: int, itemsize: int, solves: bool) -> ChunkTile:
    """`scans` is the batch times the heads. A head's values are split while that leaves multiprocessors idle."""
    tokens, features = chunk_sizes(gpu, features, itemsize, solves)
    if itemsize == 4 or features > 128:
        return ChunkTile(tokens, features, 32 if itemsize == 2 else 16, 1, warps=8 if itemsize == 2 else 4)
    if not gpu.is_roomy:
        return ChunkTile(tokens, features, 32, 1, warps=4)
    if value_features > 64 and 2 * scans > gpu.multiprocessors:
        return ChunkTile(tokens, features, 128, 3, warps=8, occupancy=1)
    # With 4 warps and a multiprocessor to itself, the compiler overlaps three chunks, and spills.
    return ChunkTile(tokens, features, 64, 3, warps=8 if solves else 4, occupancy=1 if solves else 2)
