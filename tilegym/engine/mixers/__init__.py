"""A mixer is the half of a layer that looks at other tokens. Each declares the state that it keeps for a sequence."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from tilegym.engine.batch import StepBatch
from tilegym.engine.memory import Memory, Store
from tilegym.weights.norm import Norm
from tilegym.weights.projection import Projection

Rope = tuple[Tensor, Tensor]  # cos and sin, with a row for each token


@dataclass(frozen=True)
class Step:
    """What all mixers share during one pass."""

    batch: StepBatch
    memory: Memory
    ropes: list[Rope]
    lent: dict[int, Any] = field(default_factory=dict)  # by layer, keys and values that later layers attend to


class Mixer(Protocol):
    @property
    def layer(self) -> int:
        """The layer whose state it works on."""

    @property
    def out(self) -> Projection:
        """The projection that takes its result back to the residual stream."""

    def stores(self, dtype: torch.dtype) -> list[Store]: ...

    def __call__(self, x: Tensor, norm: Norm | None, step: Step) -> Tensor:
        """From the residual stream `[T,hidden]`, and the norm before the mixer, to what `out` takes."""


def joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
