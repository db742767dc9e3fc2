"""The KV cache while decoding. A graph needs it at a fixed address, where transformers' own moves with every token.

So each layer's keys and values are borrowed into a ring, in which token t lies in slot `t % slots`, and given back at
the end. Only a sliding layer's ring ever wraps; the others grow first.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilegym.transformers.generation.records import LayerCache

GROWTH = 512  # tokens; a long cache grows by up to an eighth
SLACK_BYTES = 2**28  # the most that rounding up to those steps may add to a cache


class Ring:
    """One layer's. Its memory outlives a call, so that the next one can replay the same graph."""

    def __init__(self, layers: int, dtype: torch.dtype) -> None:
        self._slack_bytes, self._dtype = SLACK_BYTES // layers, dtype  # under autocast, the lender has other dtypes
        self.memory: Tensor | None = None  # `[2,B,H,slots,D]`: keys, then values
        self.lender: Any = None  # the layer of a `DynamicCache`

    @property
    def window(self) -> int | None:
        return self.lender.sliding_window if self.lender.is_sliding else None

    def cache(self) -> LayerCache:
        assert self.memory is not None
        return LayerCache(self.memory[0], self.memory[1], self.window)

    @property
    def room(self) -> float:
        """The length up to which it loses no token that is still in sight."""
        assert self.memory is not None
        slots = self.memory.shape[3]
        return math.inf if slots >= (self.window or math.inf) else slots

    def borrow(self, layer: Any, tokens: int) -> None:
        """Take the layer's contents, with room for `tokens` in all, and leave it empty."""
        (batch, heads, held, features), length = layer.keys.shape, layer.get_seq_length()
        affordable = self._slack_bytes // (2 * batch * heads * features * self._dtype.itemsize)
        step = min(max(GROWTH, 2 ** tokens.bit_length() // 16), max(affordable // 16, 1) * 16)
        slots = _rounded_up(tokens, step)
        if layer.is_sliding:
            slots = min(slots, _rounded_up(layer.sliding_window, 16))
        memory = self.memory
        if memory is None or memory.shape[3] < slots or (memory.shape[2], memory.shape[4]) != (heads, features):
            self.memory = memory = None  # freed first
            with torch.inference_mode(False):  # or only calls in that mode could write it
                self.memory = memory = layer.keys.new_empty((2, batch, heads, slots, features), dtype=self._dtype)
        count = min(held, memory.shape[3])
        for ring, states in zip(memory, (layer.keys, layer.values), strict=True):
            runs = _runs(ring, length, count)
            for run, part in zip(runs, states[:, :, held - count :].split([r.shape[2] for r in runs], 2), strict=True):
                run.copy_(part)
        self.lender = layer
        layer.keys, layer.values = (x.new_empty((batch, heads, 0, features)) for x in (layer.keys, layer.values))

    def give_back(self, length: int) -> None:
        """Fill the lender as if it had seen the first `length` tokens. One more may have been written since."""
        self._fill_lender(length, lambda runs: torch.cat(runs, 2))

    def give_back_views(self, length: int) -> None:
        """The same after a failure, which may have been a lack of memory: the lender gets the ring's own."""
        self._fill_lender(length, lambda runs: runs[0] if len(runs) == 1 else torch.cat(runs, 2))
        self.memory = None

    def _fill_lender(self, length: int, join: Callable[[list[Tensor]], Tensor]) -> None:
        layer, window = self.lender, self.window
        assert self.memory is not None
        count = length if window is None else min(length, window - 1)
        pairs = zip(self.memory, (layer.keys, layer.values), strict=True)
        layer.keys, layer.values = (join(_runs(ring, length, count)).to(own.dtype) for ring, own in pairs)
        if window is not None:
            layer.cumulative_length = length
        self.lender = None


def layers_of(cache: Any) -> list[Any]:
    """Without the placeholders that newer transformers adds for the last layers, if those share another's keys."""
    return list(itertools.takewhile(lambda layer: type(layer).__name__ != "DummyLayer", cache.layers))


def _rounded_up(n: int, step: int) -> int:
    return -(-n // step) * step


def _runs(ring: Tensor, length: int, count: int) -> list[Tensor]:
    """The last `count` of `length` tokens, oldest first: one view, or two where they wrap."""
    slots = ring.shape[2]
    start = (length - count) % slots
    wrapped = start + count - slots
    return [ring[:, :, start : start + count]] if wrapped <= 0 else [ring[:, :, start:], ring[:, :, :wrapped]]
