"""The token loop. It does what transformers' own does, and calls the same processors, criteria and streamer.

To keep the GPU busy, the next step is queued before the host looks at whether this token was the last.
Only that step is ever wasted. Everything that the caller can see happens as often, and in the order, that it would.
"""

from typing import Any

from transformers.generation import GenerateDecoderOnlyOutput

from tilegym.backend.failures import is_compile_error
from tilegym.backend.launching import compile_ahead, for_any_length
from tilegym.transformers.generation.changes import Snapshot
from tilegym.transformers.generation.keeping import sessions_of
from tilegym.transformers.generation.obstacles import Obstacle
from tilegym.transformers.generation.prefill import prefill, rehearse, without_checkpointing
from tilegym.transformers.generation.records import Decoder
from tilegym.transformers.generation.request import CACHE, Request
from tilegym.transformers.generation.session import Session
from tilegym.transformers.generation.text import Text


def generate_tokens(model: Any, decoder: Decoder, request: Request) -> Any:
    config, sessions, batch = request.config, sessions_of(model), request.input_ids.shape[0]
    text = Text(request)
    with without_checkpointing(model):
        with sessions.open(batch, decoder) as session, for_any_length():
            steps_done = _decode(model, decoder, request, session, text)
        if steps_done is not None:
            sessions.note(Obstacle("the model was changed in the middle of the call", "change it between calls"))
            _finish_on_the_model(model, request, text, steps_done + 1)

    if request.streamer is not None:
        request.streamer.end()
    if not config.return_dict_in_generate:
        return text.ids
    cache = request.cache if config.use_cache else None
    return GenerateDecoderOnlyOutput(sequences=text.ids, scores=text.scores, logits=text.logits, **{CACHE: cache})


def _decode(model: Any, decoder: Decoder, request: Request, session: Session, text: Text) -> int | None:
    """To the end of the text, or until the caller's code changes the model; it then returns the steps done."""
    if session.device.type == "cuda" and session.layout not in sessions_of(model).layouts_run:
        try:
            compile_ahead(lambda: rehearse(model, decoder, request, session))
        except Exception as error:
            if not is_compile_error(error):  # which the real launch meets again, and can fall back from
                raise
    logits, steps_done, is_changed = prefill(model, request, request.cache, session), 0, False
    try:
        snapshot = Snapshot(model) if request.runs_callers_code else None
        while True:
            tokens = text.extend(logits)
            if steps_done < request.steps:
                logits = session.advance(decoder, tokens, steps_done)
            if text.has_ended() or (is_changed := snapshot is not None and snapshot.is_outdated()):
                break
            steps_done += 1
        if is_changed or request.config.return_dict_in_generate or getattr(request.cache, "_is_user_defined", False):
            session.give_back(steps_done)
    except BaseException:
        session.give_back_views(steps_done)
        raise
    return steps_done if is_changed else None


def _finish_on_the_model(model: Any, request: Request, text: Text, new_tokens: int) -> None:
    """As transformers' loop would. The last of the `new_tokens` is not in the cache yet."""
    arguments = dict(request.model_kwargs)
    while True:
        for _ in range(new_tokens):
            arguments = model._update_model_kwargs_for_generation({}, arguments)
        inputs = model.prepare_inputs_for_generation(text.ids, next_sequence_length=1, **arguments)
        text.extend(model(**inputs, return_dict=True).logits[:, -1])
        if text.has_ended():
            return
        new_tokens = 1
