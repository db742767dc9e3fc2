"""LayerNorm's gradients.

With n = (x - mean) * rstd and g = grad * gains, x gets `(g - mean(g) - n * mean(g * n)) * rstd`.
The weight gets `grad * n` and the bias `grad`, summed over all rows: by resident blocks, as in `norm_backward.py`.
Padding needs no mask here, as grad and rstd are zero in it.
"""

import cuda.tile as ct
from torch import Tensor

from tilegym._layout import empty_if
from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import norms as configs
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.layer_norm import RowView
from tilegym.kernels.cutile.norm_backward import empty_parts
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.sums import launch_sum
from tilegym.kernels.cutile.tile_math import Tile, fetch_rows, find_rows, load_column, load_vector, span, store_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.norm import sum_into


@Kernel
def layer_norm_gradients(
    first_block: int,
    tile: ct.Constant[RowTile],
    grad: ct.Array,
    x: ct.Array,
    weight: ct.Array | None,
    means: ct.Array,
    rstds: ct.Array,
    grad_x: ct.Array | None,
    weight_parts: ct.Array | None,
    bias_parts: ct.Array | None,
    row_tiles: int,
    blocks: int,
    shift: float,
    width: ct.Constant[int],
    are_given: ct.Constant[bool],
) -> None:
    block, shape = first_block + ct.bid(0), (tile.rows, tile.columns)

    def gains(column: Tile) -> Tile:
        return 1.0 if weight is None else load_vector(weight, column, tile.columns) + shift

    def fetch(number: Tile, column: Tile) -> tuple[Tile, ...]:
        row = find_rows(x, number, tile)
        statistics = load_column(means, row, tile.rows), load_column(rstds, row, tile.rows)
        return fetch_rows(grad, (*row, column), tile), fetch_rows(x, (*row, column), tile), *statistics

    def unpack(fetched: tuple[Tile, ...]) -> tuple[Tile, Tile, Tile]:
        """grad, n and rstd."""
        grads, values, mean, rstd = fetched
        return grads.astype(ct.float32), (values.astype(ct.float32) - mean) * rstd, rstd

    def share_of_mean(terms: Tile) -> Tile:
        return 0.0 if are_given else ct.sum(terms, 1, keepdims=True) * (1 / width)

    def write(number: Tile, column: Tile, gradients: Tile) -> None:
        if grad_x is not None:
            store_rows(grad_x, (*find_rows(x, number, tile), column), gradients)

    def add_part(parts: ct.Array | None, column: Tile, terms: Tile, has_begun: Tile) -> None:
        if parts is not None:
            so_far = ct.gather(parts, (block, span(column, tile.columns)[None, :]), mask=has_begun)
            store_rows(parts, (block, column), so_far + (terms if tile.rows == 1 else ct.sum(terms, 0, keepdims=True)))

    if width <= tile.columns:
        own_gains, weight_part, bias_part = gains(0), ct.zeros(shape, ct.float32), ct.zeros(shape, ct.float32)
        upcoming = fetch(block, 0)
        for number in range(block, row_tiles, blocks):
            fetched, upcoming = upcoming, fetch(number + blocks, 0)
            grads, normalized, rstd = unpack(fetched)
            weight_part += grads * normalized
            bias_part += grads
            grads *= own_gains
            write(number, 0, (grads - share_of_mean(grads) - normalized * share_of_mean(grads * normalized)) * rstd)
        add_part(weight_parts, 0, weight_part, False)
        add_part(bias_parts, 0, bias_part, False)
    else:
        column_tiles = ct.cdiv(width, tile.columns)
        for number in range(block, row_tiles, blocks):
            level, slope = ct.zeros((tile.rows, 1), ct.float32), ct.zeros((tile.rows, 1), ct.float32)
            for column in range(column_tiles):
                grads, normalized, _ = unpack(fetch(number, column))
                grads *= gains(column)
                level, slope = level + share_of_mean(grads), slope + share_of_mean(grads * normalized)
            for column in range(column_tiles):
                grads, normalized, rstd = unpack(fetch(number, column))
                write(number, column, (grads * gains(column) - level - normalized * slope) * rstd)
                add_part(weight_parts, column, grads * normalized, number > block)
                add_part(bias_parts, column, grads, number > block)


@BACKEND.implements_step
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    start_dim: int,
    end_dim: int,
    weight_shift: float,
    are_given: bool,
    wanted: list[bool],
) -> tuple[Tensor | None, ...]:
    grad_x, *sums = map(empty_if, wanted, (x, weight, bias))
    if x.numel() == 0:
        return grad_x, *(None if total is None else total.zero_() for total in sums)
    view, gpu = RowView(x, start_dim, end_dim), gpu_of(x)
    tile = configs.layer_norm_backward(gpu, view.width, view.is_transposed)
    blocks = min(view.row_tiles(tile), tile.resident_blocks(gpu))
    parts = [None if total is None else empty_parts(x, blocks, view.width) for total in sums]
    inputs = (view.of(grad), view.of(x), None if weight is None else weight.flatten(), *view.of_statistics(mean, rstd))
    numbers = (view.row_tiles(tile), blocks, weight_shift, view.width, are_given)
    layer_norm_gradients.launch(blocks, tile, *inputs, view.of(grad_x), *parts, *numbers)
    for total, rows in zip(sums, parts, strict=True):
        if total is not None and rows is not None:
            sum_into(launch_sum, total, rows[:blocks])
    return grad_x, *sums
