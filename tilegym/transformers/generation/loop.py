"""The token loop. It does what transformers' own does, and calls the same processors, criteria and streamer.

To keep the GPU busy, the next step is queued before the host looks at whether this token was the last.
Only that step is ever wasted. Everything that the caller can see happens as often, and in the order, that it would.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from tilegym.transformers.generation.changes import Snapshot
from tilegym.transformers.generation.obstacles import CHANGED_MID_CALL
from tilegym.transformers.generation.prefill import without_checkpointing
from tilegym.transformers.generation.request import CACHE, Request
from tilegym.transformers.generation.rows import Result
from tilegym.transformers.generation.state import state_of_model
from tilegym.transformers.generation.text import Text


class Steps(Protocol):
    """What the loop asks of `Rows`."""

    runs_ahead: bool

    @property
    def steps_done(self) -> int: ...

    def advance(self, ids: Tensor) -> Result: ...

    def commit(self) -> None: ...

    def finish(self, is_cache_needed: bool = False) -> None: ...


def sample(model: Any, request: Request, rows: Steps, result: Result) -> Any:
    """Greedy search too. `result` is that of the prompt."""
    text, is_changed = Text(request), False
    snapshot = Snapshot(model) if request.runs_callers_code else None
    while True:
        text.extend(result)
        if is_ahead := rows.runs_ahead and rows.steps_done < request.steps:
            result = rows.advance(text.ids)
        if text.has_ended() or (is_changed := snapshot is not None and snapshot.is_outdated()):
            break
        if not is_ahead:
            result = rows.advance(text.ids)
        rows.commit()
    rows.finish(is_cache_needed=is_changed)
    if is_changed:
        state_of_model(model).note(CHANGED_MID_CALL)
        with without_checkpointing(model):
            _finish_on_the_model(model, request, text, rows.steps_done + 1)
    ids = text.ids.clone(memory_format=torch.contiguous_format)
    return conclude(request, ids, scores=text.scores, logits=text.logits, hidden_states=text.hidden_states)


def conclude(request: Request, ids: Any, **outputs: Any) -> Any:
    """End the stream, and return what `generate` does."""
    if request.streamer is not None:
        request.streamer.end()
    if not request.config.return_dict_in_generate:
        return ids
    return GenerateDecoderOnlyOutput(ids, **outputs, **{CACHE: request.cache if request.config.use_cache else None})


def _finish_on_the_model(model: Any, request: Request, text: Text, new_tokens: int) -> None:
    """As transformers' loop would. The last of the `new_tokens` is not in the cache yet."""
    arguments = dict(request.model_kwargs)
    while True:
        for _ in range(new_tokens):
            arguments = model._update_model_kwargs_for_generation({}, arguments)
        inputs = model.prepare_inputs_for_generation(text.ids, next_sequence_length=1, **arguments)
        outputs = model(**inputs, return_dict=True)
        text.extend(Result(outputs.logits[:, -1], outputs.hidden_states))
        if text.has_ended():
            return
        new_tokens = 1
