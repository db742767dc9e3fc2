from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Case:
    """A call `ops.<op>(*make(), **options)`. `make` draws new random inputs, on torch's default device."""

    op: str
    label: str
    make: Callable[[], tuple[Any, ...]]
    elements: int  # each input read once, and each output written once
    flops: int = 0  # of matrix products
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.op}/{self.label}"

    @property
    def bytes(self) -> int:
        return self.elements * DTYPE.itemsize


def normal(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=DTYPE).normal_(std=std)
