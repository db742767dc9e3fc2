"""Choosing tokens with a manager's logits processors, some of which have a setting for each request."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers.generation.continuous_batching import cb_logits_processors as per_request

from tilegym.engine.sampling import choose, draw_delays
from tilegym.engine.scheduler import Choice, Request
from tilegym.engine.transfers import to_device
from tilegym.transformers.generation.sampling import TopKThenTopP, sped_up, truncate


class Sampler:
    def __init__(self, processors: Any, samples: bool, gives_logprobs: bool) -> None:
        self._processors, self._samples, self._gives_logprobs = processors, samples, gives_logprobs

    def check(self, state: Any) -> None:
        """Bad settings should fail their own request, and not the step."""
        self._processors.check_kwargs(state.logit_processor_kwargs)
        for processor in self._processors.logits_processor if state.logit_processor_kwargs else ():
            if isinstance(processor, per_request.ContinuousBatchingLogitsProcessor):
                processor.prepare_tensor_args([SimpleNamespace(state=state)])

    def __call__(self, logits: Tensor, requests: list[Request], last_tokens: Callable[[], Tensor]) -> Choice:
        processors = sped_up(self._processors.logits_processor)
        scores = logits.float() if processors or self._samples or self._gives_logprobs else logits
        for processor in processors:
            if isinstance(processor, per_request.ContinuousBatchingLogitsProcessor):
                scores = _per_request(processor, scores, requests)
            else:  # as in transformers, it sees only each request's last token
                scores = processor(scores if type(processor) is TopKThenTopP else last_tokens(), scores)
        delays = draw_delays(scores, scores.shape, scores.dtype) if self._samples else None
        tokens, soundness = choose(scores, delays).unbind()
        is_sound = soundness if self._samples else None
        if not self._gives_logprobs:
            return Choice(tokens, is_sound)
        return Choice(tokens, is_sound, scores.log_softmax(-1).gather(1, tokens[:, None])[:, 0])


def _per_request(processor: Any, scores: Tensor, requests: list[Request]) -> Tensor:
    values = processor.prepare_tensor_args([SimpleNamespace(state=request.owner) for request in requests])
    values = to_device(values, scores.device)
    if getattr(processor, "filter_value", None) == -math.inf:
        if type(processor) is per_request.ContinuousBatchingTopKLogitsWarper:
            return truncate(scores, values, None)
        if type(processor) is per_request.ContinuousBatchingTopPLogitsWarper:
            return truncate(scores, None, values.view(scores.dtype), processor.min_tokens_to_keep)
    return processor(scores, values)
