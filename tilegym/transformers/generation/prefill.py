"""The prompt's pass. It is transformers' own, on the patched layers, and fills a session's cache."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tilegym.transformers.generation.records import Decoder
from tilegym.transformers.generation.request import CACHE, Request
from tilegym.transformers.generation.rings import layers_of
from tilegym.transformers.generation.session import Session

# The kinds of prompt that have kernels of their own: by the tokens in the batch, and by whether some are padding.
_REHEARSED = ((8, False), (64, True), (1024, False))


def prefill(model: Any, request: Request, cache: Any, session: Session) -> Tensor:
    """Returns the first token's logits."""
    is_whole = request.config.prefill_chunk_size is None
    with _borrowing_as_it_fills(cache, session, request.steps) if is_whole else contextlib.nullcontext():
        outputs = model._prefill(request.input_ids, request.config, {**request.model_kwargs, CACHE: cache})
    for index, layer in enumerate([] if is_whole else layers_of(cache)):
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


def rehearse(model: Any, decoder: Decoder, request: Request, session: Session) -> None:
    """For `compile_ahead`: reach every kernel of this call, and those of prompts of other lengths."""
    cache = copy.copy(request.cache)
    cache.layers = list(map(copy.copy, cache.layers))  # which replace their tensors, and never write them
    prefill(model, request, cache, session)
    session.compute(decoder)
    for ring in session.rings:
        ring.lender = None
    batch = request.input_ids.shape[0]
    for size, is_padded in _REHEARSED:
        ids = session.tokens.new_zeros((batch, max(size // batch, 2)))
        mask = torch.ones_like(ids)
        mask[1:, 0] = not is_padded
        model(ids, attention_mask=mask, position_ids=ids, use_cache=True, logits_to_keep=1)
