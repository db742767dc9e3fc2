"""The token loop. It does what transformers' own does, and calls the same processors, criteria and streamer.

The GPU never waits for the host: the next step is queued before the host looks at whether this token was the last.
Only that step is ever wasted. Everything that the caller can see happens as often, and in the order, that it would.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from tilegym.backend.launching import compile_ahead
from tilegym.transformers.generation.request import CACHE, Request
from tilegym.transformers.generation.session import Session, sessions_of
from tilegym.transformers.generation.step import Decoder
from tilegym.transformers.generation.text import Text


def generate_tokens(model: Any, decoder: Decoder, request: Request) -> Any:
    config, sessions, batch = request.config, sessions_of(model), request.input_ids.shape[0]
    text, steps_done = Text(request), 0
    with sessions.open(batch, decoder) as session:
        if session.device.type == "cuda" and batch not in sessions.batches_run:
            compile_ahead(lambda: _rehearse(model, decoder, request, session))
        try:
            logits = _prefill(model, request, request.cache, session)
            while True:
                tokens = text.extend(logits)
                if steps_done < request.steps:
                    logits = session.advance(decoder, tokens, steps_done)
                if text.has_ended():
                    break
                steps_done += 1
        finally:
            if config.return_dict_in_generate or getattr(request.cache, "_is_user_defined", False):
                session.give_back(steps_done)

    if request.streamer is not None:
        request.streamer.end()
    if not config.return_dict_in_generate:
        return text.ids
    return GenerateDecoderOnlyOutput(
        sequences=text.ids, scores=text.scores, logits=text.logits, **{CACHE: request.cache}
    )


def _prefill(model: Any, request: Request, cache: Any, session: Session) -> Tensor:
    """transformers' own, on the patched layers. It returns the first token's logits."""
    is_whole = request.config.prefill_chunk_size is None
    with _borrowing_as_it_fills(cache, session, request.steps) if is_whole else contextlib.nullcontext():
        outputs = model._prefill(request.input_ids, request.config, {**request.model_kwargs, CACHE: cache})
    for index, layer in enumerate([] if is_whole else cache.layers):
        session.borrow(index, layer, request.steps)
    session.start(request.last_position_ids, request.pads)
    return outputs.logits[:, -1]


@contextlib.contextmanager
def _borrowing_as_it_fills(cache: Any, session: Session, steps: int) -> Iterator[None]:
    """Layer by layer, so that the prompt's keys and values are never all held twice."""

    def update(keys: Tensor, values: Tensor, index: int, *args: Any, **kwargs: Any) -> Any:
        states = type(cache).update(cache, keys, values, index, *args, **kwargs)
        session.borrow(index, cache.layers[index], steps)
        return states

    cache.update = update
    try:
        yield
    finally:
        del cache.update


def _rehearse(model: Any, decoder: Decoder, request: Request, session: Session) -> None:
    """Reach every kernel of the call, on a copy of its cache."""
    _prefill(model, request, copy.deepcopy(request.cache), session)
    session.compute(decoder)
    for ring in session.rings:
        ring.lender = None
