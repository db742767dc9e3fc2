"""The weights P of attention, made again in the backward pass from the scores and the forward pass's sums."""

import math
from dataclasses import dataclass

import cuda.tile as ct

from tilegym.kernels.cutile.scores import folds_scale, score_unit
from tilegym.kernels.cutile.tile_math import Tile, exp2
from tilegym.kernels.shared.attention import Options, Scoring
from tilegym.kernels.shared.constants import LOG2_E


@dataclass(frozen=True)
class PerQuery:
    """Columns with an entry per query. The log of P is its score less `base` and, unless folded in, `log_total`."""

    is_blind: Tile
    row_max: Tile
    base: Tile
    log_total: Tile
    delta: Tile


def read_sums(
    sums: ct.Array, at: tuple[Tile, Tile, Tile], delta: Tile, grad_lse: Tile, options: Options, scoring: Scoring
) -> PerQuery:
    """A query that saw no key, or lies past the end, gets an infinite base, and so weights of 0."""
    row_max, total = ct.gather(sums, (0, *at)), ct.gather(sums, (1, *at))
    is_blind = total == 0
    row_max, delta = ct.where(is_blind, math.inf, row_max), ct.where(is_blind, 0.0, delta - grad_lse)
    log_total = ct.where(is_blind, 0.0, ct.log(total) * LOG2_E)
    base = row_max * LOG2_E + log_total if folds_scale(options, scoring) else row_max
    return PerQuery(is_blind, row_max, base, log_total, delta)


def weights_of(scores: Tile, base: Tile, log_total: Tile, options: Options, scoring: Scoring) -> Tile:
    if folds_scale(options, scoring):
        return exp2(scores * (score_unit(options, scoring) * LOG2_E) - base)
    return exp2((scores - base) * LOG2_E - log_total)


def sink_gradient(sinks: ct.Array, head: Tile, numbers: PerQuery, per_weight: Tile) -> Tile:
    """The sum over the queries of the sink's weight times `per_weight`."""
    weight = exp2((ct.gather(sinks, head).astype(ct.float32) - numbers.row_max) * LOG2_E - numbers.log_total)
    return ct.sum(ct.where(numbers.is_blind, 0.0, weight * per_weight))
