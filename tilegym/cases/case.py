import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tilegym import ops
from tilegym.backend import Explanation, explain

DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Case:
    """A call `call(*make())` of an op. `make` draws new random inputs, on torch's default device."""

    op: str
    label: str
    make: Callable[[], tuple[Any, ...]]
    elements: int  # each input read once, and each output written once
    flops: int = 0  # of matrix products
    options: Mapping[str, Any] = field(default_factory=dict)
    keywords: tuple[str, ...] = ()  # for the last of the inputs
    trained: tuple[int, ...] = ()  # the inputs that get gradients; with any, the case is a forward and a backward pass
    results: int = 1
    lists: int = 0  # if any, the op takes the inputs as that many lists of equal length
    on_triton: bool = True  # whether that backend serves it too
    measures_memory: bool = False  # then no contender may work in place, as copies of the inputs would count
    is_checked_by_row: bool = False  # of the batch, where the reference would not fit otherwise

    def in_training(self, *inputs: int, traffic: float, **changes: Any) -> "Case":
        """`traffic` is the least that both passes move, over what the forward pass does."""
        elements, flops = round(self.elements * traffic), 3 * self.flops
        return replace(self, label=f"{self.label}-train", elements=elements, flops=flops, trained=inputs, **changes)

    def in_dtype(self, dtype: torch.dtype) -> "Case":
        def make() -> tuple[Any, ...]:
            return tuple(x.to(dtype) if torch.is_tensor(x) and x.dtype == DTYPE else x for x in self.make())

        return replace(self, make=make)

    def call(self, *inputs: Any, backend: str | None = None) -> Any:
        return self._pass_to(getattr(ops, self.op), inputs, backend)

    def explain(self, *inputs: Any) -> Explanation:
        return self._pass_to(functools.partial(explain, self.op), inputs, "auto")

    def _pass_to(self, function: Callable[..., Any], inputs: tuple[Any, ...], backend: str | None) -> Any:
        if self.lists:
            length = len(inputs) // self.lists
            inputs = tuple(list(inputs[start : start + length]) for start in range(0, len(inputs), length))
        count = len(inputs) - len(self.keywords)
        named = dict(zip(self.keywords, inputs[count:], strict=True))
        return function(*inputs[:count], **named, **self.options, backend=backend)

    @property
    def name(self) -> str:
        return f"{self.op}/{self.label}"

    @property
    def bytes(self) -> int:
        return self.elements * DTYPE.itemsize


def normal(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=DTYPE).normal_(std=std)
