"""Configs for latent attention."""

from dataclasses import dataclass

from tilegym.configs import Gpu, next_power_of_2, padded_head_dims
from tilegym.configs.cutile import Config, GemmTile, RowTile
from tilegym.configs.rules import tunable, vary


@dataclass(frozen=True)
class LatentTile(Config):
    rows: int  # queries in prefill, and otherwise one query's heads
    keys: int
    features: int
    value_features: int
    rotary_features: int
    latency: int = 3


@dataclass(frozen=True)
class AbsorbTile(Config):
    rows: int  # of the batch
    columns: int  # of a latent
    plain_features: int
    features: int
    rotary_features: int


PART_SUM = RowTile(32, 64, warps=4, occupancy=6)
_LATENCY = vary("latency", 1, 2, 3, 6, 10)
_HEAD_HINTS = vary("warps occupancy", (4, 1), (4, 2), (4, 3), (4, 4), (8, 1), (8, 2))


@tunable(
    vary("rows keys warps occupancy", (64, 64, 4, 2), (64, 128, 4, 2), (128, 64, 8, 1), (128, 128, 8, 1)), _LATENCY
)
def mla(gpu: Gpu, features: int, value_features: int, rotary_features: int, itemsize: int) -> LatentTile:
    dims = _padded(features, value_features, rotary_features)
    if itemsize == 4:
        side = 32 if max(dims) <= 128 else 16
        return LatentTile(side, side, *dims, 1)
    if not gpu.is_roomy:
        if sum(dims) <= 320:
            return LatentTile(128, 16 if gpu.has_tma else 32, *dims, 2, warps=8)
        return LatentTile(min(64, 8192 // max(dims)), 16, *dims, 2)
    if sum(dims) <= 320:
        return LatentTile(64, 128, *dims, occupancy=2)
    if max(dims) <= 256:
        return LatentTile(128, 32, *dims, warps=8, occupancy=1)
    return LatentTile(64, 32, *dims, 2, warps=8, occupancy=1)


@tunable(vary("rows", 16, 32, 64), vary("keys", 32, 64, 128), _HEAD_HINTS, _LATENCY)
def mla_decoding(gpu: Gpu, heads: int, features: int, rotary_features: int, itemsize: int) -> LatentTile:
    dims = _padded(features, features, rotary_features)
    if itemsize == 4 or not gpu.is_roomy:
        return LatentTile(16, 16 if itemsize == 4 else 32, *dims, 1, occupancy=1)
    return LatentTile(16 if heads <= 16 else 32, 64, *dims, 10, warps=4 if heads <= 16 else 8, occupancy=1)


@tunable(vary("rows", 16, 32, 64), vary("keys", 32, 64, 128), _HEAD_HINTS)
def sparse_mla(
    gpu: Gpu, heads: int, features: int, value_features: int, rotary_features: int, itemsize: int
) -> LatentTile:
    """`heads` is how many share a KV head."""
    dims = _padded(features, value_features, rotary_features)
    if itemsize == 4 or not gpu.is_roomy:
        return LatentTile(16, 16 if itemsize == 4 or max(dims) > 128 else 32, *dims)
    rows = 16 if heads <= 16 else 32
    if max(dims) > 128:
        return LatentTile(rows, 64, *dims, warps=8, occupancy=1)
    return LatentTile(rows, 64, *dims, warps=4, occupancy=3 if rows == 16 else 2)


@tunable(
    vary("rows", 16, 32, part=0),
    vary("warps occupancy", (4, 1), (4, 2), (8, 1), part=0),
    vary("occupancy", 2, 4, 6, part=1),
)
def sparse_mla_backward(
    gpu: Gpu, heads: int, features: int, value_features: int, rotary_features: int, itemsize: int, keys_are_values: bool
) -> tuple[LatentTile, GemmTile]:
    """For the queries' gradients, and for the listed entries' parts of the others."""
    dims = _padded(features, value_features, rotary_features)
    if itemsize == 4 or not gpu.is_roomy:
        return LatentTile(16, 16, *dims, occupancy=1), GemmTile(64, 64, 16)
    parts = GemmTile(128, 64, 16 if heads <= 16 else 32, warps=4, occupancy=4)
    if max(dims) > 128:  # with values of their own, 32 heads leave no room for the tensor cores' operands
        return LatentTile(32 if keys_are_values else 16, 64, *dims, warps=8, occupancy=1), parts
    return LatentTile(16 if heads <= 16 else 32, 64, *dims, warps=4, occupancy=2), parts


@tunable(vary("columns", 32, 64, 128, part=0), vary("warps occupancy", (4, 1), (4, 2), (8, 1), part=1))
def latent_step(
    gpu: Gpu, plain_features: int, features: int, rotary_features: int, itemsize: int
) -> tuple[AbsorbTile, LatentTile]:
    """For absorbing the keys' weights into the queries, and for attending."""
    plain, latent, rotary = _padded(plain_features, features, rotary_features)
    absorb = AbsorbTile(16, min(latent, 64), plain, latent, rotary, warps=4, occupancy=4)
    if itemsize == 4 or not gpu.is_roomy:
        return absorb, LatentTile(16, 16 if itemsize == 4 else 32, latent, latent, rotary, 1, occupancy=1)
    return absorb, LatentTile(16, 64, latent, latent, rotary, warps=4, occupancy=1)


def latent_step_expand(gpu: Gpu, room: int, features: int) -> GemmTile:
    """`room` is how many blocks could share a row's keys. Few classes of it mean few compiles."""
    most = 16 if gpu.arch // 10 == 10 else 64  # tileiras 13.5 crashes on 64 for sm_100
    splits = most if room > 16 else 16 if room > 4 else 4
    depth = min(max(next_power_of_2(features), 16), 128)
    return GemmTile(64, 16 if splits == 64 else 32, depth, splits=splits, warps=4, occupancy=4)


def _padded(features: int, value_features: int, rotary_features: int) -> tuple[int, int, int]:
    return *padded_head_dims(features, value_features), max(next_power_of_2(rotary_features), 16)
