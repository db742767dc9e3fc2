"""Many matrix products in one launch: a batch, a list of any shapes, or groups of rows with a weight each.

As in `gemm.py`, resident blocks walk over large output tiles. The tiles of all the products are numbered in one run,
so products that are each too small to fill the GPU do so together. That walk has to be a single loop with no branch
around its body: otherwise the compiler waits for each tensor-core instruction before it issues the next.

A group's tiles start at its own first row, so no row is moved or masked. They are stored to a slice, which makes TMA
cut the last one short. A slice costs a new TMA descriptor for each tile, which only a store has time for. So the loads
use a view in which a tile can start at any row, and the last one reads on into the next group.
"""

import collections
import itertools
import math
from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym._layout import empty_product
from tilegym.configs.cutile import GemmTile, RowTile
from tilegym.configs.cutile import grouped_gemm as configs
from tilegym.configs.cutile.grouped_gemm import RaggedTile
from tilegym.kernels.cutile.launch import AnyLengthKernel, Kernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.sequences import cut
from tilegym.kernels.cutile.tile_math import ZERO, Tile, dot
from tilegym.kernels.cutile.tile_order import place_in_band
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared import defers
from tilegym.kernels.shared.operands import cdiv, suits_tma, uses_tf32, with_dense_rows

LISTED = 8  # products per launch. cuTile's own lists cannot be captured in a CUDA graph, so they are a tuple

Problem = tuple[Tensor, Tensor, Tensor]  # `a @ b`, and its result


def _load(x: ct.Array, member: Tile, at: tuple[Tile, Tile], shape: tuple[int, int], tile: GemmTile) -> Tile:
    """From a matrix, or from one `member` of a stack of them."""
    if x.ndim == 2:
        return ct.load(x, at, shape, padding_mode=ZERO, latency=tile.latency)
    return ct.load(x, (member, *at), (1, *shape), padding_mode=ZERO, latency=tile.latency).reshape(shape)


def _count_tiles(out: ct.Array, tile: GemmTile) -> tuple[Tile, Tile]:
    return ct.cdiv(ct.int32(out.shape[-2]), tile.m), ct.cdiv(ct.int32(out.shape[-1]), tile.n)


def _multiply(a: ct.Array, b: ct.Array, out: ct.Array, member: Tile, index: Tile, tile: GemmTile, tf32: bool) -> None:
    """Make the tile of `a @ b` with this index."""
    row, column = place_in_band(index, *_count_tiles(out, tile))
    product = ct.zeros((tile.m, tile.n), ct.float32)
    for step in range(ct.cdiv(ct.int32(a.shape[-1]), tile.k)):
        left = _load(a, member, (row, step), (tile.m, tile.k), tile)
        product = dot(left, _load(b, member, (step, column), (tile.k, tile.n), tile), product, tf32)
    if out.ndim == 2:
        ct.store(out, (row, column), product.astype(out.dtype))
    else:
        ct.store(out, (member, row, column), product.astype(out.dtype)[None, :, :])


def _span(offsets: ct.Array, group: Tile, rows: Tile) -> tuple[Tile, Tile]:
    """Clamped, so that bad offsets lead nowhere outside the arrays."""
    start = ct.minimum(ct.maximum(ct.gather(offsets, group), 0), rows)
    return start.astype(ct.int32), ct.minimum(ct.maximum(ct.gather(offsets, group + 1), start), rows).astype(ct.int32)


@AnyLengthKernel
def batched_tiles(
    first_block: int,
    tile: ct.Constant[GemmTile],
    a: ct.Array,
    b: ct.Array,
    depths: ct.Array | None,
    out: ct.Array,
    tf32: ct.Constant[bool],
) -> None:
    """With `depths`, a and b are matrices, and each result sums over the part of them between two of those offsets."""
    rows, columns = _count_tiles(out, tile)
    for index in range(first_block + ct.bid(0), ct.int32(out.shape[0]) * rows * columns, ct.num_blocks(0)):
        member, within = divmod(index, rows * columns)
        span = None if depths is None else _span(depths, member, ct.int32(b.shape[0]))
        _multiply(cut(a, span, 1), cut(b, span, 0), out, member, within, tile, tf32)


