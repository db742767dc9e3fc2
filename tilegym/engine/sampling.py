"""Choosing tokens from scores."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from tilegym import ops
from tilegym.backend.selector import AUTO, get_current_backend
from tilegym.engine.capture import drawing
from tilegym.engine.compiling import compile_together

NO_DISTRIBUTION = "cannot sample: a row of scores has NaN, inf or nothing but -inf"

_compiled: set[object] = set()


class Warp(NamedTuple):
    """What sampling does to the scores last, in the launch that chooses."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None


NO_WARP = Warp()


def draw_delays(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    """The random numbers that `torch.multinomial` would draw."""
    with drawing:
        return like.new_empty(shape, dtype=dtype).exponential_()


def choose(scores: Tensor, delays: Tensor | None = None, warp: Warp = NO_WARP) -> Tensor:
    """As `ops.choose_tokens`: `[2,B]`, with the tokens, and whether each row was a distribution at all."""
    if warp == NO_WARP:
        return ops.choose_tokens(scores, delays, backend=_backend())
    run = functools.partial(ops.choose_tokens, scores, delays, **warp._asdict(), backend=_backend())
    if (form := (scores.shape[1], warp.top_k, warp.top_p is None)) not in _compiled and scores.is_cuda:
        compile_together(run)  # cuTile has seven kernels for it
        _compiled.add(form)
    return run()


def penalize(scores: Tensor, ids: Tensor, penalty: float) -> Tensor:
    return ops.repetition_penalty(scores, ids, penalty, backend=_backend())


def _backend() -> str | None:
    """Triton runs all of a step, but has no kernels for sampling."""
    return AUTO if get_current_backend() == "triton" else None
