"""What the recurrent mixers share. Their ops for many tokens take rectangles, so chunks go in runs of equal length."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilegym import ops
from tilegym.backend.launching import chained
from tilegym.engine.batch import StepBatch
from tilegym.engine.memory import Store
from tilegym.engine.pool import Block


class Run(NamedTuple):
    tokens: slice
    sources: Tensor
    targets: Tensor

    def rows_of(self, x: Tensor) -> Tensor:
        """Its share of `[T,...]`, as `[sequences,length,...]`."""
        return x[self.tokens].unflatten(0, (len(self.sources), -1))

    def read(self, states: Tensor) -> Tensor:
        is_new = (self.sources < 0).view(-1, *[1] * (states.ndim - 1))
        return states.index_select(0, self.sources.clamp(min=0)).masked_fill_(is_new, 0)

    def write(self, states: Tensor, values: Tensor) -> None:
        states[self.targets] = values.to(states.dtype)


def runs_of(batch: StepBatch) -> Iterator[Run]:
    token = row = batch.decodes
    for count, length in batch.runs:
        rows = slice(row, row + count)
        yield Run(slice(token, token + count * length), batch.sources[rows], batch.targets[rows])
        token, row = token + count * length, row + count


def decode_in_turn(batch: StepBatch, decode: Callable[[slice], Tensor]) -> Tensor:
    """`decode` takes some of the decoding tokens. Each token of a draft needs the state that the one before leaves."""
    if batch.width == 1:
        return decode(slice(batch.decodes))
    with chained(False):  # in a chain, it would read that state before it is written
        results = [decode(slice(first, None, batch.width)) for first in range(batch.width)]
    return torch.stack(results, 1).flatten(0, 1)


class Convolution(NamedTuple):
    """A depthwise one. Its state is a sequence's last W inputs."""

    weight: Tensor  # `[C,W]`
    bias: Tensor | None
    activation: str | None

    def store(self, layer: int, dtype: torch.dtype) -> Store:
        return Store((layer, "conv"), Block(tuple(self.weight.shape), dtype), False)

    def decode(self, x: Tensor, states: Tensor, batch: StepBatch, **gates: Tensor) -> Tensor:
        def decode(rows: slice) -> Tensor:
            inputs = (x[rows], states, batch.sources[rows], batch.targets[rows], self.weight, self.bias)
            options: dict[str, Any] = {name: gate[rows] for name, gate in gates.items()}
            return ops.causal_conv1d_step(*inputs, activation=self.activation, **options)

        return decode_in_turn(batch, decode)

    def over(self, run: Run, x: Tensor, states: Tensor) -> Tensor:
        """x is `[sequences,length,C]`, like the result."""
        state = run.read(states)
        result = ops.causal_conv1d_update(x.mT, state, self.weight, self.bias, activation=self.activation)
        run.write(states, state)
        return result.mT
