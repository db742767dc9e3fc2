"""The sequences as they grow: choosing each token, and finding where each row ends."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

from tilegym.engine.sampling import NO_DISTRIBUTION, draw
from tilegym.engine.transfers import to_device
from tilegym.transformers.generation.request import Request
from tilegym.transformers.generation.rows import Result
from tilegym.transformers.generation.sampling import sped_up


class Text:
    """Call `extend`, which only queues work on the device, and `has_ended`, which waits for that work, in turn."""

    def __init__(self, request: Request) -> None:
        config, criteria = request.config, request.criteria
        self.ids = request.input_ids
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self.hidden_states: Any = () if request.keeps_hidden else None
        self._samples, self._streamer = config.do_sample, request.streamer
        self._processors = sped_up(request.processors)
        self._last_length = self.ids.shape[1] + request.steps + 1
        self._ends = end_tokens(criteria)
        self._criteria = StoppingCriteriaList(x for x in criteria if not is_left_to_the_host(x))
        self._pad = pad_token(request)
        self._finished = [False] * self.ids.shape[0]
        self._news: dict[str, Tensor] = {}  # on their way to the host
        self._arrival: torch.cuda.Event | None = None

    def extend(self, result: Result) -> None:
        """Add the tokens that a step's logits lead to."""
        device, logits, news = self.ids.device, result.logits, {}
        if self.hidden_states is not None:
            self.hidden_states += (result.hidden_states,)
        is_seen = self._samples or self._processors or self.scores is not None or self.logits is not None
        logits = logits.to(device, torch.float32, copy=True) if is_seen else logits
        scores = logits
        for processor in self._processors:  # `LogitsProcessorList` would inspect each one's signature every time
            scores = processor(self.ids, scores)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        if self._samples:
            tokens, news["sound"] = draw(scores)
        else:
            tokens = scores.argmax(-1).to(device)
        if self._pad is not None and any(self._finished):
            tokens = torch.where(to_device(self._finished, device), self._pad, tokens)
        self.ids = torch.cat((self.ids, tokens[:, None]), -1)
        if self._criteria:
            news["stopped"] = self._criteria(self.ids, self.scores)
        self._news = {name: x.to("cpu", non_blocking=True) for name, x in {**news, "tokens": tokens}.items()}
        self._arrival = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def has_ended(self) -> bool:
        if self._arrival is not None:
            self._arrival.synchronize()
        news = self._news
        if "sound" in news and not all(news["sound"].tolist()):
            raise RuntimeError(NO_DISTRIBUTION)
        stopped = news["stopped"].tolist() if "stopped" in news else self._finished
        rows = zip(self._finished, stopped, news["tokens"].tolist(), strict=True)
        self._finished = [had or has or token in self._ends for had, has, token in rows]
        if self._streamer is not None:
            self._streamer.put(news["tokens"].clone())
        return all(self._finished) or self.ids.shape[1] == self._last_length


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
