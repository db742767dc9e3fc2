"""transformers' top-k and top-p sort the whole vocabulary. One op gives their result instead.

Where nobody sees the scores, the last warpers are left to the op that chooses the token.
To check a draft, the usual processors also have a form for many places at once.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import generation
from transformers.generation import TopKLogitsWarper, TopPLogitsWarper

from tilegym import ops
from tilegym.engine.compiling import compile_together
from tilegym.engine.drafts.choice import Processor
from tilegym.engine.drafts.tape import Tape
from tilegym.engine.sampling import NO_WARP, Warp, penalize

_compiled: set[object] = set()


class TopKThenTopP(NamedTuple):
    top_k: int | None = None
    top_p: float | None = None
    at_least: int = 1

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return truncate(scores, self.top_k, self.top_p, self.at_least)


def truncate(scores: Tensor, top_k: int | Tensor | None, top_p: float | Tensor | None, at_least: int = 1) -> Tensor:
    run = functools.partial(ops.top_k_top_p, scores, top_k, top_p, min_tokens_to_keep=at_least)
    if scores.is_cuda and (form := (scores.device, scores.shape[1], type(top_k), type(top_p))) not in _compiled:
        compile_together(run)
        _compiled.add(form)
    return run().to(scores.dtype)


def sped_up(processors: Iterable[Any]) -> list[Any]:
    result: list[Any] = []
    for processor in processors:
        if _masks(processor, TopKLogitsWarper):
            result.append(TopKThenTopP(processor.top_k))
        elif _masks(processor, TopPLogitsWarper):
            follows_top_k = result and type(result[-1]) is TopKThenTopP and result[-1].top_p is None
            top_k = result.pop().top_k if follows_top_k else None
            result.append(TopKThenTopP(top_k, processor.top_p, processor.min_tokens_to_keep))
        else:
            result.append(processor)
    return result


def split_warp(processors: list[Any]) -> tuple[list[Any], Warp]:
    """Of a list that is `sped_up`: those that have to be called, and what the ones after them do."""
    rest, warp = list(processors), NO_WARP
    if rest and _masks(rest[-1], generation.MinPLogitsWarper) and rest[-1].min_tokens_to_keep == 1:
        warp = warp._replace(min_p=float(rest.pop().min_p))
    if rest and type(rest[-1]) is TopKThenTopP and rest[-1].at_least == 1:
        top_k, top_p, _ = rest.pop()
        warp = warp._replace(top_k=top_k, top_p=top_p)
    if rest and type(rest[-1]) is generation.TemperatureLogitsWarper and math.isfinite(rest[-1].temperature):
        warp = warp._replace(temperature=rest.pop().temperature)
    return rest, warp


class Penalty:
    """The repetition penalty as one op, on ids that are filled up with -1."""

    def __init__(self, processor: Any) -> None:
        self._penalty, self._first = processor.penalty, processor.prompt_ignore_length
        self._is_ignored: Tensor | None = None  # newer transformers leaves out the padding on the left

    @staticmethod
    def can_replace(processor: Any, rows: int) -> bool:
        if type(processor) is not generation.RepetitionPenaltyLogitsProcessor or not math.isfinite(processor.penalty):
            return False
        first = processor.prompt_ignore_length
        return len(first) == rows if isinstance(first, Tensor) else first is None or isinstance(first, int)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        if (first := self._first) is not None:
            if self._is_ignored is None or self._is_ignored.shape[-1] != ids.shape[1]:
                first = first.to(ids.device)[:, None] if isinstance(first, Tensor) else first
                self._is_ignored = torch.arange(ids.shape[1], device=ids.device) < first
            ids = ids.masked_fill(self._is_ignored, -1)
        return penalize(scores, ids, self._penalty)


_OF_SCORES_ALONE = (
    TopKThenTopP,
    generation.TemperatureLogitsWarper,
    generation.MinPLogitsWarper,
    generation.TypicalLogitsWarper,
    generation.EpsilonLogitsWarper,
    generation.SuppressTokensLogitsProcessor,
    generation.InfNanRemoveLogitsProcessor,
    generation.LogitNormalization,
)


def for_many_places(processors: Iterable[Any], prompts: Tensor) -> list[Processor] | None:
    """For those that are `sped_up`. None if one of them has to be called for one token after another."""
    result: list[Processor] = []
    for processor in processors:
        kind = type(processor)
        if kind in _OF_SCORES_ALONE:
            result.append(functools.partial(_on_scores, processor))
        elif kind is generation.RepetitionPenaltyLogitsProcessor and math.isfinite(processor.penalty):
            ignored = torch.as_tensor(0 if (own := processor.prompt_ignore_length) is None else own)
            if ignored.numel() not in (1, len(prompts)) or int(ignored.max()) >= prompts.shape[1]:
                return None
            firsts = ignored.to(prompts.device, torch.int64).view(-1, 1, 1)
            result.append(functools.partial(_on_prefixes, processor.penalty, firsts))
        elif kind is generation.MinLengthLogitsProcessor:
            result.append(functools.partial(_up_to, processor.min_length, processor))
        elif kind is generation.MinNewTokensLengthLogitsProcessor:
            shortest = processor.prompt_length_to_skip + processor.min_new_tokens
            result.append(functools.partial(_up_to, shortest, processor))
        else:
            return None
    return result


def _on_scores(processor: Any, tape: Tape, lengths: Tensor, scores: Tensor) -> Tensor:
    return processor(None, scores)


def _on_prefixes(penalty: float, firsts: Tensor, tape: Tape, lengths: Tensor, scores: Tensor) -> Tensor:
    """It asks only which tokens occur, so each prefix is filled up with its own first and last."""
    columns = tape.span(0, tape.tokens.shape[1]).clamp(firsts, lengths[:, :, None] - 1)
    return penalize(scores, tape.tokens.gather(1, columns.flatten(1)).view(len(scores), -1), penalty)


def _up_to(shortest: int, processor: Any, tape: Tape, lengths: Tensor, scores: Tensor) -> Tensor:
    """It bars the end tokens from a text that is too short, as an empty one is."""
    if min(map(len, tape.rows)) >= shortest:
        return scores
    return torch.where(lengths.view(-1, 1) < shortest, processor(tape.tokens[:, :0], scores), scores)


def _masks(processor: Any, kind: Any) -> bool:
    return type(processor) is kind and processor.filter_value == -math.inf
