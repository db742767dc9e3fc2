"""What the experts' products share."""

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym._layout import SCALE_BLOCK
from tilegym.configs.cutile import GemmTile
from tilegym.kernels.cutile.tile_math import ZERO, Tile, activate, activate_with_slope, divide, dot, exp2
from tilegym.kernels.shared.constants import LOG2_E
from tilegym.kernels.shared.moe import Gate, Projection
from tilegym.kernels.shared.operands import cdiv


def empty_row_scales(like: Tensor, rows: int, depth: int) -> Tensor:
    """`[rows, blocks of the depth]`, with a step's scales side by side for TMA. Gathering them makes the loop spill."""
    return like.new_empty((cdiv(depth, SCALE_BLOCK), rows), dtype=torch.float32).T


def expert_product(
    tile: GemmTile,
    rows: ct.Array,
    row_scales: ct.Array | None,
    layer: Projection,
    gate: Gate | None,
    at: tuple[Tile, Tile, Tile],
    tf32: bool,
) -> Tile:
    """A tile of rows times a tile of one expert's weights, `at` (row, column, expert). A gate makes it twice as wide.

    In float8 a step is one block of the scales. Its product is scaled and then added in fp32, which also keeps the
    tensor cores' short float8 sums from losing bits. `row_scales` comes from `empty_row_scales`.
    """
    (row, column, expert), width = at, tile.n if gate is None else 2 * tile.n
    parts = 1 if gate is None or gate.interleaved else 2
    height = width // parts
    swapped = tile.m < 64  # the tensor cores take 64 rows at a time, so with fewer the weights go on that side
    shape = (width, tile.m) if swapped else (tile.m, width)

    def scale_of(step: Tile) -> Tile:
        own = ct.load(row_scales, (row, step), (tile.m, 1), latency=tile.latency)
        own, block = own.reshape((1, tile.m)) if swapped else own, column * height // SCALE_BLOCK
        scale = own * ct.gather(layer.scales, (expert, 0, block, step)).astype(ct.float32)
        if parts == 1:
            return scale
        is_up = (ct.arange(width, dtype=ct.int32) >= height).reshape((width, 1) if swapped else (1, width))
        return ct.where(is_up, own * ct.gather(layer.scales, (expert, 1, block, step)).astype(ct.float32), scale)

    product = ct.zeros(shape, ct.float32)
    for step in range(ct.num_tiles(rows, 1, (tile.m, tile.k))):
        inputs = ct.load(rows, (row, step), (tile.m, tile.k), padding_mode=ZERO, latency=tile.latency)
        sides = (1, parts, height, tile.k)
        own = ct.load(layer.weights, (expert, 0, column, step), sides, padding_mode=ZERO, latency=tile.latency)
        a, b = (own.reshape((width, tile.k)), inputs) if swapped else (inputs, own.reshape((width, tile.k)))
        if row_scales is None:
            product = dot(a, b.transpose(), product, tf32)
        else:
            product += scale_of(step) * ct.mma(a, b.transpose(), ct.zeros(shape, ct.float32), use_fast_acc=True)
    return product.transpose() if swapped else product


def split_gate_and_up(product: Tile, gate: Gate) -> tuple[Tile, Tile]:
    rows, columns = product.shape[0], product.shape[1] // 2
    if gate.interleaved:  # the tensor cores leave neighbouring columns in one thread, so nothing moves
        pairs = product.reshape((rows, columns, 2))
        return tuple(
            ct.extract(pairs, (0, 0, part), (rows, columns, 1)).reshape((rows, columns))
            for part in ct.static_iter(range(2))
        )
    return ct.extract(product, (0, 0), (rows, columns)), ct.extract(product, (0, 1), (rows, columns))


def add_bias(x: Tile, layer: Projection, expert: Tile, part: int, column: Tile) -> Tile:
    if layer.bias is None:
        return x
    columns = column * x.shape[1] + ct.arange(x.shape[1], dtype=ct.int32)[None, :]
    return x + ct.gather(layer.bias, (expert, part, columns))


def apply_gate(gates: Tile, ups: Tile, gate: Gate) -> Tile:
    gates, ups = _clamp_and_offset(gates, ups, gate)
    if gate.alpha == 1:
        return activate(gates, gate.activation) * ups
    return divide(gates, 1 + exp2(gates * (-gate.alpha * LOG2_E))) * ups


def gate_factors(gates: Tile, ups: Tile, gate: Gate) -> tuple[Tile, Tile, Tile]:
    """The two factors of `apply_gate`'s result, and the first one's derivative where it is not clamped."""
    gates, ups = _clamp_and_offset(gates, ups, gate)
    if gate.alpha == 1:
        activated, slope = activate_with_slope(gates, gate.activation)
        return activated, ups, slope
    share = divide(1.0, 1 + exp2(gates * (-gate.alpha * LOG2_E)))
    return gates * share, ups, share + gate.alpha * gates * share * (1 - share)


def _clamp_and_offset(gates: Tile, ups: Tile, gate: Gate) -> tuple[Tile, Tile]:
    if gate.limit is not None:
        gates, ups = ct.minimum(gates, gate.limit, propagate_nan=True), ct.minimum(ups, gate.limit, propagate_nan=True)
        ups = ct.maximum(ups, -gate.limit, propagate_nan=True)
    return gates, ups if gate.up_offset == 0 else ups + gate.up_offset