@AnyLengthKernel
def listed_tiles(
    first_block: int, tile: ct.Constant[GemmTile], like: ct.Array, problems: Any, ends: Any, tf32: ct.Constant[bool]
) -> None:
    """`ends` counts the tiles up to each problem's last. `like` only tells the launch which device they are on."""
    for index in range(first_block + ct.bid(0), ends[LISTED - 1], ct.num_blocks(0)):
        (a, b, out), within = problems[0], index
        for later in ct.static_iter(range(1, LISTED)):
            if index >= ends[later - 1]:
                (a, b, out), within = problems[later], index - ends[later - 1]
        _multiply(a, b, out, 0, within, tile, tf32)


def _clear(out: ct.Array) -> None:
    shape = (16, 128)
    columns = ct.num_tiles(out, 1, shape)
    for index in range(ct.bid(0), ct.num_tiles(out, 0, shape) * columns, ct.num_blocks(0)):
        ct.store(out, divmod(index, columns), ct.zeros(shape, out.dtype), allow_tma=False)


@Kernel
def ragged_plan(
    first_block: int,
    tile: ct.Constant[RowTile],
    offsets: ct.Array,
    plan: tuple[Any, ...],
    planned: ct.Array,
    out: ct.Array,
) -> None:
    """A block enters the start, stop and group of each tile of its group's rows, after those of the groups before.

    All blocks, of which there may be more than groups, share the clearing of the rows that are in no group.
    """
    rows, last = ct.int32(out.shape[0]), ct.int32(offsets.shape[0]) - 2
    _clear(cut(out, (0, _span(offsets, 0, rows)[0]), 0))
    _clear(cut(out, (_span(offsets, last, rows)[1], rows), 0))

    group, lanes = first_block + ct.bid(0), ct.arange(tile.columns, dtype=ct.int32)
    counts = ct.zeros((tile.columns,), ct.int32)
    for first in range(0, group, tile.columns):
        starts, stops = _span(offsets, first + lanes, rows)
        counts += ct.where(first + lanes < group, ct.cdiv(stops - starts, tile.rows), 0)
    start, stop = _span(offsets, group, rows)
    before, own = ct.sum(counts), ct.cdiv(stop - start, tile.rows)
    for first in range(0, own, tile.columns):
        ranks = first + lanes
        firsts = start + ranks * tile.rows
        ct.scatter(plan[0], before + ranks, firsts, mask=ranks < own)
        ct.scatter(plan[1], before + ranks, ct.minimum(firsts + tile.rows, stop), mask=ranks < own)
        ct.scatter(plan[2], before + ranks, group, mask=ranks < own)
    if group == last:  # offsets that fall can ask for more tiles than the plan holds
        ct.scatter(planned, 0, ct.minimum(before + own, ct.int32(plan[0].shape[0])))


@Kernel
def ragged_tiles(
    first_block: int,
    tile: ct.Constant[RaggedTile],
    a: ct.Array,
    b: ct.Array,
    plan: tuple[Any, ...],
    planned: ct.Array,
    out: ct.Array,
    tf32: ct.Constant[bool],
) -> None:
    """The plan is three vectors, which each warp reads for itself. A matrix would be read by the warps that multiply,
    so that no tile's loads could start before the tile before it was stored."""
    entries, (_, columns), shape = ct.load(planned, (0,), ()), _count_tiles(out, tile), (tile.m, tile.k)
    from_any_row = a.tiled_view(shape, padding_mode=ZERO, traversal_steps=(1, tile.k))
    for index in range(first_block + ct.bid(0), entries * columns, ct.num_blocks(0)):
        entry, column = place_in_band(index, entries, columns)
        start, stop, group = tuple(ct.load(table, (entry,), ()) for table in ct.static_iter(plan))
        own, product = cut(a, (start, stop), 0), ct.zeros((tile.m, tile.n), ct.float32)
        for step in range(ct.cdiv(ct.int32(a.shape[1]), tile.k)):
            if tile.slices_input:
                left = _load(own, 0, (0, step), shape, tile)
            else:
                left = from_any_row.load((start, step), latency=tile.latency)
            product = dot(left, _load(b, group, (step, column), (tile.k, tile.n), tile), product, tf32)
        ct.store(cut(out, (start, stop), 0), (0, column), product.astype(out.dtype))


