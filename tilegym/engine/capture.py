"""Capturing and replaying a CUDA graph in a process where other threads, and other graphs, are at work.

All graphs on a device share one pool of scratch memory, so a new one costs almost none. In return their replays are
kept in order, and none may leave a result in that pool.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from tilegym._torch_internals import current_stream


class _Device:
    def __init__(self, device: torch.device) -> None:
        self.capture_stream = torch.cuda.Stream(device, priority=-2)  # torch hands out those of priority 0 in turn
        self.capturing, self.replaying = threading.Lock(), threading.Lock()
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self.last_stream = torch.cuda.current_stream(device)


_shared_on = functools.cache(_Device)


def capture(work: Callable[[], object], device: torch.device) -> "Graph":
    """A graph of what `work` launches. None of it is run."""
    with torch.cuda.device(device):
        torch.cuda.current_blas_handle()  # each thread has one, which cannot be made during a capture
    with contextlib.suppress(torch.OutOfMemoryError):
        return Graph(work, device)
    with _shared_on(device).capturing:
        torch.cuda.empty_cache()  # which the allocator does not do by itself during a capture
    return Graph(work, device)


class Graph:
    def __init__(self, work: Callable[[], object], device: torch.device) -> None:
        self._device, self._shared, self._graph = device, _shared_on(device), torch.cuda.CUDAGraph()
        shared = self._shared
        # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
        with shared.capturing, torch.cuda.stream(shared.capture_stream), torch.inference_mode(False), torch.no_grad():
            sibling = next(iter(shared.graphs), None)
            try:
                self._begin(None if sibling is None else sibling._graph.pool())
                work()
            finally:
                if torch.cuda.is_current_stream_capturing():
                    self._graph.capture_end()
            shared.graphs.add(self)

    def replay(self) -> None:
        shared = self._shared
        with shared.replaying:
            if current_stream(self._device.index) != shared.last_stream.cuda_stream:
                stream = torch.cuda.current_stream(self._device)
                stream.wait_stream(shared.last_stream)
                shared.last_stream = stream
            self._graph.replay()

    def _begin(self, pool: Any) -> None:
        """A capture claims the generator's state, and other threads' draws then raise. So it is handed a copy."""
        generator = torch.cuda.default_generators[self._device.index]
        with drawing:
            state = generator.graphsafe_get_state()
            try:
                generator.graphsafe_set_state(generator.clone_state())
                self._graph.capture_begin(pool, capture_error_mode="relaxed")
            finally:
                generator.graphsafe_set_state(state)


drawing = threading.Lock()  # held to draw random numbers, so that none come from that copy
