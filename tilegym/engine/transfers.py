"""Sending numbers between the host and the device, without waiting for the steps that are queued there."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def pinned_for(device: torch.device, values: Sequence[int] | Tensor) -> Tensor:
    """From ordinary memory, a copy to a GPU may wait for it."""
    on_host = torch.as_tensor(values, device="cpu")
    return on_host.pin_memory() if device.type == "cuda" else on_host


def to_device(values: Sequence[int] | Tensor, device: torch.device) -> Tensor:
    return pinned_for(device, values).to(device, non_blocking=True)


class Inbox:
    """For int64s on their way to the host, one delivery at a time.

    A kernel writes them straight into pinned memory. A copy would hold the stream up for about 10 µs, as it is handed
    to the copy engine and back.
    """

    def __init__(self, shape: tuple[int, ...], device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._arrival = None if self._stream is None else torch.cuda.Event()
        self._numbers = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=self._stream is not None)
        self._on_device = None if self._stream is None else _seen_from(device, self._numbers)

    def send(self, numbers: Tensor) -> None:
        if self._on_device is None:
            self._numbers.copy_(numbers, non_blocking=True)
        else:
            torch.bitwise_or(numbers, numbers, out=self._on_device)  # `copy_` would launch no kernel
        if self._arrival is not None:
            self._arrival.record(self._stream)

    def receive(self) -> list[Any]:
        """It waits for all that was queued before `send`, and for nothing later."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._numbers.tolist()


def _seen_from(device: torch.device, pinned: Tensor) -> Tensor | None:
    """The same memory as a tensor of that GPU's, unless PyTorch takes it for another's."""
    # After one copy, PyTorch reuses the memory only when the stream has done all that was queued before it was freed.
    pinned.copy_(torch.zeros_like(pinned, device=device), non_blocking=True)
    interface = {"shape": tuple(pinned.shape), "typestr": "<i8", "data": (pinned.data_ptr(), False), "version": 2}
    try:
        seen = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    except (RuntimeError, ValueError):
        return None
    return seen if seen.data_ptr() == pinned.data_ptr() else None
