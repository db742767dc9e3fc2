"""What lasts from one decoding step to the next, and between calls: the step's inputs, the cache and the graph."""

import contextlib
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tilegym.backend.launching import compile_ahead
from tilegym.backend.op import registry
from tilegym.backend.selector import get_current_backend
from tilegym.transformers.generation.graphs import Graph
from tilegym.transformers.generation.rings import Ring
from tilegym.transformers.generation.step import Decoder, decode

KEPT_SESSIONS = 4  # per model
KEPT_BYTES = 2**31  # of KV cache per model, and at most a sixteenth of the GPU
HEADROOM = 256  # the most tokens to make room for before they come


class Session:
    """For one batch size. `open` lends it to one call at a time."""

    def __init__(self, batch: int, decoder: Decoder) -> None:
        head = decoder.head.weight
        self.layout, self.device = _layout(batch, decoder), head.device
        with torch.inference_mode(False):  # or only calls in that mode could write them
            self.tokens, self.pads = (head.new_zeros(batch, dtype=torch.int64) for _ in range(2))
            self.counters = head.new_zeros((2, -(-batch // 2) * 2), dtype=torch.int64)[:, :batch]  # aligned rows
            self.logits = head.new_empty((batch, head.shape[0]))
        self.rings = [Ring() for _ in decoder.layers]
        self._graph: tuple[Hashable, Graph] | None = None
        self._is_graph_checked = False
        self._length, self._limit, self._room = 0, 0, 0.0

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
            key = self._fingerprint(decoder)
            if self._graph is None:
                compile_ahead(lambda: self.compute(decoder))
            if self._graph is None or self._graph[0] != key:
                self._step(decoder)  # what libraries set up on their first call cannot be captured
                self._graph = key, Graph(lambda: self._step(decoder), self.device)
                self._is_graph_checked = True
                return self.logits
            self._is_graph_checked = True
        assert self._graph is not None
        self._graph[1].replay()
        return self.logits

    def compute(self, decoder: Decoder) -> Tensor:
        caches, (lengths, position_ids) = [ring.cache() for ring in self.rings], self.counters
        with torch.autocast(self.device.type, enabled=False):
            return decode(decoder, caches, self.tokens, lengths, position_ids, self.pads)

    def give_back(self, steps_done: int) -> None:
        """Return the borrowed layers, with that many steps in them."""
        is_kept = self.cache_bytes() <= _budget(self.device)
        for ring in self.rings:
            if ring.lender is not None:
                ring.give_back(self._length + steps_done)
            if not is_kept:  # at once, so that a large cache is never held twice
                ring.memory = None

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

    def _fingerprint(self, decoder: Decoder) -> Hashable:
        """All that a graph has baked in. It reads weights by address, so it does see a change made in place."""
        dispatch = (get_current_backend(), *(op.ranking for op in registry.values()))
        caches = tuple(ring.cache() for ring in self.rings)
        return _describe((decoder, caches)), dispatch, torch.backends.cuda.matmul.fp32_precision


class Sessions:
    """A model's idle sessions, the least recently used first."""

    def __init__(self) -> None:
        self.idle: list[Session] = []
        self.batches_run: set[int] = set()
        self.last_obstacle: str | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def open(self, batch: int, decoder: Decoder) -> Iterator[Session]:
        """A call that fails keeps nothing: its session may be half made, and memory may be what it lacked."""
        layout = _layout(batch, decoder)
        with self._lock:
            session = next((idle for idle in reversed(self.idle) if idle.layout == layout), None)
            self.idle = [idle for idle in self.idle if idle is not session and idle.layout[1:] == layout[1:]]
        session = session or Session(batch, decoder)
        try:
            yield session
        except BaseException:
            self.idle = []
            session.rings, session._graph = [], None  # the traceback holds on to the session
            raise
        self.batches_run.add(batch)
        for ring in session.rings:
            ring.lender = None
        if session.device.type == "cuda":  # a step past the stop may still be running, and the next user be elsewhere
            torch.cuda.current_stream(session.device).synchronize()
        self._keep(session)

    def _keep(self, session: Session) -> None:
        with self._lock:
            self.idle = [*self.idle, session][-KEPT_SESSIONS:]
            left = _budget(session.device)
            for idle in reversed(self.idle):
                if idle.cache_bytes() > left:
                    idle.rings = [Ring() for _ in idle.rings]
                left -= idle.cache_bytes()


# Beside the models and not on them, so that copying or pickling one takes none of this along.
_sessions: weakref.WeakKeyDictionary[nn.Module, Sessions] = weakref.WeakKeyDictionary()


def sessions_of(model: nn.Module) -> Sessions:
    return _sessions.setdefault(model, Sessions())


def forget(model: nn.Module) -> None:
    _sessions.pop(model, None)


def _layout(batch: int, decoder: Decoder) -> tuple[object, ...]:
    head = decoder.head.weight
    return batch, head.device, head.dtype, head.shape[0], len(decoder.layers)


def _budget(device: torch.device) -> int:
    is_gpu = device.type == "cuda"
    return min(KEPT_BYTES, torch.cuda.get_device_properties(device).total_memory // 16) if is_gpu else KEPT_BYTES


def _describe(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_describe, value))
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    return None if isinstance(value, nn.Module) else value  # the modules' state is described beside them
