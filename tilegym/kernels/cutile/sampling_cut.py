"""The exact end of top-k and top-p: which of a row's candidates stay. `sampling.py` lists them, chunk by chunk.

One block per row holds the candidates in registers, a chunk's to a row of the tile, and bisects on the bits of a score:

    chunk 0   c c c . . .       first for the k-th best score,
    chunk 1   c . . . . .       then for the lowest score that top-p keeps;
    chunk 2   c c c c c c | c   of those that tie with it, the lowest ids go

That takes up to 32 sums for each cut. Candidates past the tile's width are loaded again for each sum, which is slower,
but right for any number of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile.sampling import MAX_CHUNKS
from tilegym.kernels.cutile.launch import ChainKernel
from tilegym.kernels.cutile.scores import NEG_INF
from tilegym.kernels.cutile.tile_math import Tile, across, await_inputs, down, exp2
from tilegym.kernels.shared.constants import LOG2_E

CANDIDATES, KEPT, KEPT_MASS, MASS = range(4)  # a chunk's sums
LAST_KEY = 2**31 - 1
NO_KEY = -0x7F800000  # that of -inf, which is never a candidate


@dataclass(frozen=True)
class Limits:
    """Each limit is a number for all rows, unless there is an array with one for each."""

    top_k: int
    each_top_k: Any
    top_p: float
    each_top_p: Any
    at_least: int
    vocabulary: int


def as_limits(top_k: int | Tensor | None, top_p: float | Tensor | None, at_least: int, vocabulary: int) -> Limits:
    of_k = (0, top_k) if top_k is None or isinstance(top_k, Tensor) else (top_k, None)
    of_p = (1.0, top_p) if top_p is None or isinstance(top_p, Tensor) else (top_p, None)
    return Limits(*of_k, *of_p, at_least, vocabulary)


def limits_of(limits: Limits, row: Tile) -> tuple[Tile, Tile]:
    """A row's k, which is 0 if it keeps all, and its p."""
    top_k = ct.int32(limits.top_k) if limits.each_top_k is None else ct.gather(limits.each_top_k, row)
    top_p = limits.top_p if limits.each_top_p is None else ct.gather(limits.each_top_p, row)
    return ct.int32(ct.where((top_k > 0) & (top_k < limits.vocabulary), top_k, 0)), ct.float32(top_p)


def find_peak(peaks: ct.Array, row: Tile) -> Tile:
    return ct.max(ct.gather(peaks, (row, across(0, MAX_CHUNKS)), padding_value=NEG_INF))


def mass_of(values: Tile, peak: Tile) -> Tile:
    """Probabilities, relative to the peak's."""
    return exp2((values - peak) * LOG2_E)


