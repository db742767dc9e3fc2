"""Low-rank adapters: LoRA and DoRA, for all of a step's tokens or for those that choose them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from tilegym import ops
from tilegym.weights.dense import Dense
from tilegym.weights.norm import Norm, as_keywords
from tilegym.weights.quantized import Quantized

Record = TypeVar("Record")

_UNPACKED_ELEMENTS = 2**26  # of a weight, at a time


class LowRank(NamedTuple):
    """It adds `scale * (x @ down.T @ up.T + bias)`, and is often kept in a wider dtype than the model's."""

    down: Tensor  # `[rank,K]`
    up: Tensor  # `[N,rank]`
    scale: float
    bias: Tensor | None = None
    gains: Tensor | None = None  # DoRA's `[N]`, which then multiply all but the layer's own bias
    number: int | None = None  # if only the tokens that choose this number take it
    choices: Tensor | None = None  # each token's, during a step
    dropout: float = 0.0  # of its input, in training

    def rows(self, rows: slice) -> "LowRank":
        """For some of the output features."""
        bias, gains = (None if x is None else x[rows] for x in (self.bias, self.gains))
        return self._replace(up=self.up[rows], bias=bias, gains=gains)


def shrink(x: Tensor, norm: Norm | None, adapters: Sequence[Sequence[LowRank]]) -> Tensor:
    """The first half of the adapters of each projection of x."""
    downs = [adapter.down for own in adapters for adapter in own]
    return ops.lora_shrink(x, downs, part_features=_part_features(*x.shape), **as_keywords(norm))


def _part_features(rows: int, features: int) -> int | None:
    """More parts give the shrink more blocks, and the expand more to add."""
    if rows == 1:
        return 4096
    if rows <= 64:
        return 2048 if features <= 4096 else 3072
    return 256 * -(-features // 2048) if rows <= 4096 else None


def expand(
    parts: Tensor, adapters: Sequence[Sequence[LowRank]], results: Sequence[Tensor], **ending: Any
) -> list[Tensor]:
    """The second half. Each result has its own `adapters`; `ending` has the last three options of `lora_expand`."""
    flat = [adapter for own in adapters for adapter in own]
    numbers = [adapter.number for adapter in flat if adapter.number is not None]
    return ops.lora_expand(
        parts,
        [adapter.up for adapter in flat],
        results,
        targets=[target for target, own in enumerate(adapters) for _ in own],
        scales=[adapter.scale for adapter in flat],
        up_biases=[adapter.bias for adapter in flat],
        gains=[adapter.gains for adapter in flat],
        numbers=numbers or None,
        choices=flat[0].choices if numbers else None,
        **ending,
    )


def dora_gains(weight: Dense | Quantized, adapter: LowRank, magnitudes: Tensor) -> Tensor:
    """The magnitudes over the norms of the adapted weight's rows. That weight is never made: the square is expanded."""
    down, up = adapter.down.float(), adapter.scale * adapter.up.float()
    ups = up.split(max(_UNPACKED_ELEMENTS // down.shape[1], 1))
    parts: Sequence[Dense | Quantized] = weight.split(list(map(len, ups)))
    squares = []
    for part, own in zip(parts, ups, strict=True):
        rows = part.dequantize()
        cross = (F.linear(rows, down.to(rows.dtype)) * own).sum(1)
        squares.append(torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32).square() + 2 * cross)
    return magnitudes * (torch.cat(squares) + (up @ (down @ down.T) * up).sum(1)).rsqrt()


def with_choices(record: Record, choices: Tensor | None) -> Record:
    """A copy of nested records, in which every adapter knows what each token has chosen."""
    value: Any = record
    if choices is None or not isinstance(value, tuple):
        return record
    if isinstance(value, LowRank):
        value = value._replace(choices=choices)
    else:
        value = getattr(type(value), "_make", tuple)(with_choices(each, choices) for each in value)
    return value
