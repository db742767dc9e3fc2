"""Device and host timers. Contenders alternate, so that drifting clocks and temperature affect all alike."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from tilegym.bench.results import Timing

Call = Callable[[], object]

_SAMPLE_US = 2000  # long enough to hide the events' resolution and a graph's own launch
_MAX_CALLS = 256


@dataclass(frozen=True)
class Batch:
    """`run` makes `calls` calls."""

    run: Call
    calls: int
    is_timed_once: bool = False  # for a peer that takes ten seconds or more


def capture(calls: Sequence[Call]) -> Batch:
    """A CUDA graph that cycles through `calls`. Replaying it takes device time alone, with no host in between."""

    def graph_of(repeats: int) -> Batch:
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # collecting an older graph would end this capture with an error
        try:
            with torch.cuda.graph(graph):
                for call in list(calls) * repeats:
                    call()
        finally:
            gc.enable()
        return Batch(graph.replay, len(calls) * repeats)

    for call in calls:  # a compile within a capture would fail it, and a peer may first repack each weight
        call()
    once = graph_of(1)
    once.run()
    repeats = min(math.ceil(_SAMPLE_US / device_us(once.run)), _MAX_CALLS // len(calls))
    return graph_of(repeats) if repeats > 1 else once


def repeated(call: Call, calls: int) -> Batch:
    def run() -> None:
        for _ in range(calls):
            call()

    return Batch(run, calls)


def device_us(run: Call) -> float:
    """The GPU's time for `run`. An untimed run goes first: it warms up, and the host gets ahead while it lasts."""
    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()
    start.record()
    run()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) * 1e3


def host_us(run: Call) -> float:
    """The host's time for `run`, with the GPU idle at the start and not waited for at the end."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    return (time.perf_counter() - start) * 1e6


def wall_us(run: Call) -> float:
    """The time until the GPU too is done."""

    def run_and_wait() -> None:
        run()
        torch.cuda.synchronize()

    return host_us(run_and_wait)


def time_in_turns(
    batches: Mapping[str, Batch], rounds: int, clock: Callable[[Call], float] = device_us
) -> dict[str, Timing]:
    samples: dict[str, list[float]] = {name: [] for name in batches}
    for turn in range(rounds):
        # The order flips, so that nobody always inherits the same neighbour's heat.
        for name in reversed(list(batches)) if turn % 2 else batches:
            if not (turn and batches[name].is_timed_once):
                samples[name].append(clock(batches[name].run) / batches[name].calls)
    return {name: _summary(values) for name, values in samples.items()}


def _summary(samples: list[float]) -> Timing:
    if len(samples) == 1:
        return Timing(round(samples[0], 3))
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return Timing(round(median, 3), round((high - low) / median, 4))
