"""The prompt's pass: on the engine for plain text, and else transformers' own, on the patched layers."""

import contextlib
import copy
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from tilegym.transformers.generation.request import Request
from tilegym.transformers.generation.state import Engine


class Prompts(NamedTuple):
    """A batch's different prompts, with no padding."""

    tokens: Tensor  # of each in turn: ids, or embeddings
    positions: list[list[int]]
    of_row: list[int]


def suits_the_engine(request: Request, engine: Engine) -> bool:
    mask, positions, traits = request.mask[:, request.new], request.positions[..., request.new], engine.traits
    if request.keeps_hidden or request.has_pictures or (request.embeddings is not None and not traits.takes_embeddings):
        return False
    if traits.has_open_prefix or request.keeps_last_hidden:
        return False
    if traits.rope_scaling and request.config.prefill_chunk_size:  # each chunk then has frequencies of its own
        return False
    if not (mask.all() if engine.runner.memory.slot_pools else mask[:, -1].all()):  # padding would reach the result
        return False
    if ((positions[0] == 0) & mask & (mask.cumsum(1) > 1)).any():  # packed documents
        return False
    return bool((positions == positions[0]).all())


def distinct_prompts(tokens: Tensor, mask: Tensor, positions: Tensor, vocabulary: int, groups: list[int]) -> Prompts:
    """The tensors are `[B,N,...]`. Only rows in the same group can be one prompt."""
    if tokens.ndim == 2:
        tokens = tokens.cpu()
        if (unknown := ((tokens < 0) | (tokens >= vocabulary)) & mask).any():
            raise IndexError(f"input_ids: the model embeds 0 to {vocabulary - 1}, got {tokens[unknown][0]}")
        contents = tokens
    else:  # `generate` repeats a row in place
        changes = (tokens[1:] != tokens[:-1]).flatten(1).any(1).cpu()
        contents = torch.cat((changes.new_zeros(1), changes)).cumsum(0)[:, None]
    rows = list(range(len(mask)))
    if len(set(groups)) < len(mask):
        firsts: dict[tuple[int, bytes], int] = {}
        keys = torch.cat((contents, mask, positions), 1).numpy()
        rows = [firsts.setdefault((groups[row], key.tobytes()), row) for row, key in enumerate(keys)]
    distinct = {row: index for index, row in enumerate(dict.fromkeys(rows))}
    if len(distinct) < len(rows):
        tokens, mask, positions = (x[list(distinct)] for x in (tokens, mask, positions))
    own_positions = [own.tolist() for own in positions[mask].split(mask.sum(1).tolist())]
    return Prompts(tokens[mask], own_positions, [distinct[row] for row in rows])


@contextlib.contextmanager
def undone_on_failure(cache: Any) -> Iterator[None]:
    """If the block fails, a dynamic cache holds what it held before, and not some layers' share of a prompt."""
    layers = list(cache.layers) if isinstance(cache, DynamicCache) else []
    # A full layer only grows, so its length will do. Its old tensors would double the memory.
    lengths = [layer.get_seq_length() if type(layer) is DynamicLayer else 0 for layer in layers]
    states = [None if length else _saved(layer) for layer, length in zip(layers, lengths, strict=True)]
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
def last_hidden_states(model: Any, are_wanted: bool) -> Iterator[list[Tensor]]:
    """Those of each pass in the block, with no other layer's kept."""
    states: list[Tensor] = []
    thread = threading.get_ident()

    def keep(module: Any, inputs: Any, outputs: Any) -> None:
        if threading.get_ident() == thread:
            states.append(outputs.last_hidden_state)

    with model.get_decoder().register_forward_hook(keep) if are_wanted else contextlib.nullcontext():
        yield states


def _saved(layer: Any) -> dict[str, Any]:
    """Keys and values are replaced as they grow. Recurrent states are written in place."""
    if not hasattr(layer, "conv_states"):
        return dict(vars(layer))

    def saved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: saved(each) for key, each in value.items()}
        return value.clone() if isinstance(value, Tensor) else copy.copy(value)

    return saved(vars(layer))
