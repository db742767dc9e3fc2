"""The prompt's pass. It is transformers' own, on the patched layers, and fills a session's cache."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from tilegym.transformers.generation.records import Decoder
from tilegym.transformers.generation.request import CACHE, Request
from tilegym.transformers.generation.rings import layers_of
from tilegym.transformers.generation.session import Session

# The kinds of prompt that have kernels of their own: by the tokens in the batch, and by whether some are padding.
_REHEARSED = ((8, False), (64, True), (1024, False))


def prefill(model: Any, request: Request, cache: Any, session: Session) -> Tensor:
    """Returns the first token's logits."""
    is_whole = request.config.prefill_chunk_size is None
    with undone_on_failure(cache):
        try:
            with _borrowing_as_it_fills(cache, session, request.steps) if is_whole else contextlib.nullcontext():
                outputs = model._prefill(request.input_ids, request.config, {**request.model_kwargs, CACHE: cache})
            for index, layer in enumerate([] if is_whole else layers_of(cache)):
                session.borrow(index, layer, request.steps)
            session.start(request.last_position_ids, request.pads)
        except BaseException:
            session.give_back_views(0)
            raise
    return outputs.logits[:, -1]


@contextlib.contextmanager
def undone_on_failure(cache: Any) -> Iterator[None]:
    """If the block fails, a dynamic cache holds what it held before, and not some layers' share of a prompt."""
    layers = list(cache.layers) if isinstance(cache, DynamicCache) else []
    # A full layer only grows, so its length will do. Its old tensors would double the memory.
    lengths = [layer.get_seq_length() if type(layer) is DynamicLayer else 0 for layer in layers]
    states = [None if length else dict(vars(layer)) for layer, length in zip(layers, lengths, strict=True)]
    try:
        yield
    except BaseException:
        for layer, length, state in zip(layers, lengths, states, strict=True):
            if state is None:
                layer.keys, layer.values = layer.keys[:, :, :length], layer.values[:, :, :length]
            else:
                layer.__dict__ = state
        if isinstance(cache, DynamicCache):
            cache.layers = layers  # one that was made without a config adds them as it goes
        raise


@contextlib.contextmanager
def without_checkpointing(model: Any) -> Iterator[None]:
    """In training mode, transformers 5.17 keeps the cache from checkpointed layers even when there are no gradients."""
    modules = [module for module in model.modules() if module.training and vars(module).get("gradient_checkpointing")]
    for module in modules:
        module.gradient_checkpointing = False
    try:
        yield
    finally:
        for module in modules:
            module.gradient_checkpointing = True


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
        model(ids, attention_mask=mask, position_ids=ids + 1, use_cache=True, logits_to_keep=1)
