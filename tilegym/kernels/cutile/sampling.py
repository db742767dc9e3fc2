"""Top-k and top-p without a sort. Both keep the scores above some cut, so the work is to find that cut.

A row is too long for one block to search it quickly. So many blocks, a chunk each, first find roughly where it lies. A
score's *level* says in 12 bits how far it is below the row's peak, and each round of tallies finds 4 of the cut's:

    peak                                                                  -inf
    |  0  |  1  |  2  |  3  | ... | 15 |     round 0: how many, and how much probability, up to each?
                |0|1|2|...|15|               round 1: the same within the first that had enough
                    ^                        round 2 leaves one level
    |---- kept -----|?|------ dropped ------|

Sifting then writes the result and lists the *candidates*, the few scores whose fate is still open. One block per row
decides those exactly (`sampling_cut.py`). Under top-k all down to the cut's level are candidates, as top-p has yet to
weigh them. A rough level only makes more candidates, so for a small k the rounds read just the maxima of small groups.
"""

from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.backend.launching import chained
from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import sampling as configs
from tilegym.configs.cutile.sampling import MAX_CHUNKS
from tilegym.kernels.cutile.launch import ChainKernel, as_argument
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.sampling_cut import (
    CANDIDATES,
    KEPT,
    KEPT_MASS,
    MASS,
    Limits,
    as_limits,
    find_peak,
    limits_of,
    mass_of,
    sampling_cut,
)
from tilegym.kernels.cutile.scores import NEG_INF
from tilegym.kernels.cutile.tile_math import Tile, across, await_inputs, down
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.operands import cdiv

MAX_VOCABULARY = 2**19
ROUNDS, DIGIT_BITS, DIGITS = 3, 4, 16
LEVELS = DIGITS**ROUNDS
FIRST_LEVEL = (127 - 10) << 7  # 2^-10 as a bfloat16. The levels span 32 octaves from there.
GROUPS_PER_KEPT = 8  # with fewer, the k best would often share groups


@ChainKernel
def sampling_peaks(
    first_block: int, tile: ct.Constant[RowTile], scores: ct.Array, out_peaks: ct.Array, out_maxima: ct.Array | None
) -> None:
    """The maximum of each chunk, and of each group in it. NaN counts as +inf."""
    row, chunk = divmod(first_block + ct.bid(0), ct.int32(out_peaks.shape[1]))
    await_inputs(tile)
    values = load_chunk(scores, row, chunk, tile).reshape((tile.rows, tile.columns))
    maxima = ct.max(ct.where(values != values, -NEG_INF, values), 0, keepdims=True)
    ct.scatter(out_peaks, (row, chunk), ct.max(maxima))
    if out_maxima is not None:
        ct.scatter(out_maxima, (row, across(chunk, tile.columns)), maxima)


@ChainKernel
def sampling_tally(
    first_block: int,
    tile: ct.Constant[RowTile],
    scores: ct.Array,
    peaks: ct.Array,
    limits: tuple[Any, ...],
    bases: ct.Array,
    counts: ct.Array | None,
    masses: ct.Array | None,
    chunks: int,
    round_number: int,
) -> None:
    """`counts` and `masses` are `[B,ROUNDS,chunks,DIGITS]`. `bases`, `[B,ROUNDS]`, gets each round's first level."""
    row, chunk = divmod(first_block + ct.bid(0), chunks)
    await_inputs(tile)
    values, peak = load_chunk(scores, row, chunk, tile), find_peak(peaks, row)
    base = _level_after(round_number - 1, row, Limits(*limits), bases, counts, masses)
    ct.scatter(bases, (row, round_number), base, mask=chunk == 0)

    # The last tally is of all scores: no search needs its own, and top-p needs the whole.
    digits = ct.minimum((_levels(values, peak) - base) >> _shift(round_number), DIGITS - 1)
    is_within, at = digits <= down(0, DIGITS), (row, round_number, chunk, down(0, DIGITS))
    if counts is not None:
        ct.scatter(counts, at, ct.sum(is_within.astype(ct.int32), 1, keepdims=True))
    if masses is not None:
        ct.scatter(masses, at, ct.sum(ct.where(is_within, mass_of(values, peak), 0.0), 1, keepdims=True))