@ChainKernel
def sampling_cut(
    first_block: int,
    tile: ct.Constant[RowTile],
    peaks: ct.Array,
    limits: tuple[Any, ...],
    candidates: ct.Array,
    places: ct.Array,
    sums: ct.Array,
    out: ct.Array,
    has_top_k: ct.Constant[bool],
    has_top_p: ct.Constant[bool],
    has_masses: ct.Constant[bool],
    has_minimum: ct.Constant[bool],
) -> None:
    """Without `has_masses`, every row has a top-k, and `sums` has only the numbers of candidates."""
    row, chunks = first_block + ct.bid(0), down(0, tile.rows)
    await_inputs(tile)
    (top_k, top_p), peak = limits_of(Limits(*limits), row), find_peak(peaks, row)
    listed = ct.gather(sums, (row, CANDIDATES, chunks)).astype(ct.int32)
    tiles = ct.cdiv(ct.max(listed), tile.columns)

    def fetch(index: Tile) -> Tile:
        columns = across(index, tile.columns)
        return ct.where(columns < listed, ct.gather(candidates, (row, chunks, columns)), NEG_INF)

    def fetch_flat(index: Tile) -> tuple[Tile, Tile]:
        """Keys and masses, flat: a sum over two axes would cross threads once for each."""
        values = fetch(index).reshape((tile.rows * tile.columns,))
        return as_keys(values), mass_of(values, peak)

    held = fetch_flat(0)

    def added(term: Callable[[Tile, Tile], Tile]) -> Tile:
        """The sum of `term(keys, masses)`. A `for` would be set up for loading ahead, even where it has no work."""
        total, index = ct.sum(term(*held)), 1
        while index < tiles:
            total, index = total + ct.sum(term(*fetch_flat(index))), index + 1
        return total

    def count_from(key: Tile) -> Tile:
        return added(lambda keys, masses: (keys >= key).astype(ct.int32))

    def mass_from(key: Tile) -> Tile:
        return added(lambda keys, masses: ct.where(keys >= key, masses, 0.0))

    cut, best, index = LAST_KEY, NO_KEY, 0
    while index < tiles:
        keys, _ = fetch_flat(index)
        cut = ct.minimum(cut, ct.min(ct.where(keys == NO_KEY, LAST_KEY, keys)))
        best, index = ct.maximum(best, ct.max(keys)), index + 1

    if has_top_k:
        cut = _highest_key(cut, ct.where(top_k > 0, best, cut), lambda key: count_from(key) >= top_k)
    if has_top_p:
        # What the candidates have to add to the scores that are kept already.
        whole, kept, kept_mass = mass_from(cut), 0, 0.0
        if has_masses:
            whole = ct.where(top_k > 0, whole, ct.sum(ct.gather(sums, (row, MASS, chunks))))
            kept = ct.int32(ct.sum(ct.gather(sums, (row, KEPT, chunks))))
            kept_mass = ct.sum(ct.gather(sums, (row, KEPT_MASS, chunks)))
        wanted = Limits(*limits).at_least - kept
        wanted_mass = ct.where(top_p < 1, top_p * whole - kept_mass, -NEG_INF)

        def is_enough(key: Tile) -> Tile:
            has_count = count_from(key) >= wanted if has_minimum else True
            return (mass_from(key) >= wanted_mass) & has_count

        cut = _highest_key(cut, best, is_enough)
        better, better_mass = count_from(cut + 1), mass_from(cut + 1)
        ties, index = ct.zeros(listed.shape, ct.int32), 0
        while index < tiles:
            ties, index = ties + ct.sum((as_keys(fetch(index)) == cut).astype(ct.int32), 1, keepdims=True), index + 1
        ties_left = ct.cumsum(ties, 0, reverse=True)  # in a chunk and those after it

    for index in range(tiles):
        values = fetch(index)
        keys, masses = as_keys(values), mass_of(values, peak)
        stays = keys >= cut
        if has_top_p:
            is_tie = (keys == cut).astype(ct.int32)
            later = ties_left - ct.cumsum(is_tie, 1)
            is_needed = (better + later < wanted) | (better_mass + later.astype(ct.float32) * masses < wanted_mass)
            stays &= (keys > cut) | is_needed
            ties_left -= ct.sum(is_tie, 1, keepdims=True)
        own = ct.gather(places, (row, chunks, across(index, tile.columns))).astype(ct.int32)
        ct.scatter(out, (row, chunks * ct.int32(places.shape[2]) + own), values, mask=stays)


def as_keys(values: Tile) -> Tile:
    """Integers in the order of the floats, in which 0 and -0 tie."""
    bits = ct.bitcast(values, ct.int32)
    return ct.where(bits < 0, -(bits & LAST_KEY), bits)


def _highest_key(low: Tile, high: Tile, is_enough: Callable[[Tile], Tile]) -> Tile:
    """The highest that is enough, or else `low`."""
    while low < high:
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)  # rounded up, with no overflow
        suffices = is_enough(middle)
        low, high = ct.where(suffices, middle, low), ct.where(suffices, high, middle - 1)
    return low
