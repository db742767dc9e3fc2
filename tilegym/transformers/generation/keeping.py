"""The sessions that a model keeps between calls, and the bounds on them."""

import contextlib
import functools
import re
import threading
import weakref
from collections.abc import Hashable, Iterator

import torch
from torch import nn

from tilegym.logger import get_logger
from tilegym.transformers.generation.obstacles import Obstacle
from tilegym.transformers.generation.records import Decoder
from tilegym.transformers.generation.session import Session, kept_bytes, layout_of

KEPT_SESSIONS = 4  # per model

_SLOW = "generate takes transformers' slower loop: %s. For the fast one, %s. Or patch with fast_generate=False."


class Sessions:
    """A model's idle sessions, the least recently used first."""

    def __init__(self) -> None:
        self.idle: list[Session] = []
        self.layouts_run: set[Hashable] = set()
        self.last_obstacle: str | None = None
        self._warned: set[str] = set()
        self._weights: weakref.ref[torch.UntypedStorage] | None = None
        self._lock = threading.Lock()

    def note(self, obstacle: Obstacle) -> None:
        """A call is taking the ordinary loop."""
        self.last_obstacle = str(obstacle)
        cause = re.sub(r"\d+", "", str(obstacle))  # whatever the layer, or the number of rows
        if cause not in self._warned:
            self._warned.add(cause)
            get_logger().warning(_SLOW, obstacle, obstacle.remedy)

    @contextlib.contextmanager
    def open(self, batch: int, decoder: Decoder) -> Iterator[Session]:
        """A call that fails keeps nothing: its session may be half made, and memory may be what it lacked."""
        layout, self.last_obstacle = layout_of(batch, decoder), None
        # `model.cpu()` and the like free the weights' memory, and then what was kept beside it has to go too.
        self._weights = weakref.ref(decoder.norm.weight.untyped_storage(), functools.partial(_drop, weakref.ref(self)))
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


def _drop(reference: weakref.ref[Sessions], _: object) -> None:
    if (sessions := reference()) is not None:
        sessions.idle = []


# Beside the models and not on them, so that copying or pickling one takes none of this along.
_sessions: weakref.WeakKeyDictionary[nn.Module, Sessions] = weakref.WeakKeyDictionary()


def sessions_of(model: nn.Module) -> Sessions:
    return _sessions.setdefault(model, Sessions())


def forget(model: nn.Module) -> None:
    _sessions.pop(model, None)
