"""The token loop. It does what transformers' own does, and calls the same processors, criteria and streamer.

To keep the GPU busy, the next step is queued before the host looks at whether this token was the last.
Only that step is ever wasted. Everything that the caller can see happens as often, and in the order, that it would.
"""

from typing import Any

from transformers.generation import GenerateDecoderOnlyOutput

from tilegym.backend.launching import compile_ahead, for_any_length
from tilegym.transformers.generation.keeping import sessions_of
from tilegym.transformers.generation.prefill import prefill, rehearse
from tilegym.transformers.generation.records import Decoder
from tilegym.transformers.generation.request import CACHE, Request
from tilegym.transformers.generation.text import Text


def generate_tokens(model: Any, decoder: Decoder, request: Request) -> Any:
    config, sessions, batch = request.config, sessions_of(model), request.input_ids.shape[0]
    text, steps_done = Text(request), 0
    with sessions.open(batch, decoder) as session, for_any_length():
        if session.device.type == "cuda" and session.layout not in sessions.layouts_run:
            compile_ahead(lambda: rehearse(model, decoder, request, session))
        try:
            logits = prefill(model, request, request.cache, session)
            while True:
                tokens = text.extend(logits)
                if steps_done < request.steps:
                    logits = session.advance(decoder, tokens, steps_done)
                if text.has_ended():
                    break
                steps_done += 1
        finally:
            if config.return_dict_in_generate or getattr(request.cache, "_is_user_defined", False):
                session.give_back(request.cache, steps_done)

    if request.streamer is not None:
        request.streamer.end()
    if not config.return_dict_in_generate:
        return text.ids
    return GenerateDecoderOnlyOutput(
        sequences=text.ids, scores=text.scores, logits=text.logits, **{CACHE: request.cache}
    )
