"""What lasts from one decoding step to the next: the step's inputs, the cache and the graph."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from tilegym.backend.op import registry
from tilegym.backend.selector import get_current_backend
from tilegym.transformers.generation.graphs import Graph, capture
from tilegym.transformers.generation.records import Decoder
from tilegym.transformers.generation.rings import Ring
from tilegym.transformers.generation.step import decode

KEPT_BYTES = 2**31  # of KV cache per model, and at most a sixteenth of the GPU
HEADROOM = 256  # the most tokens to make room for before they come


class Session:
    """For one batch size. `keeping.py` lends it to one call at a time."""

    def __init__(self, batch: int, decoder: Decoder) -> None:
        head = decoder.head.weight
        self.layout, self.device = layout_of(batch, decoder), head.device
        with torch.inference_mode(False):  # or only calls in that mode could write them
            self.tokens, self.pads = (head.new_zeros(batch, dtype=torch.int64) for _ in range(2))
            self.counters = head.new_zeros((2, -(-batch // 2) * 2), dtype=torch.int64)[:, :batch]  # aligned rows
            self.logits = head.new_empty((batch, head.shape[0]))
        self.rings = [Ring(decoder.caches, head.dtype) for _ in range(decoder.caches)]
        self._graph: tuple[Hashable, Graph] | None = None
        self._is_graph_checked = False
        self._length, self._limit, self._room = 0, 0, 0.0

    def use_on_this_stream(self) -> None:
        """An earlier call may have allocated on another, which would get the memory back while this one reads it."""
        if self.device.type == "cuda":
            memories = (ring.memory for ring in self.rings if ring.memory is not None)
            for tensor in (self.tokens, self.pads, self.counters, self.logits, *memories):
                tensor.record_stream(torch.cuda.current_stream(self.device))

    def borrow(self, index: int, layer: Any, steps: int) -> None:
        """Take over a layer of the prompt's cache. At most `steps` tokens will follow."""
        self._length = layer.get_seq_length()
        self._limit = self._length + steps
        self.rings[index].borrow(layer, self._length + min(steps, HEADROOM))

    def start(self, last_position_ids: Tensor | None, pads: Tensor | None) -> None:
        self.counters.fill_(self._length)
        if last_position_ids is not None:
            self.counters[1] = last_position_ids + 1
        self.pads[:] = 0 if pads is None else pads
        self._room, self._is_graph_checked = min(ring.room for ring in self.rings), False

    def advance(self, decoder: Decoder, tokens: Tensor, steps_done: int) -> Tensor:
        """Queue one step. Its logits are good until the next."""
        if (length := self._length + steps_done) >= self._room:
            self._grow(length)
        self.tokens.copy_(tokens)
        if self.device.type != "cuda":
            self._step(decoder)
            return self.logits
        if not self._is_graph_checked:
            key, self._is_graph_checked = self.fingerprint(decoder), True
            if self._graph is None or self._graph[0] != key:
                self._step(decoder)  # what libraries set up on their first call cannot be captured
                self._graph = key, capture(lambda: self._step(decoder), self.device)
                return self.logits
        assert self._graph is not None
        self._graph[1].replay()
        return self.logits

    def compute(self, decoder: Decoder) -> Tensor:
        caches, (lengths, position_ids) = [ring.cache() for ring in self.rings], self.counters
        with torch.autocast(self.device.type, enabled=False):
            return decode(decoder, caches, self.tokens, lengths, position_ids, self.pads)

    def give_back(self, steps_done: int) -> None:
        """Return the borrowed layers, with that many steps in them."""
        is_kept = self.cache_bytes() <= kept_bytes(self.device)
        for ring in self.rings:
            if ring.lender is not None:
                ring.give_back(self._length + steps_done)
            if not is_kept:  # at once, so that a large cache is never held twice
                ring.memory = None

    def give_back_views(self, steps_done: int) -> None:
        """The same for a call that has failed."""
        for ring in self.rings:
            if ring.lender is not None:
                ring.give_back_views(self._length + steps_done)

    def drop(self) -> None:
        self.rings, self._graph = [], None

    def cache_bytes(self) -> int:
        return sum(ring.memory.nbytes for ring in self.rings if ring.memory is not None)

    def _step(self, decoder: Decoder) -> None:
        self.logits.copy_(self.compute(decoder))
        self.counters += 1

    def _grow(self, length: int) -> None:
        for ring in self.rings:
            if ring.room <= length:
                layer = ring.lender
                ring.give_back(length)
                ring.borrow(layer, min(length + HEADROOM, self._limit))
        self._room, self._is_graph_checked = min(ring.room for ring in self.rings), False

    def fingerprint(self, decoder: Decoder) -> Hashable:
        """All that a graph has baked in. It reads weights by address, so it does see a change made in place."""
        dispatch = (get_current_backend(), *(op.ranking for op in registry.values()))
        caches = tuple(ring.cache() for ring in self.rings)
        return _describe((decoder, caches)), dispatch, torch.backends.cuda.matmul.fp32_precision


def layout_of(batch: int, decoder: Decoder) -> tuple[object, ...]:
    """What calls must have in common to share a session."""
    head = decoder.head.weight
    return batch, head.device, head.dtype, head.shape[0], decoder.caches


def kept_bytes(device: torch.device) -> int:
    is_gpu = device.type == "cuda"
    return min(KEPT_BYTES, torch.cuda.get_device_properties(device).total_memory // 16) if is_gpu else KEPT_BYTES


def _describe(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_describe, value))
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    return None if isinstance(value, nn.Module) else value  # the modules' state is described beside them
