"""Configs for the cuTile kernels, from sweeps on an H100. Other GPUs get smaller tiles that fit their shared memory.

Every distinct config is a compile. So a rule may follow a model's sizes closely, but lengths only coarsely.
"""

import dataclasses
import functools
from dataclasses import dataclass

from tilegym.configs import Gpu, next_power_of_2, padded_head_dims
from tilegym.configs.rules import tunable, vary


@dataclass(frozen=True, kw_only=True)
class Config:
    """Compiler hints, which move a kernel's time by 2x or more. None leaves one to the compiler."""

    occupancy: int | None = None  # blocks per multiprocessor
    warps: int | None = None
    cluster: int | None = None  # multiprocessors that share one block, and so its loads
    starts_early: bool = False  # while the previous kernel ends; it must then wait for that one to read its results

    def resident_blocks(self, gpu: Gpu) -> int:
        """How many blocks the GPU runs at once."""
        return gpu.multiprocessors * (self.occupancy or 1) // (self.cluster or 1)


@dataclass(frozen=True)
class RowTile(Config):
    rows: int
    columns: int


@dataclass(frozen=True)
class GemvTile(Config):
    rows: int
    columns: int
    chunks: int  # how many such tiles of weights are in flight at once


@dataclass(frozen=True)
class GemmTile(Config):
    m: int
    n: int
    k: int
    latency: int | None = None  # 1 to 10; a higher one has the compiler load further ahead
    splits: int = 1


@dataclass(frozen=True)
class AttentionTile(Config):
    rows: int
    keys: int
    features: int
    value_features: int
    latency: int = 3
    peels: bool = False  # whether key tiles that need no mask get a loop of their own


ELEMENTWISE = RowTile(1, 1024)
SCALING = RowTile(1, 4096, occupancy=8)
TALL_SUM = RowTile(128, 16)
FLAT_SUM = RowTile(2, 1024)
PADDING = RowTile(8, 512)
ONE_TOKEN_GATE = RowTile(1, 2048, warps=4, occupancy=6)
ONE_TOKEN_DOWN = RowTile(4, 256, warps=4, occupancy=4)
MOE_GATE = RowTile(4, 256)

_ROW_HINTS = vary("warps occupancy", (4, 6), (4, 12), (8, 3), (8, 6), (16, 2), (16, 3), (32, 1))
_LATENCY = vary("latency", 2, 3, 6, 10)
_OCCUPANCY = vary("occupancy", 1, 2, 4)


@tunable(_ROW_HINTS)
def rms_norm(gpu: Gpu, width: int) -> RowTile:
    return _held_rows(min(max(next_power_of_2(width), 16), 16384))


