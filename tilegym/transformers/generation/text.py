"""The sequences as they grow: choosing each token, and finding where each row ends."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.generation import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

from tilegym.engine.sampling import NO_DISTRIBUTION, NO_WARP, choose, draw_delays
from tilegym.engine.transfers import Inbox, to_device
from tilegym.transformers.generation.columns import Columns
from tilegym.transformers.generation.request import Request
from tilegym.transformers.generation.rows import Result
from tilegym.transformers.generation.sampling import Penalty, sped_up, split_warp


class Text:
    """Call `extend`, which only queues work on the device, and `has_ended`, which waits for that work, in turn."""

    def __init__(self, request: Request) -> None:
        config, criteria = request.config, request.criteria
        self._columns, self._device = Columns(request.input_ids, request.shows_ids), request.input_ids.device
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self.hidden_states: Any = () if request.keeps_hidden else None
        self._samples, self._streamer = config.do_sample, request.streamer
        # Behind a `partial` its type is hidden, so no op takes its place.
        given = (functools.partial(x) if id(x) in request.changeable else x for x in request.processors)
        processors = [Penalty(x) if Penalty.can_replace(x, len(self.ids)) else x for x in sped_up(given)]
        self._processors: list[Any] = processors
        self._warp = NO_WARP
        if self._samples and self.scores is None:
            self._processors, self._warp = split_warp(processors)
        self._warpers = processors[len(self._processors) :]
        self._last_length = self.ids.shape[1] + request.steps + 1
        self._ends = end_tokens(x for x in criteria if id(x) not in request.changeable)
        called = (x for x in criteria if id(x) in request.changeable or not is_left_to_the_host(x))
        self._criteria = StoppingCriteriaList(called)
        self._pad = pad_token(request)
        self._finished = [False] * self.ids.shape[0]
        self._is_padded: Tensor | None = None  # the same on the device, once a row has ended
        self._inbox = Inbox((3 if self._criteria else 2, len(self._finished)), self._device)

    @property
    def ids(self) -> Tensor:
        return self._columns.ids

    def extend(self, result: Result) -> None:
        """Add the tokens that a step's logits lead to."""
        if self.hidden_states is not None:
            self.hidden_states += (result.hidden_states,)
        news = self._choose(result.logits)
        tokens = news[0]
        if self._is_padded is not None and self._pad is not None:
            torch.where(self._is_padded, self._pad, tokens, out=tokens)
        self._columns.append(tokens)
        if self._criteria:
            news = torch.cat((news, self._criteria(self.ids, self.scores).reshape(1, -1)))
        self._inbox.send(news)

    def has_ended(self) -> bool:
        tokens, soundness, *stopped = self._inbox.receive()
        if self._samples and not all(soundness):
            raise RuntimeError(NO_DISTRIBUTION)
        rows = zip(self._finished, stopped[0] if stopped else self._finished, tokens, strict=True)
        finished = [had or bool(has) or token in self._ends for had, has, token in rows]
        if finished != self._finished:
            self._finished, self._is_padded = finished, to_device(finished, self._device)
        if self._streamer is not None:
            self._streamer.put(torch.tensor(tokens, device="cpu"))
        return all(finished) or self.ids.shape[1] == self._last_length

    def _choose(self, logits: Tensor) -> Tensor:
        """The ops widen the logits themselves. All other code gets a copy in fp32, as the next step overwrites them."""
        is_seen = self.logits is not None or self.scores is not None or logits.device != self._device
        if is_seen or (self._processors and type(self._processors[0]) is not Penalty):
            logits = logits.to(self._device, torch.float32, copy=True)
        scores = logits
        for processor in self._processors:  # `LogitsProcessorList` would inspect each one's signature every time
            is_ours = type(processor) is Penalty
            scores = processor(self._columns.padded() if is_ours else self.ids, scores)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        if not self._samples:
            news = choose(scores if scores.is_floating_point() else scores.double())
        elif scores.dtype == torch.float32 or scores is logits:
            news = choose(scores, draw_delays(scores, scores.shape), self._warp)
        else:  # a caller's processor has changed the dtype, in which the stock loop would go on
            for warper in self._warpers:
                scores = warper(self.ids, scores)
            news = choose(scores, draw_delays(scores, scores.shape, scores.dtype))
        return news if news.device == self._device else news.to(self._device)


def end_tokens(criteria: Any) -> set[int]:
    return {end for x in criteria if type(x) is EosTokenCriteria for end in x.eos_token_id.flatten().tolist()}


def pad_token(request: Request) -> Tensor | None:
    """What follows a row's end. transformers has none if only a criterion of the caller's names an end token."""
    if not any(hasattr(criterion, "eos_token_id") for criterion in request.criteria):
        return None
    pad = request.config._pad_token_tensor
    pad = min(end_tokens(request.criteria), default=None) if pad is None else pad
    return None if pad is None else torch.as_tensor(pad, device=request.input_ids.device)


def is_left_to_the_host(criterion: Any) -> bool:
    """Called, these two would add eight launches to every step. One that may have to warn of a length is called."""
    if type(criterion) is MaxLengthCriteria:
        return criterion.max_length <= (criterion.max_position_embeddings or criterion.max_length)
    return type(criterion) is EosTokenCriteria