def _tiles_of(out: Tensor, tile: GemmTile) -> int:
    return math.prod(out.shape[:-2]) * cdiv(out.shape[-2], tile.m) * cdiv(out.shape[-1], tile.n)


def _launch(kernel: Kernel, tiles: int, tile: GemmTile, a: Tensor, *rest: Any) -> None:
    kernel.launch(min(tiles, tile.resident_blocks(gpu_of(a))), tile, a, *rest, uses_tf32(a))


@BACKEND.implements("bmm", defers=defers.bmm)
def bmm(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    out = empty_product(a, b, transpose_a, transpose_b)
    if not (a.numel() and b.numel()):
        return out.zero_()
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    count, m, n = out.shape
    tile = configs.batched_gemm(gpu_of(a), count, m, n, a.element_size(), suits_tma(a, b, out))
    _launch(batched_tiles, _tiles_of(out, tile), tile, a, b, None, out)
    return out


@BACKEND.implements("group_gemm", defers=defers.group_gemm)
def group_gemm(group_A: list[Tensor], group_B: list[Tensor], *, transpose_b: bool) -> list[Tensor]:
    outs, alike = [], collections.defaultdict(list)
    for a, b in zip(group_A, group_B, strict=True):
        outs.append(out := empty_product(a, b, False, transpose_b))
        if a.numel() and b.numel():
            problem = (a, b.T if transpose_b else b, out)
            alike[tuple(map(AnyLengthKernel.layout_of, problem))].append(problem)
        else:
            out.zero_()
    for problems in alike.values():
        for start in range(0, len(problems), LISTED):
            _launch_listed(problems[start : start + LISTED])
    return outs


def _launch_listed(problems: list[Problem]) -> None:
    a, count, outs = problems[0][0], len(problems), [out for _, _, out in problems]
    m, n = (sum(out.shape[axis] for out in outs) // count for axis in (0, 1))
    tile = configs.grouped_gemm(gpu_of(a), count, m, n, a.element_size(), suits_tma(*problems[0]))
    padded = (*problems, *[problems[0]] * (LISTED - count))
    ends = tuple(itertools.accumulate([_tiles_of(out, tile) for out in outs] + [0] * (LISTED - count)))
    _launch(listed_tiles, ends[-1], tile, a, padded, ends)


@BACKEND.implements("ragged_bmm")
def ragged_bmm(a: Tensor, b: Tensor, offsets: Tensor, *, transpose_b: bool) -> Tensor:
    out, groups = empty_product(a, b, False, transpose_b), b.shape[0]
    if not (a.numel() and b.numel()):
        return out.zero_()
    # For TMA a slice has to start on a 16-byte boundary, which one along a dense axis would not.
    (rows, n), a, b = out.shape, with_dense_rows(a), b.mT if transpose_b else b
    tile = configs.ragged_gemm(gpu_of(a), groups, cdiv(rows, groups), n, a.element_size(), suits_tma(a, b, out))
    entries = rows // tile.m + min(groups, rows)  # only the device knows how many groups end in a partial tile
    tables, planned = (a.new_empty(shape, dtype=torch.int32) for shape in ((3, cdiv(entries, 16) * 16), (1,)))
    plan = tables.unbind()
    blocks = max(groups, min(entries, 4 * gpu_of(a).multiprocessors))
    ragged_plan.launch(blocks, RowTile(tile.m, 128), offsets, plan, planned, out)
    _launch(ragged_tiles, entries * cdiv(n, tile.n), tile, a, b, plan, planned, out)
    return out


@BACKEND.implements_training_op
def ragged_weight_gradient(a: Tensor, grad: Tensor, offsets: Tensor) -> Tensor:
    out = a.new_empty((offsets.shape[0] - 1, a.shape[1], grad.shape[1]))
    if not (a.numel() and out.numel()):
        return out.zero_()
    (groups, m, n), a, grad = out.shape, with_dense_rows(a), with_dense_rows(grad)
    tile = configs.grouped_gemm(gpu_of(a), groups, m, n, a.element_size(), suits_tma(a, grad, out))
    _launch(batched_tiles, _tiles_of(out, tile), tile, a.T, grad, offsets, out)
    return out
