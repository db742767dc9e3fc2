"""Configs for the recurrences and their convolution. They follow from register and shared-memory counts."""

from dataclasses import dataclass

from tilegym.configs import Gpu, padded_head_dims
from tilegym.configs.cutile import Config, RowTile
from tilegym.configs.rules import tunable, vary


@dataclass(frozen=True)
class ChunkTile(Config):
    tokens: int  # of a chunk; all the kernels of one call agree on it
    features: int  # of the queries and keys
    values: int  # how many of a value's features a block takes at once
    latency: int | None = None


@dataclass(frozen=True)
class ConvTile(Config):
    channels: int
    runs: int  # side by side
    tokens: int  # of a run, one after the other


CONV_STEP = ConvTile(256, 1, 1, warps=4)


def _chunk(gpu: Gpu, features: int, itemsize: int) -> tuple[int, int]:
    """Its tokens, and its keys' padded features."""
    features, _ = padded_head_dims(features, 1)
    tokens = 64 if itemsize == 2 else 32
    return tokens // 2 if features > 128 and (itemsize == 4 or not gpu.is_roomy) else tokens, features


@tunable(vary("warps occupancy", (4, 2), (4, 3), (4, 4), (8, 2)))
def chunk_mixes(gpu: Gpu, features: int, itemsize: int) -> ChunkTile:
    tokens, features = _chunk(gpu, features, itemsize)
    return ChunkTile(tokens, features, tokens, warps=4, occupancy=2)


@tunable(
    vary("values warps occupancy", (64, 4, 1), (64, 4, 2), (128, 8, 1), (32, 4, 2)),
    vary("latency", 1, 2, 3, 6),
    lengths=["scans"],
)
def chunk_scan(gpu: Gpu, scans: int, features: int, value_features: int, itemsize: int, solves: bool) -> ChunkTile:
    """`scans` is the batch times the heads. A head's values are split while that leaves multiprocessors idle."""
    tokens, features = _chunk(gpu, features, itemsize)
    if itemsize == 4 or features > 128:
        return ChunkTile(tokens, features, 32 if itemsize == 2 else 16, 1, warps=8 if itemsize == 2 else 4)
    if not gpu.is_roomy:
        return ChunkTile(tokens, features, 32, 1, warps=4)
    if value_features > 64 and 2 * scans > gpu.multiprocessors:
        return ChunkTile(tokens, features, 128, 3, warps=8, occupancy=1)
    return ChunkTile(tokens, features, 64, 3, warps=4, occupancy=1)


@tunable(vary("features", 32, 64), vary("warps occupancy", (4, 1), (4, 2), (8, 1), (8, 2)), vary("latency", 1, 2, 3))
def mamba2_groups(gpu: Gpu, features: int, itemsize: int) -> ChunkTile:
    tokens, features = _chunk(gpu, features, itemsize)
    return ChunkTile(tokens, min(features, tokens), tokens, 2, warps=4, occupancy=2)


def mamba2_decays(chunk: ChunkTile) -> ChunkTile:
    return ChunkTile(chunk.tokens, 1, 1, warps=4, occupancy=8)


@tunable(vary("columns", 16, 32, 64), vary("warps occupancy", (4, 4), (4, 6), (8, 2), (8, 4)), lengths=["scans"])
def delta_rule_steps(gpu: Gpu, scans: int, features: int) -> RowTile:
    """Columns of a state. 32 of them are a 128-byte line."""
    rows, _ = padded_head_dims(features, 1)
    return RowTile(rows, 32, warps=4 if rows <= 128 else 8, occupancy=4 if rows <= 128 else 2)


@tunable(
    vary("channels runs tokens", (1024, 1, 8), (1024, 1, 16), (1024, 1, 32), (512, 1, 32), (256, 4, 16), (8, 128, 1)),
    vary("occupancy", 2, 3, 4, 6),
)
def causal_conv(gpu: Gpu, channels_last: bool) -> ConvTile:
    """Neighbouring threads take neighbours in memory."""
    return ConvTile(1024, 1, 16, warps=4, occupancy=4) if channels_last else ConvTile(4, 256, 1, warps=4, occupancy=6)
