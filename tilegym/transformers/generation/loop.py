"""The token loop. It does what transformers' own does, and calls the same processors, criteria and streamer.

The GPU never waits for the host: the next step is queued before the host looks at whether this token was the last.
Only that step is ever wasted. Everything that the caller can see happens as often, and in the order, that it would.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from tilegym.backend.launching import compile_ahead
from tilegym.transformers.generation.request import CACHE, Request
from tilegym.transformers.generation.sampling import draw, sped_up
from tilegym.transformers.generation.session import Session, sessions_of
from tilegym.transformers.generation.step import Decoder


def generate_tokens(model: Any, decoder: Decoder, request: Request) -> Any:
    config, sessions, input_ids = request.config, sessions_of(model), request.input_ids
    processors, criteria, streamer = sped_up(request.processors), request.criteria, request.streamer
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    pads_finished_rows = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    pad = config._pad_token_tensor.to(input_ids.device) if pads_finished_rows else None
    finished = input_ids.new_zeros(input_ids.shape[0], dtype=torch.bool)

    with sessions.open(input_ids.shape[0], decoder) as session:
        if not sessions.has_run and session.device.type == "cuda":
            compile_ahead(lambda: _rehearse(model, decoder, request, session))
        steps_done = 0
        try:
            logits = _prefill(model, request, request.cache, session)
            while True:
                logits = logits.to(input_ids.device, torch.float32, copy=True)
                processed = processors(input_ids, logits)
                if scores is not None:
                    scores += (processed,)
                if raw_logits is not None:
                    raw_logits += (logits,)
                tokens, *are_sound = draw(processed) if config.do_sample else (processed.argmax(-1),)
                if pad is not None:
                    tokens = torch.where(finished, pad, tokens)
                input_ids = torch.cat((input_ids, tokens[:, None]), -1)
                finished = finished | criteria(input_ids, scores)

                arrival = _send_to_host(torch.stack((tokens, finished, *are_sound)))
                if steps_done < request.steps:
                    logits = session.advance(decoder, tokens, steps_done)
                host_tokens, host_finished, *were_sound = arrival()
                if not all(map(torch.all, were_sound)):
                    raise RuntimeError("cannot sample: a row of scores has NaN, inf or nothing but -inf")
                if streamer is not None:
                    streamer.put(host_tokens.clone())
                if host_finished.all():
                    break
                steps_done += 1
        finally:
            if config.return_dict_in_generate or getattr(request.cache, "_is_user_defined", False):
                session.give_back(steps_done)

    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return input_ids
    return GenerateDecoderOnlyOutput(sequences=input_ids, scores=scores, logits=raw_logits, **{CACHE: request.cache})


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


def _send_to_host(x: Tensor) -> Callable[[], Tensor]:
    """Start the copy. The function waits for it, and not for what is queued after it."""
    if not x.is_cuda:
        return lambda: x
    on_host = x.to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(x.device).record_event()

    def wait() -> Tensor:
        arrived.synchronize()
        return on_host

    return wait
