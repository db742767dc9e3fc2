"""Launch modes for a decoding step: overlapped launches, and compiling kernels ahead in parallel."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from tilegym.backend.recording import without_plans
from tilegym.backend.tracing import is_captured

Main = TypeVar("Main")
Side = TypeVar("Side")
StartCompile = Callable[[Hashable, Callable[[], object]], None]  # takes what names the compile, and what does it


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.is_chained = False
        self.for_any_length = False
        self.start_compile: StartCompile | None = None  # if set, a launch only calls this


state = _ThreadState()


@contextlib.contextmanager
def chained(is_chained: bool = True) -> Iterator[None]:
    """Within the block a kernel may start, and read its weights, while the ones before it still run.

    The caller promises that none of those writes a weight, a cache's older tokens, a state that it reads, or
    where those lie: a position, a block table or a slot. A block table may name only pages that exist.
    `chained(False)` lifts that again, for a kernel whose weights have just been written.
    """
    previous, state.is_chained = state.is_chained, is_chained
    try:
        yield
    finally:
        state.is_chained = previous


def side_by_side(x: Tensor, main: Callable[[], Main], side: Callable[[], Side]) -> tuple[Main, Side]:
    """The results of two pieces of work on `x`. In a CUDA graph the second, which should be short, is a branch.

    Outside one, the events between two streams would cost the host more than the branch saves.
    """
    if not is_captured(x):
        return main(), side()
    trunk, branch = torch.cuda.current_stream(x.device), _branch_stream(x.device)
    branch.wait_stream(trunk)
    try:
        first = main()  # a graph keeps the first successor of a launch in its chain, and no other starts early
        with torch.cuda.stream(branch), chained(False):
            return first, side()
    finally:
        trunk.wait_stream(branch)


@functools.cache
def _branch_stream(device: torch.device) -> torch.cuda.Stream:
    """Its priority is above that of the engine's captures, so that its blocks do not queue behind a long kernel's."""
    return torch.cuda.Stream(device, priority=-3)


@contextlib.contextmanager
def for_any_length() -> Iterator[None]:
    """Within the block a kernel is compiled as `compile_ahead` would, so a disk cache can hold all that is needed."""
    previous, state.for_any_length = state.for_any_length, True
    try:
        yield
    finally:
        state.for_any_length = previous


def compile_ahead(work: Callable[[], object]) -> None:
    """Compile, in parallel, the kernels that `work` would launch.

    It is run with those launches left out, so its ops return junk, and whatever else it does really happens.
    """
    jobs: dict[Hashable, Future[object]] = {}

    def start_compile(name: Hashable, job: Callable[[], object]) -> None:
        if name not in jobs:
            jobs[name] = pool.submit(job)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        previous, state.start_compile = state.start_compile, start_compile
        try:
            with without_plans():
                work()
        finally:
            state.start_compile = previous
    for job in jobs.values():
        job.result()
