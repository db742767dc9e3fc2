"""One row of the benchmark: check every contender's result, then time those that were right."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace

from tilegym.bench.results import Ceilings, Row
from tilegym.bench.timer import Batch, Call, capture, device_us, time_in_turns
from tilegym.testing.accuracy import as_tuple, excess, relative_error, tolerance

Function = Callable[..., Any]

_OURS = "tilegym"
_PEER_SLACK = 4  # a peer may round more often than PyTorch; it only has to compute the same thing


@dataclass(frozen=True)
class Yardstick:
    """A peer that only does as much work as the op, on inputs of its own. It has no result to check."""

    calls: Sequence[Call]


@dataclass(frozen=True)
class Baseline:
    """A peer that is another model, called and timed as ours is. It has no result to check either."""

    function: Function


@dataclass(frozen=True)
class Contest:
    name: str
    backend: str
    ours: Function
    peers: Mapping[str, Callable[[], Function | Yardstick | Baseline]]
    result_of: Callable[[Function], Any]  # runs a contender on the inputs that `exact` is for
    exact: Any
    pytorch: Any  # its error sets the tolerance
    batch_of: Callable[[Function], Batch]
    rounds: int
    clock: Callable[[Call], float] = device_us
    bytes: int = 0
    flops: int = 0
    resident_bytes: int | None = None  # if given, peak memory is measured too, and this much counts as in use

    def run(self, ceilings: Ceilings) -> Row:
        allowed = self._allowed
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = self.result_of(self.ours)
        torch.cuda.synchronize()
        first_call_s, error = time.perf_counter() - start, self._error(result)
        if fault := excess(error, allowed):
            return Row(self.name, self.backend, "wrong", fault)

        del result
        peaks, batches, problems = {_OURS: self._peak_mib(self.ours)}, {_OURS: self.batch_of(self.ours)}, {}
        for name, build in self.peers.items():
            try:
                peer = build()
                if isinstance(peer, Yardstick):
                    peaks[name], batches[name] = None, capture(peer.calls)
                    continue
                if isinstance(peer, Baseline):
                    self.result_of(peer.function)  # compiles it
                    peaks[name], batches[name] = None, self.batch_of(peer.function)
                    continue
                if not (peer_error := self._error(self.result_of(peer))) <= _PEER_SLACK * allowed:
                    raise ValueError(f"its relative error is {peer_error:.3g}")
                peaks[name], batches[name] = self._peak_mib(peer), self.batch_of(peer)
            except Exception as problem:
                problems[name] = describe(problem)
        times = time_in_turns(batches, self.rounds, self.clock)
        peers = {name: replace(timing, peak_mib=peaks[name]) for name, timing in times.items()}
        ours = peers.pop(_OURS)
        figures = {"relative_error": error, "first_call_s": first_call_s, **self._rates(ours.median_us, ceilings)}
        rounded = {name: float(f"{figure:.4g}") for name, figure in figures.items()}
        return Row(self.name, self.backend, "ok", None, ours, peers, problems, **rounded)

    def fault_of(self, result: Any) -> str | None:
        return excess(self._error(result), self._allowed)

    @functools.cached_property
    def _allowed(self) -> float:
        return tolerance(as_tuple(self.pytorch)[0].dtype, self._error(self.pytorch))

    def _peak_mib(self, function: Function) -> float | None:
        if self.resident_bytes is None:
            return None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.result_of(function)
        return round((torch.cuda.max_memory_allocated() - before + self.resident_bytes) / 2**20, 1)

    def _error(self, result: Any) -> float:
        return max(relative_error(*pair) for pair in zip(as_tuple(result), as_tuple(self.exact), strict=True))

    def _rates(self, microseconds: float, ceilings: Ceilings) -> dict[str, float]:
        """Of memory or of the tensor cores, whichever is nearer its ceiling."""
        memory, compute = self.bytes / microseconds / 1e6, self.flops / microseconds / 1e6
        share, name, rate = max(
            (memory / ceilings.copy_tb_per_s, "tb_per_s", memory),
            (compute / ceilings.gemm_tflop_per_s, "tflop_per_s", compute),
        )
        return {name: rate, "share_of_ceiling": share} if share else {}


def describe(problem: BaseException) -> str:
    first_line = str(problem).strip().partition("\n")[0]
    return f"{type(problem).__name__}: {first_line[:300]}"