@tunable(vary("warps occupancy", (4, 2), (4, 4), (8, 1), (8, 2), (8, 3), (16, 1)))
def rms_norm_backward(gpu: Gpu, width: int) -> RowTile:
    columns = min(max(next_power_of_2(width), 16), 8192)
    warps = max(columns // 512, 4)
    return RowTile(max(1, 2048 // columns), columns, warps=warps, occupancy=16 // warps)


def holds_softmax_rows(width: int) -> bool:
    """Whether a row stays in registers. Its width may be a length, so only four tiles are used for that."""
    return width % 16 == 0 and (width <= 4096 or 16384 < width <= 32768)


@functools.cache
def softmax(width: int) -> RowTile:
    if holds_softmax_rows(width):
        return _held_rows(next(columns for columns in (256, 1024, 4096, 32768) if width <= columns))
    if width > 32768 and width % 16 == 0:
        return RowTile(1, 32768, warps=32, occupancy=1)
    return RowTile(1, 2048, warps=4, occupancy=6 if width % 16 else 10)  # ragged rows need more registers


@functools.cache
def softmax_backward(width: int) -> tuple[RowTile, bool]:
    """The tile, and whether it holds whole rows. There are two inputs, so half as many columns fit."""
    if width <= 4096 and holds_softmax_rows(width):
        tile = softmax(width)
        return dataclasses.replace(tile, occupancy=32 // (tile.warps or 4)), True
    return RowTile(1, 4096, warps=8, occupancy=3), False


@tunable(vary("columns warps occupancy", (4096, 8, 4), (8192, 16, 2), (16384, 16, 2), (32768, 32, 1)))
def cross_entropy(gpu: Gpu, classes: int) -> RowTile:
    if classes > 32768 and classes % 16 == 0:
        return RowTile(1, 32768, warps=32, occupancy=1)
    return RowTile(1, 2048, warps=4, occupancy=6)


def _held_rows(columns: int) -> RowTile:
    """Two 16-byte loads per thread, and so few registers that a multiprocessor holds 48 warps."""
    warps = min(max(columns // 512, 4), 32)
    return RowTile(max(1, 2048 // columns), columns, warps=warps, occupancy=max(1, 48 // warps))


@tunable(vary("rows", 8, 16, 32, 64))
def rope(gpu: Gpu, pairs: int) -> RowTile:
    columns = max(next_power_of_2(pairs), 8)
    return RowTile(max(1, 1024 // columns), columns, warps=4, starts_early=gpu.arch == 90)


@tunable(
    vary(
        "m n warps occupancy cluster",
        (256, 256, 8, 1, 2),
        (128, 256, 8, 1, None),
        (128, 128, 8, 1, None),
        (128, 128, 4, 2, None),
        (64, 64, 4, 2, None),
    ),
    vary("k", 32, 64),
    lengths=["m"],
)
def gemm(gpu: Gpu, m: int, n: int, itemsize: int, gated: bool, aligned: bool) -> GemmTile:
    if itemsize == 4:
        return GemmTile(64, 64, 32)
    if not aligned:  # without TMA each thread loads element by element, and a larger tile takes 12 s to compile
        return GemmTile(64, 64, 32, warps=8)
    if m <= 64 or m * n < 24 * 256 * 256:  # large tiles would leave most multiprocessors idle
        return GemmTile(64, 64, 64, 6 if gpu.is_roomy and not gated else None, occupancy=2)
    if not gpu.is_roomy:
        return GemmTile(128, 64 if gated else 128, 32, warps=8)
    if gated:
        return GemmTile(128, 128, 64, warps=8, occupancy=1)
    return GemmTile(256, 256, 64, warps=8, occupancy=1, cluster=2)


@tunable(
    vary(
        "rows chunks occupancy", (1, 2, 12), (2, 2, 4), (2, 2, 8), (4, 1, 5), (4, 1, 7), (4, 2, 4), (8, 1, 4), (8, 2, 3)
    )
)
def gemv(gpu: Gpu, rows: int, depth: int, normed: bool, gated: bool) -> GemvTile:
    """Each has the highest occupancy at which it does not spill. More rows share the work of a norm."""
    chunks = -(-depth // 1024)
    if gated:
        return GemvTile(4, 1024, 1, warps=4, occupancy=3) if chunks == 1 else GemvTile(2, 1024, 2, warps=4, occupancy=4)
    if normed and rows <= 32768:
        return GemvTile(4, 1024, 1, warps=4, occupancy=5)
    if normed:
        return GemvTile(8, 1024, 1, warps=4, occupancy=4) if chunks == 1 else GemvTile(4, 1024, 2, warps=4, occupancy=4)
    if rows <= 1024 and chunks <= 5:  # all blocks are resident, with all of their weights in flight
        return GemvTile(2, 1024, chunks, warps=4, occupancy=4)
    return GemvTile(2, 1024, min(chunks, 2), warps=4, occupancy=8)


@tunable(vary("n", 16, 32, 64), vary("k", 64, 128, 256), lengths=["m"])
def stacked_gemm(gpu: Gpu, m: int, itemsize: int, aligned: bool) -> GemmTile:
    rows = max(next_power_of_2(m), 16)
    if not (gpu.is_roomy and aligned):
        return GemmTile(rows, 32, 128 // itemsize, occupancy=2)
    return GemmTile(rows, 32, (512 if rows == 16 else 256) // itemsize, 10, occupancy=2)


@tunable(vary("n", 32, 64, 128), vary("k", 64, 128, 256), vary("splits", 1, 2, 4, 8))
def few_rows_gemm(gpu: Gpu, n: int, k: int, itemsize: int, gated: bool, aligned: bool) -> GemmTile:
    """A gate doubles the weights in flight, so it is tuned apart."""
    deep = gpu.is_roomy and aligned
    depth = (256 if deep else 128) // itemsize
    # A third of the multiprocessors can already saturate memory; only below that is a second launch worth it.
    tiles = -(-n // 64)
    splits = 1 if 3 * tiles >= gpu.multiprocessors else min(gpu.multiprocessors // tiles, k // (8 * depth), 16)
    return GemmTile(16, 64, depth, 10 if deep else None, max(splits, 1), occupancy=2)


@tunable(
    vary("rows keys warps occupancy", (64, 128, 4, 2), (64, 64, 4, 2), (128, 64, 8, 1), (128, 128, 8, 1)), _LATENCY
)
def attention(gpu: Gpu, features: int, value_features: int, itemsize: int) -> AttentionTile:
    dims = padded_head_dims(features, value_features)
    row_bytes = max(dims) * max(itemsize, 2)  # values in float8 are widened
    if itemsize == 4:
        return AttentionTile(32 if max(dims) <= 128 else 16, 32 if max(dims) <= 128 else 16, *dims)
    if not gpu.is_roomy:
        return AttentionTile(min(64, 32768 // row_bytes), min(64, 16384 // row_bytes), *dims)
    if max(dims) <= 128:
        return AttentionTile(64, 128, *dims, occupancy=2)
    if max(dims) <= 256:
        return AttentionTile(128, 64, *dims, warps=8, occupancy=1)
    return AttentionTile(64, 32, *dims, warps=8, occupancy=1)


@tunable(vary("latency", 1, 2, 3, part=0), vary("latency", 1, 2, 3, part=1), vary("occupancy", 1, 2, part=1))
def attention_backward(
    gpu: Gpu, features: int, value_features: int, itemsize: int
) -> tuple[AttentionTile, AttentionTile]:
    """For the gradient of q, and for those of k and v. The second's rows divide the first's."""
    dims = padded_head_dims(features, value_features)
    if itemsize == 4:
        side = 32 if max(dims) <= 64 else 16
        return AttentionTile(side, side, *dims, 1), AttentionTile(side, side, *dims, 1)
    if gpu.arch != 90:
        side = min(64, 8192 // max(dims))
        return AttentionTile(side, side // 2, *dims, 2), AttentionTile(side // 2, side, *dims, 2)
    if max(dims) <= 128:
        return AttentionTile(128, 64, *dims, 2, warps=8, occupancy=1), AttentionTile(
            64, 64, *dims, warps=4, occupancy=2
        )
    return AttentionTile(128, 32, *dims, warps=8, occupancy=1), AttentionTile(32, 128, *dims, warps=8, occupancy=1)


@tunable(vary("keys", 32, 64, 128), _LATENCY, _OCCUPANCY, lengths=["groups", "rows"])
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


@tunable(vary("keys", 32, 64, 128), _OCCUPANCY, lengths=["groups"])
def attention_step(gpu: Gpu, groups: int, features: int, itemsize: int) -> AttentionTile:
    dims = padded_head_dims(features, features)
    if dims[0] > 256:  # with fewer keys the warps repeat one another, and spill
        return AttentionTile(16, 64 if itemsize == 2 and gpu.is_roomy else 16, *dims, 1, warps=8, occupancy=1)
    return AttentionTile(16, 64 if dims[0] == 128 and itemsize == 2 else 32, *dims, 1, occupancy=2)


@tunable(
    *(vary("n", 32, 64, 128, 256, part=part) for part in (0, 1)),
    vary("occupancy", 1, 2, part=1),
    lengths=["rows_per_expert"],
)
def moe(gpu: Gpu, rows_per_expert: int, itemsize: int, aligned: bool) -> tuple[GemmTile, GemmTile]:
    """For the product with gate and up, which is twice `n` wide, and for the product with down."""
    if itemsize == 4 or not aligned:
        return GemmTile(16, 32, 32), GemmTile(16, 64, 32)
    if rows_per_expert <= 12:  # nearly every expert fits one tile
        depth, latency = (128, 10) if gpu.is_roomy else (64, None)
        return GemmTile(16, 32, depth, latency, occupancy=2), GemmTile(16, 64, depth, latency, occupancy=2)
    if not gpu.is_roomy:
        return GemmTile(128, 64, 32, warps=8), GemmTile(128, 128, 32, warps=8)
    return GemmTile(128, 128, 64, 6, warps=8, occupancy=1), GemmTile(128, 256, 64, 6, warps=8, occupancy=1)


def router(experts: int) -> RowTile:
    return RowTile(1, max(next_power_of_2(experts), 16), warps=4 if experts <= 64 else 16)


def moe_backward(gpu: Gpu, rows_per_expert: int, itemsize: int, aligned: bool) -> tuple[GemmTile, GemmTile]:
    """For the products with transposed weights, and for the weights' gradients."""
    _, down = moe(gpu, rows_per_expert, itemsize, aligned)
    if down.m == 16:
        return down, GemmTile(64, 64, 16)
    return down, dataclasses.replace(down, k=32)


def moe_routing(assignments: int, experts: int) -> tuple[RowTile, RowTile, RowTile]:
    """For ranking assignments, for placing them, and for moving their rows."""
    ranker = RowTile(1, 512) if assignments <= 2048 else RowTile(1, 4096, warps=16)
    return ranker, RowTile(32, next_power_of_2(experts)), RowTile(1, 1024)
