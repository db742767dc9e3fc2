"""mHC's residual matrix: making it doubly stochastic, and mixing the streams with it.

Sinkhorn's 40 divisions each wait for the one before, so a block keeps a few tokens' matrices in registers throughout.
Mixing is bound by memory. A block owns some columns of one token, and reads each old stream once for all new ones.
"""

from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import mhc as configs
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.scores import NEG_INF
from tilegym.kernels.cutile.tile_math import Tile, divide, store_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.constants import SINKHORN_ROUNDS
from tilegym.kernels.shared.operands import cdiv

MAX_STREAMS = 64  # a block holds a whole matrix


@Kernel
def mhc_balance(
    first_block: int, tile: ct.Constant[RowTile], y: ct.Array, out: ct.Array | None, streams: ct.Constant[int]
) -> None:
    """Without `out`, it works in place."""
    at, is_real = matrix_elements(first_block + ct.bid(0), tile, streams)
    _, matrix = first_round(y, at, is_real, tile, streams)
    for _round in range(SINKHORN_ROUNDS - 1):
        matrix = _normalized(_normalized(matrix, 2), 1)
    ct.scatter(y if out is None else out, at, matrix.astype(y.dtype), mask=is_real)
    if out is not None:
        copy_gates(y, out, at[0], tile, streams)


def _sides(tile: RowTile) -> tuple[Tile, Tile]:
    side = ct.arange(tile.columns, dtype=ct.int32)
    return side[None, :, None], side[None, None, :]


def matrix_elements(block: Tile, tile: RowTile, streams: int) -> tuple[tuple[Tile, Tile], Tile]:
    """Where a block's residual matrices lie, and which elements are no padding."""
    tokens, (i, j) = block * tile.rows + ct.arange(tile.rows, dtype=ct.int32)[:, None, None], _sides(tile)
    return (tokens, (2 + i) * streams + j), (i < streams) & (j < streams)


def first_round(y: ct.Array, at: tuple[Tile, Tile], is_real: Tile, tile: RowTile, streams: int) -> tuple[Tile, Tile]:
    """The logarithms after its division by rows, and the matrices after both. Then every sum lies in [1 / n^2, n]."""
    logits, (i, j) = ct.gather(y, at, mask=is_real).astype(ct.float32), _sides(tile)
    # The padding is a second block on the diagonal. It balances itself, so no sum is zero and no round needs a mask.
    logits = ct.where((i < streams) == (j < streams), logits, NEG_INF)
    logits -= ct.max(logits, 2, keepdims=True)
    logits -= ct.log(ct.sum(ct.exp(logits), 2, keepdims=True))
    return logits, _normalized(ct.exp(logits - ct.max(logits, 1, keepdims=True)), 1)


def copy_gates(source: ct.Array, out: ct.Array, tokens: Tile, tile: RowTile, streams: int) -> None:
    gates = (tokens, ct.arange(2 * tile.columns, dtype=ct.int32)[None, None, :])
    ct.scatter(out, gates, ct.gather(source, gates), mask=gates[1] < 2 * streams)


def _normalized(matrix: Tile, axis: int) -> Tile:
    return matrix * divide(1.0, ct.sum(matrix, axis, keepdims=True))


@Kernel
def mhc_mix(
    first_block: int,
    tile: ct.Constant[RowTile],
    x: ct.Array,
    f_out: ct.Array,
    y: ct.Array,
    out: ct.Array,
    streams: ct.Constant[int],
) -> None:
    """x and `out` are `[M,n,C]`."""
    rest, row = divmod(first_block + ct.bid(0), ct.cdiv(streams, tile.rows))
    token, column = divmod(rest, ct.cdiv(ct.int32(x.shape[2]), tile.columns))
    own = row * tile.rows + ct.arange(tile.rows, dtype=ct.int32)[:, None]
    columns = column * tile.columns + ct.arange(tile.columns, dtype=ct.int32)[None, :]

    def read(array: ct.Array, *at: Tile) -> Tile:
        return ct.gather(array, (token, *at)).astype(ct.float32)

    mixed = read(y, streams + own) * read(f_out, columns)
    for source in ct.static_iter(range(streams)):
        mixed += read(y, (2 + own) * streams + source) * read(x, source, columns)
    store_rows(out, (token, row, column), mixed)


def _declines(*args: Any, **_: Any) -> str | None:
    return f"it takes at most {MAX_STREAMS} streams, got {args[-1]}" if args[-1] > MAX_STREAMS else None


@BACKEND.implements("mhc_sinkhorn", declines=_declines)
def mhc_sinkhorn(y: Tensor, n: int, *, inplace: bool) -> Tensor:
    out, tile = None if inplace else y.new_empty(y.shape), configs.mhc_sinkhorn(gpu_of(y), n)
    mhc_balance.launch(cdiv(y.shape[0], tile.rows), tile, y, out, n)
    return y if out is None else out


@BACKEND.implements("mhc_apply_residual", declines=_declines)
def mhc_apply_residual(x: Tensor, f_out: Tensor, y: Tensor, n: int) -> Tensor:
    out, (tokens, width) = x.new_empty(x.shape), f_out.shape
    tile = configs.mhc_residual(gpu_of(x), n, width)
    blocks = tokens * cdiv(width, tile.columns) * cdiv(n, tile.rows)
    mhc_mix.launch(blocks, tile, x.unflatten(1, (n, width)), f_out, y, out.unflatten(1, (n, width)), n)
    return out
