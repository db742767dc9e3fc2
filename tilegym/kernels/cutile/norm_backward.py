"""RMSNorm's gradients. With n = x / rms and g = grad * gains, x gets `(g - n * mean(g * n)) / rms`.

The weight gets `grad * n`, summed over all rows. So a block stays resident, walks over many rows with its part of that
sum in registers, and `sum_rows` adds the parts. Resident blocks are few, and to keep memory busy each asks for its next
rows before it works on these. A row too long for registers is read twice, and its sums are kept in memory.
"""

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs import cutile as configs
from tilegym.configs.cutile import RowTile
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.sums import launch_sum
from tilegym.kernels.cutile.tile_math import Tile, fetch_rows, load_rows, load_vector, store_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared import norm as shared
from tilegym.kernels.shared.operands import cdiv


@Kernel
def rms_norm_gradients(
    first_block: int,
    tile: ct.Constant[RowTile],
    grad: ct.Array,
    grad_sum: ct.Array | None,
    x: ct.Array,
    weight: ct.Array | None,
    grad_x: ct.Array | None,
    weight_parts: ct.Array | None,
    blocks: int,
    eps: float,
    offset: float,
    width: ct.Constant[int],
) -> None:
    block, row_tiles = first_block + ct.bid(0), ct.num_tiles(x, 0, (tile.rows, tile.columns))

    def gains(column: Tile) -> Tile:
        return 1.0 if weight is None else load_vector(weight, column, tile.columns) + offset

    def statistics(row: Tile, squares: Tile, products: Tile) -> tuple[Tile, Tile]:
        """1 / rms, and how much of x its gradient loses."""
        scale = ct.rsqrt(ct.sum(squares, 1, keepdims=True) * (1 / width) + eps)
        if tile.rows > 1:  # with eps = 0, a row past the end would bring 0 * inf into the weight's sum
            rows = ct.int64(row) * tile.rows + ct.arange(tile.rows, dtype=ct.int64)[:, None]
            scale = ct.where(rows < x.shape[0], scale, 0.0)
        return scale, ct.sum(products, 1, keepdims=True) * (1 / width) * scale * scale

    def fetch(at: tuple[Tile, Tile]) -> tuple[Tile, Tile, Tile]:
        return (
            fetch_rows(x, at, tile),
            fetch_rows(grad, at, tile),
            0.0 if grad_sum is None else fetch_rows(grad_sum, at, tile),
        )

    if width <= tile.columns:
        own_gains, part = gains(0), ct.zeros((tile.rows, tile.columns), ct.float32)
        upcoming = fetch((block, 0))
        for row in range(block, row_tiles, blocks):
            values, grads, passed = upcoming[0].astype(ct.float32), upcoming[1].astype(ct.float32), upcoming[2]
            upcoming = fetch((row + blocks, 0))
            scale, loss = statistics(row, values * values, grads * own_gains * values)
            if grad_x is not None:
                store_rows(grad_x, (row, 0), (grads * own_gains - values * loss) * scale + passed)
            part += grads * values * scale
        if weight_parts is not None:
            store_rows(weight_parts, (block, 0), ct.sum(part, 0, keepdims=True))
    else:
        for row in range(block, row_tiles, blocks):
            squares, products = ct.zeros((1, tile.columns), ct.float32), ct.zeros((1, tile.columns), ct.float32)
            for column in range(ct.cdiv(width, tile.columns)):
                values = load_rows(x, (row, column), tile)
                squares += values * values
                products += load_rows(grad, (row, column), tile) * gains(column) * values
            scale, loss = statistics(row, squares, products)
            for column in range(ct.cdiv(width, tile.columns)):
                fetched = fetch((row, column))
                values, grads = fetched[0].astype(ct.float32), fetched[1].astype(ct.float32)
                if grad_x is not None:
                    store_rows(grad_x, (row, column), (grads * gains(column) - values * loss) * scale + fetched[2])
                if weight_parts is not None:
                    so_far = ct.where(row == block, 0.0, load_rows(weight_parts, (block, column), tile))
                    store_rows(weight_parts, (block, column), so_far + grads * values * scale)


def _launch(
    grad: Tensor,
    grad_sum: Tensor | None,
    x: Tensor,
    grad_x: Tensor | None,
    weight: Tensor | None,
    wants_weight: bool,
    eps: float,
    offset: float,
) -> Tensor | None:
    rows, width = x.shape
    tile = configs.rms_norm_backward(gpu_of(x), width)
    blocks = min(cdiv(rows, tile.rows), tile.resident_blocks(gpu_of(x)))
    parts = x.new_empty((blocks, width), dtype=torch.float32) if wants_weight else None
    rms_norm_gradients.launch(blocks, tile, grad, grad_sum, x, weight, grad_x, parts, blocks, eps, offset, width)
    return parts


shared.register_backward(BACKEND, _launch, launch_sum)
