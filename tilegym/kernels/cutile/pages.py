"""A paged cache, as the attention kernels read it. A tile of keys is put together from several pages.

A page is cut into *runs* whose length is a power of two: 48 tokens are three runs of 16. Attention sees the cache as an
array of runs, `[N,Hkv,run,D]`, and a list of each row's runs. On Hopper an indexed load is then a TMA copy for each
run, straight to its place in the tile, and the loop that does the maths is the same as for a contiguous cache.

The numbers go from the list to that load untouched. Any arithmetic on them would be given to the warps that do the
maths, which then wait for each tile that they ask for. So a small kernel makes the list first, from the block table.
`ct.gather`, and `ct.cat` of several loads, would both take the tile through registers.
"""

import math
from dataclasses import dataclass
from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import paged as configs
from tilegym.configs.cutile.paged import PagedTile
from tilegym.kernels.cutile.launch import INT32_LIMIT, Kernel, as_argument
from tilegym.kernels.cutile.scores import place, reach
from tilegym.kernels.cutile.tile_math import ZERO, Tile, await_inputs
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.attention import Options, Scoring
from tilegym.kernels.shared.operands import cdiv

Steps = tuple[int, int]  # along the array of runs: from page to page, and from run to run within a page


@dataclass(frozen=True)
class Paging:
    """What attention needs beside the arrays of runs. The first four are arrays, or None."""

    k_list: Any
    v_list: Any  # None if it is the keys', as it is unless the two are laid out differently
    k_scale: Any
    v_scale: Any
    capacity: int  # the tokens for which a row of the block table has room


def run_length(tile: PagedTile) -> int:
    """A tile has at least four runs, as TMA needs 16 bytes of the list."""
    return min(tile.longest_run, tile.keys // 4)


def find_runs(paging: Paging, batch: Tile, index: Tile, tile: PagedTile) -> tuple[Tile, Tile]:
    """The numbers of the runs that make up a tile of keys, and those of its values."""
    count = tile.keys // run_length(tile)

    def read(listed: ct.Array) -> Tile:
        return ct.load(listed, (batch, index), (1, count), latency=tile.latency).reshape((count,))

    of_keys = read(paging.k_list)
    return of_keys, of_keys if paging.v_list is None else read(paging.v_list)


def load_runs(runs: ct.Array, numbers: Tile, head: Tile, width: int, tile: PagedTile) -> Tile:
    at = (numbers, ct.Slice(head, 1), ct.Slice(0, run_length(tile)), ct.Slice(0, width))
    loaded = ct.load_advanced_indexing(runs, at, padding_mode=ZERO, latency=tile.latency, allow_tma=tile.allows_tma)
    return loaded.reshape((tile.keys, width))


@Kernel
def pages_list_runs(
    first_block: int,
    tile: ct.Constant[RowTile],
    q: ct.Array,
    runs: ct.Array,
    table: ct.Array,
    out: ct.Array,
    options: tuple[Any, ...],
    scoring: ct.Constant[Scoring],
    last_page: int,
    page_step: int,
    run_step: int,
    page_size: ct.Constant[int],
    run: ct.Constant[int],
) -> None:
    """A run that no query sees gets the number past the last. It then loads as zeros, whatever the table says."""
    batch, index = divmod(first_block + ct.bid(0), out.shape[1] // tile.columns)
    columns = index * tile.columns + ct.arange(tile.columns, dtype=ct.int32)
    places, within = divmod(columns * run, page_size)

    await_inputs(tile)
    length, offset = place(q, runs, batch, Options(*options), scoring, table.shape[1] * page_size)
    start, _ = reach(offset, length, Options(*options).window, scoring)
    is_seen = ((columns + 1) * run > start) & (columns * run < length)
    pages = ct.minimum(ct.maximum(ct.gather(table, (batch, places)), 0), last_page).astype(ct.int64)
    numbers = ct.where(is_seen, pages * page_step + ct.int64(run_step) * (within // run), runs.shape[0])
    ct.scatter(out, (batch, columns), numbers.astype(out.dtype))


def is_aligned(pages: Tensor) -> bool:
    *outer, inner = pages.stride()
    return inner == 1 and all(stride > 0 and stride * pages.element_size() % 16 == 0 for stride in outer)


def as_runs(pages: Tensor, run: int) -> tuple[Tensor, Steps]:
    """`[P,page,Hkv,D]` as a view `[N,Hkv,run,D]`. If the runs are unevenly spaced, it has unused entries between."""
    count, size, heads, features = pages.shape
    page_stride, token_stride, head_stride, feature_stride = pages.stride()
    run_stride = 0 if run == size else run * token_stride
    stride = math.gcd(page_stride, run_stride) or 1
    steps = (page_stride // stride, run_stride // stride)
    entries = (count - 1) * steps[0] + (size // run - 1) * steps[1] + 1
    return pages.as_strided((entries, heads, run, features), (stride, head_stride, token_stride, feature_stride)), steps


def list_runs(q: Tensor, pages: Tensor, table: Tensor, run: int, options: Options, scoring: Scoring) -> Tensor:
    """For each row, the numbers in `as_runs(pages, run)` of its runs, in whole tiles."""
    (count, size), (runs, steps), tile = pages.shape[:2], as_runs(pages, run), configs.run_lister(gpu_of(q))
    tiles = cdiv(table.shape[1] * size // run, tile.columns)
    dtype = torch.int32 if runs.shape[0] < INT32_LIMIT else torch.int64
    out = table.new_empty((table.shape[0], tiles * tile.columns), dtype=dtype)
    settings = (as_argument(options), scoring, count - 1, *steps, size, run)
    pages_list_runs.launch(table.shape[0] * tiles, tile, q, runs, table, out, *settings)
    return out
