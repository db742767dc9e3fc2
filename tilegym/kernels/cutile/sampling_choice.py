"""Choosing a token: the best score of a row, or the winner of its race.

One block would take long over a row, so many take a chunk each, and a second launch compares their *bids*. A bid is an
int64 that has a score's key above its id. So one maximum finds both, and of equal scores the first.
"""

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.backend.launching import chained
from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import sampling as configs
from tilegym.configs.cutile.sampling import MAX_CHUNKS
from tilegym.kernels.cutile.launch import AnyLengthChainKernel, ChainKernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.sampling import declines_vocabulary, load_chunk, top_k_top_p
from tilegym.kernels.cutile.sampling_cut import LAST_KEY, NO_KEY, as_keys
from tilegym.kernels.cutile.scores import NEG_INF
from tilegym.kernels.cutile.tile_math import Tile, across, await_inputs
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.operands import cdiv
from tilegym.kernels.shared.sampling import log_of, reciprocal


@ChainKernel
def sampling_best(
    first_block: int, tile: ct.Constant[RowTile], scores: ct.Array, out_bids: ct.Array, chunks: int, scale: float
) -> None:
    row, chunk = divmod(first_block + ct.bid(0), chunks)
    await_inputs(tile)
    ct.scatter(out_bids, (row, chunk), _best_bid(load_chunk(scores, row, chunk, tile) * scale, chunk))


@ChainKernel
def sampling_race(
    first_block: int,
    tile: ct.Constant[RowTile],
    scores: ct.Array,
    delays: ct.Array,
    bids: ct.Array,
    out_bids: ct.Array,
    chunks: int,
    scale: float,
    log_min_p: float,
) -> None:
    row, chunk = divmod(first_block + ct.bid(0), chunks)
    await_inputs(tile)
    key = _key_of(_best_of_row(bids, row, chunks))
    peak = ct.bitcast(ct.abs(key), ct.float32) * ct.where(key < 0, -1.0, 1.0)
    # Large scores would round the delays away. The `maximum` keeps the product from fusing with the difference.
    relative = ct.maximum(load_chunk(scores, row, chunk, tile) * scale, NEG_INF) - peak
    raced = relative - ct.log(load_chunk(delays, row, chunk, tile))
    takes_part = (relative >= log_min_p) & (relative > NEG_INF)
    ct.scatter(out_bids, (row, chunk), _best_bid(ct.where(takes_part, raced, NEG_INF), chunk))


@AnyLengthChainKernel
def sampling_winner(
    first_block: int,
    tile: ct.Constant[RowTile],
    bids: ct.Array,
    raced: ct.Array | None,
    out: ct.Array,
    chunks: int,
) -> None:
    row = first_block + ct.bid(0)
    await_inputs(tile)
    winner = _best_of_row(bids, row, chunks)
    is_sound = ct.abs(_key_of(winner)) < -NO_KEY
    if raced is not None:
        winner = ct.where(is_sound, _best_of_row(raced, row, chunks), winner)
    ct.scatter(out, (0, row), LAST_KEY - (winner & LAST_KEY))
    ct.scatter(out, (1, row), is_sound.astype(ct.int64))


def _best_bid(values: Tile, chunk: Tile) -> Tile:
    """NaN is the highest, as it is to `argmax`."""
    keys = ct.where(values != values, LAST_KEY, as_keys(values))
    return ct.max((keys.astype(ct.int64) << 32) | (LAST_KEY - across(chunk, values.shape[1])).astype(ct.int64))


def _best_of_row(bids: ct.Array, row: Tile, chunks: int) -> Tile:
    return ct.max(ct.gather(bids, (row, ct.minimum(across(0, MAX_CHUNKS), chunks - 1))))


def _key_of(bid: Tile) -> Tile:
    return (bid >> 32).astype(ct.int32)


@BACKEND.implements("choose_tokens", declines=declines_vocabulary)
def choose_tokens(
    scores: Tensor,
    delays: Tensor | None,
    *,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    min_p: float | None,
) -> Tensor:
    (batch, vocabulary), scale = scores.shape, reciprocal(temperature)
    if top_k is not None or top_p is not None:
        scores = scores if scale == 1 else scores.float() * scale
        scores, scale = top_k_top_p(scores, top_k, top_p, min_tokens_to_keep=1), 1.0
    tile, last_tile = configs.choose_tokens(gpu_of(scores), vocabulary)
    chunks = cdiv(vocabulary, tile.columns)
    out = scores.new_empty((2, batch), dtype=torch.int64)
    bids = out.new_empty((batch, MAX_CHUNKS))
    raced = None if delays is None else out.new_empty((batch, MAX_CHUNKS))
    with chained():  # each kernel waits before it reads anything
        sampling_best.launch(batch * chunks, tile, scores, bids, chunks, scale)
        if delays is not None:
            sampling_race.launch(batch * chunks, tile, scores, delays, bids, raced, chunks, scale, log_of(min_p))
        sampling_winner.launch(batch, last_tile, bids, raced, out, chunks)
    return out
