"""Configs for attention: over a prompt, backward, and in decoding."""

from dataclasses import replace

from tilegym.configs import Gpu, next_power_of_2, padded_head_dims
from tilegym.configs.cutile import AttentionTile, GemmTile, RowTile
from tilegym.configs.rules import tunable, vary

FLAT_SUM = RowTile(2, 1024)
LATENCY = vary("latency", 2, 3, 6, 10)
OCCUPANCY = vary("occupancy", 1, 2, 4)
PANEL_SLOTS = 8  # the most tiles of queries whose scores the backward pass of wide heads holds at once


@tunable(vary("rows keys warps occupancy", (64, 128, 4, 2), (64, 64, 4, 2), (128, 64, 8, 1), (128, 128, 8, 1)), LATENCY)
def attention(gpu: Gpu, features: int, value_features: int, itemsize: int) -> AttentionTile:
    tile = padded_prefill(gpu, features, value_features, itemsize)
    if itemsize != 2:
        return tile
    dims = in_two_pieces(features), in_two_pieces(value_features)
    if gpu.is_roomy and dims[0] > 128 and dims[1] <= 128 and sum(dims) <= 320:  # the tile of `mla`
        return AttentionTile(64, 128, *dims, occupancy=2)
    if gpu.arch == 90 and max(dims) < 128:
        return AttentionTile(64, 128, *dims, occupancy=2)
    return replace(tile, features=dims[0], value_features=dims[1])


def in_two_pieces(features: int) -> int:
    """The least sum of two tiles' widths that holds a head of 65 to 256 features. Other heads are one tile."""
    whole = max(next_power_of_2(features), 16)
    return whole // 2 + max(next_power_of_2(features - whole // 2), 16) if 64 < features <= 256 else whole


def padded_prefill(gpu: Gpu, features: int, value_features: int, itemsize: int) -> AttentionTile:
    """With each head in one tile."""
    dims = padded_head_dims(features, value_features)
    if itemsize == 4:
        return AttentionTile(32 if max(dims) <= 128 else 16, 32 if max(dims) <= 128 else 16, *dims)
    if not gpu.is_roomy:
        return _small_prefill(gpu, dims)
    if gpu.arch != 90 and 128 <= max(dims) <= 256:  # Hopper's tiles spill on sm_100
        return AttentionTile(128, 128 if max(dims) == 128 else 32, *dims, warps=8, occupancy=1)
    if 64 < features <= 96 and max(dims) == 128 and itemsize == 2:  # such rows straddle cache lines: share their loads
        return AttentionTile(128, 128, *dims, warps=8, occupancy=1)
    if max(dims) <= 128:
        return AttentionTile(64, 128, *dims, occupancy=2)
    if max(dims) <= 256:
        return AttentionTile(128, 64, *dims, warps=8, occupancy=1)
    return AttentionTile(64, 32, *dims, warps=8, occupancy=1)


def _small_prefill(gpu: Gpu, dims: tuple[int, int]) -> AttentionTile:
    """For cards whose tensor cores take every operand from registers. Without TMA, loads need many registers too."""
    width = max(dims)
    if width == 256:
        return AttentionTile(32, 32, *dims, 1, warps=8)
    keys = 32 if width <= 64 and not gpu.has_tma else min(64, 8192 // width)
    return AttentionTile(min(64, 16384 // width), keys, *dims)


@tunable(vary("latency", 1, 2, 3, part=0), vary("latency", 1, 2, 3, part=1), vary("occupancy", 1, 2, part=1))
def attention_backward(
    gpu: Gpu, features: int, value_features: int, itemsize: int
) -> tuple[AttentionTile, AttentionTile]:
    """For the gradient of q, and for those of k and v. The second's rows divide the first's."""
    dims = padded_head_dims(features, value_features)
    if itemsize == 4:
        side = 32 if max(dims) <= 64 else 16
        return AttentionTile(side, side, *dims, 1), AttentionTile(side, side, *dims, 1)
    if not gpu.is_roomy and max(dims) == 128:  # 4 warps would spill
        return AttentionTile(64, 32, *dims, 2, warps=8), AttentionTile(32, 32, *dims, 2, warps=8)
    if gpu.arch != 90:
        side = min(64, 8192 // max(dims))
        return AttentionTile(side, side // 2, *dims, 2), AttentionTile(side // 2, side, *dims, 2)
    if max(dims) <= 128:
        return AttentionTile(128, 64, *dims, 2, warps=8, occupancy=1), AttentionTile(
            64, 64, *dims, warps=4, occupancy=2
        )
    dims = in_two_pieces(features), in_two_pieces(value_features)
    keys = 64 if sum(dims) <= 320 else 32
    return AttentionTile(128, keys, *dims, warps=8, occupancy=1), AttentionTile(32, 128, *dims, warps=8, occupancy=1)


@tunable(
    vary("latency", 2, 3, 6, 10, part=0),
    vary("latency", 3, 6, 10, part=1),
    vary("n warps occupancy", (128, 4, 2), (128, 8, 1), (256, 8, 1), part=1),
)
def wide_attention_backward(gpu: Gpu, itemsize: int) -> tuple[AttentionTile, GemmTile]:
    """For a square tile of scores, whose `features` are a step's, and for the products, whose `m` is its side."""
    if itemsize == 4:
        return AttentionTile(32, 32, 32, 32, 1), GemmTile(32, 64, 32, 1)
    if gpu.arch != 90:
        return AttentionTile(64, 64, 32, 32, 2), GemmTile(64, 128, 32, 2)
    return AttentionTile(128, 128, 64, 64, 6, warps=8, occupancy=1), GemmTile(128, 256, 64, 6, warps=8, occupancy=1)


def panel_slots(gpu: Gpu, heads: int) -> int:
    """`heads` are those of the whole batch. Where they fill the GPU with half a panel, that saves memory."""
    return PANEL_SLOTS // 2 if heads * PANEL_SLOTS >= 2 * gpu.multiprocessors else PANEL_SLOTS


def deltas(value_features: int) -> RowTile:
    columns = max(next_power_of_2(value_features), 16)
    return RowTile(2048 // columns, columns, warps=4)


@tunable(vary("keys", 32, 64, 128), LATENCY, OCCUPANCY, lengths=["groups", "rows"])
def decode(
    gpu: Gpu, groups: int, rows: int, features: int, value_features: int, itemsize: int, biased: bool
) -> AttentionTile:
    """`groups` is the batch times the KV heads, and `rows` the queries of all the heads in one group."""
    dims = padded_head_dims(features, value_features)
    keys = max(16, min(128, (32768 if gpu.is_roomy else 16384) // (max(dims) * max(itemsize, 2))))
    if itemsize == 4 or not gpu.is_roomy or max(dims) > 256:
        return AttentionTile(16, min(keys, 32 if itemsize == 4 else 64), *dims, 2)
    # Long runs of keys: load far ahead. A bias is loaded for every row of the tile, so it keeps the low one.
    if (rows > 16 or 2 * groups > gpu.multiprocessors) and not biased:
        return AttentionTile(64, keys, *dims, 10, peels=True, occupancy=1, starts_early=gpu.arch == 90)
    return AttentionTile(16, keys, *dims, 2, occupancy=2)