@ChainKernel
def sampling_sift(
    first_block: int,
    tile: ct.Constant[RowTile],
    scores: ct.Array,
    peaks: ct.Array,
    limits: tuple[Any, ...],
    bases: ct.Array,
    counts: ct.Array | None,
    masses: ct.Array | None,
    out: ct.Array,
    out_candidates: ct.Array,
    out_places: ct.Array,
    out_sums: ct.Array,
) -> None:
    """Candidates get -inf for now, and are listed with their places in the chunk. `out_sums` is `[B,4,chunks]`."""
    row, chunk = divmod(first_block + ct.bid(0), ct.int32(peaks.shape[1]))
    await_inputs(tile)
    values, peak = load_chunk(scores, row, chunk, tile), find_peak(peaks, row)
    last = _level_after(ROUNDS - 1, row, Limits(*limits), bases, counts, masses)
    top_k, top_p = limits_of(Limits(*limits), row)
    is_limited = (ct.abs(peak) < -NEG_INF) & ((top_k > 0) | (top_p < 1))
    first = ct.where(is_limited, ct.where(top_k > 0, 0, last), LEVELS)

    levels, places = _levels(values, peak), across(0, values.shape[1])
    is_kept, is_candidate = levels < first, (levels >= first) & (levels <= last) & (values > NEG_INF)
    ct.scatter(out, (row, chunk * values.shape[1] + places), ct.where(is_kept, values, NEG_INF))
    numbers = ct.cumsum(is_candidate.astype(ct.int32), 1)
    ct.scatter(out_candidates, (row, chunk, numbers - 1), values, mask=is_candidate)
    ct.scatter(out_places, (row, chunk, numbers - 1), places.astype(out_places.dtype), mask=is_candidate)
    ct.scatter(out_sums, (row, CANDIDATES, chunk), ct.max(numbers).astype(ct.float32))
    if masses is not None:
        mass = mass_of(values, peak)
        ct.scatter(out_sums, (row, KEPT, chunk), ct.sum(is_kept.astype(ct.float32)))
        ct.scatter(out_sums, (row, KEPT_MASS, chunk), ct.sum(ct.where(is_kept, mass, 0.0)))
        ct.scatter(out_sums, (row, MASS, chunk), ct.sum(mass))


def load_chunk(scores: ct.Array, row: Tile, chunk: Tile, tile: RowTile) -> Tile:
    return ct.gather(scores, (row, across(chunk, tile.rows * tile.columns)), padding_value=NEG_INF).astype(ct.float32)


def _levels(values: Tile, peak: Tile) -> Tile:
    """Positive floats are ordered like their bits. The leading ones give fine steps near the peak, and a long reach."""
    return ct.minimum(ct.maximum((ct.bitcast(peak - values, ct.int32) >> 16) - FIRST_LEVEL, 0), LEVELS - 1)


def _shift(round_number: Tile) -> Tile:
    return (ROUNDS - 1 - round_number) * DIGIT_BITS


def _level_after(
    round_number: Tile, row: Tile, limits: Limits, bases: ct.Array, counts: ct.Array | None, masses: ct.Array | None
) -> Tile:
    """The cut's level with the digits that are known after a round. Before the first that is 0."""
    (top_k, top_p), digits = limits_of(limits, row), across(0, DIGITS)
    at = (row, round_number, down(0, MAX_CHUNKS), digits)
    is_short = digits < 0
    if counts is not None:
        is_short = ct.sum(ct.gather(counts, at), 0, keepdims=True) < ct.where(top_k > 0, top_k, limits.at_least)
    if masses is not None:
        mass = ct.sum(ct.gather(masses, at), 0, keepdims=True)
        is_short |= (top_k == 0) & (mass < top_p * ct.max(mass))
    digit = ct.minimum(ct.sum(is_short.astype(ct.int32)), DIGITS - 1)
    return ct.where(round_number < 0, 0, ct.gather(bases, (row, round_number)) + (digit << _shift(round_number)))


def declines_vocabulary(scores: Tensor, *_: Any, **__: Any) -> str | None:
    vocabulary = scores.shape[1]
    return f"it takes up to {MAX_VOCABULARY} tokens, got {vocabulary}" if vocabulary > MAX_VOCABULARY else None


@BACKEND.implements("top_k_top_p", declines=declines_vocabulary)
def top_k_top_p(
    scores: Tensor, top_k: int | Tensor | None, top_p: float | Tensor | None, *, min_tokens_to_keep: int
) -> Tensor:
    (batch, vocabulary), out = scores.shape, scores.new_empty(scores.shape, dtype=torch.float32)
    if batch == 0 or (top_k is None and top_p is None):
        return out.copy_(scores)
    tile, cut_tile = configs.top_k_top_p(gpu_of(scores), vocabulary)
    size, limits = tile.rows * tile.columns, as_argument(as_limits(top_k, top_p, min_tokens_to_keep, vocabulary))
    chunks = cdiv(vocabulary, size)
    is_small_k = isinstance(top_k, int) and top_k * GROUPS_PER_KEPT <= vocabulary // tile.rows
    maxima = out.new_empty((batch, chunks * tile.columns)) if is_small_k else None
    tallied = scores if maxima is None else maxima
    shape = (batch, ROUNDS, cdiv(tallied.shape[1], size), DIGITS)
    counts = out.new_empty(shape, dtype=torch.int32) if top_k is not None or min_tokens_to_keep > 1 else None
    masses = out.new_empty(shape) if top_p is not None and not isinstance(top_k, int) else None
    peaks, sums = out.new_empty((batch, chunks)), out.new_empty((batch, 4, chunks))
    search = (peaks, limits, out.new_empty(shape[:2], dtype=torch.int32), counts, masses)
    listed = out.new_empty((batch, chunks, size)), out.new_empty((batch, chunks, size), dtype=torch.int16), sums

    with chained():  # each kernel waits before it reads anything, so the caller has nothing to promise
        sampling_peaks.launch(batch * chunks, tile, scores, peaks, maxima)
        for round_number in range(ROUNDS):
            sampling_tally.launch(batch * shape[2], tile, tallied, *search, shape[2], round_number)
        sampling_sift.launch(batch * chunks, tile, scores, *search, out, *listed)
        flags = (top_k is not None, top_p is not None, masses is not None, min_tokens_to_keep > 1)
        sampling_cut.launch(batch, cut_tile, peaks, limits, *listed, out, *flags)
    return out
