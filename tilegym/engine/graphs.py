"""An LRU cache of CUDA graphs of one function, a graph for each key, behind inputs and results of any address."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilegym.engine.capture import Graph, capture

KEPT_GRAPHS = 48
_KEPT_SHAPES = 1024

Function = Callable[..., list[Tensor]]


class _Entry(NamedTuple):
    graph: Graph
    inputs: list[Tensor]
    results: list[Tensor]


class Graphs:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        """`dtype` is that of the results."""
        self._device, self._dtype = device, dtype
        self._shapes: dict[Hashable, list[torch.Size]] = {}  # of the results, for each key that has run before
        self.clear()

    @property
    def nbytes(self) -> int:
        return 0 if self._results is None else self._results.nbytes

    def clear(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        self._last: _Entry | None = None
        self._results: Tensor | None = None  # shared, as a graph may leave nothing in its own memory

    def run(self, key: Hashable, function: Function, inputs: Sequence[Tensor], rows: Sequence[int]) -> list[Tensor]:
        """`function(*inputs)`, with each input filled up to its `rows`. The results are good until the next run."""
        entry, self._last = self._entries.pop(key, None), None
        fixed = entry.inputs if entry else [self._like(x, count) for x, count in zip(inputs, rows, strict=True)]
        _fill(fixed, inputs)
        if key not in self._shapes and entry is None:
            # What libraries set up on their first call cannot be captured. And many a prompt's key never comes again.
            results = function(*fixed)
            _add(self._shapes, key, [result.shape for result in results], _KEPT_SHAPES)
            return results
        entry = entry or self._capture(function, fixed, self._shapes[key])
        _add(self._entries, key, entry, KEPT_GRAPHS)
        entry.graph.replay()
        self._last = entry
        return entry.results

    @property
    def can_repeat(self) -> bool:
        return self._last is not None

    def repeat(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Replay the graph that ran last. Its first input stays as that run left it, and these are the others."""
        assert self._last is not None
        _fill(self._last.inputs[1:], inputs)
        self._last.graph.replay()
        return self._last.results

    def _like(self, x: Tensor, rows: int) -> Tensor:
        with torch.inference_mode(False):  # or only calls in that mode could write it
            return torch.zeros((rows, *x.shape[1:]), dtype=x.dtype, device=self._device)

    def _capture(self, function: Function, inputs: list[Tensor], shapes: list[torch.Size]) -> _Entry:
        sizes = list(map(math.prod, shapes))
        with torch.inference_mode(False):
            if self._results is None or len(self._results) < sum(sizes):
                size = max(sum(sizes), 0 if self._results is None else 2 * len(self._results))
                self._results = torch.empty(size, dtype=self._dtype, device=self._device)
            parts = self._results[: sum(sizes)].split(sizes)
            results = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

        def work() -> None:
            for target, result in zip(results, function(*inputs), strict=True):
                target.copy_(result)

        return _Entry(capture(work, self._device), inputs, results)


def _fill(targets: list[Tensor], inputs: Sequence[Tensor]) -> None:
    for target, x in zip(targets, inputs, strict=True):
        (target if target.shape[0] == x.shape[0] else target[: x.shape[0]]).copy_(x, non_blocking=True)


def _add(kept: dict[Hashable, Any], key: Hashable, value: object, most: int) -> None:
    if len(kept) >= most:
        del kept[next(iter(kept))]
    kept[key] = value
