"""The sessions that a model keeps between calls, and the bounds on them."""

import contextlib
import threading
import weakref
from collections.abc import Hashable, Iterator

import torch
from torch import nn

from tilegym.transformers.generation.records import Decoder
from tilegym.transformers.generation.session import Session, kept_bytes, layout_of

KEPT_SESSIONS = 4  # per model


class Sessions:
    """A model's idle sessions, the least recently used first."""

    def __init__(self) -> None:
        self.idle: list[Session] = []
        self.layouts_run: set[Hashable] = set()
        self.last_obstacle: str | None = None
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def open(self, batch: int, decoder: Decoder) -> Iterator[Session]:
        """A call that fails keeps nothing: its session may be half made, and memory may be what it lacked."""
        layout = layout_of(batch, decoder)
        with self._lock:
            session = next((idle for idle in reversed(self.idle) if idle.layout == layout), None)
            self.idle = [idle for idle in self.idle if idle is not session and idle.layout[1:] == layout[1:]]
        session = session or Session(batch, decoder)
        session.use_on_this_stream()
        try:
            yield session
        except BaseException:
            self.idle = []
            session.drop()  # the traceback holds on to it
            raise
        self.layouts_run.add(layout)
        for ring in session.rings:
            ring.lender = None
        if session.device.type == "cuda":  # a step past the stop may still be running, and the next user be elsewhere
            torch.cuda.current_stream(session.device).synchronize()
        self._keep(session)

    def _keep(self, session: Session) -> None:
        with self._lock:
            self.idle = [*self.idle, session][-KEPT_SESSIONS:]
            left = kept_bytes(session.device)
            for idle in reversed(self.idle):
                if idle.cache_bytes() > left:
                    for ring in idle.rings:
                        ring.memory = None
                left -= idle.cache_bytes()


# Beside the models and not on them, so that copying or pickling one takes none of this along.
_sessions: weakref.WeakKeyDictionary[nn.Module, Sessions] = weakref.WeakKeyDictionary()


def sessions_of(model: nn.Module) -> Sessions:
    return _sessions.setdefault(model, Sessions())


def forget(model: nn.Module) -> None:
    _sessions.pop(model, None)
