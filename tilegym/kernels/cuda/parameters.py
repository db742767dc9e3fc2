"""A kernel's arguments as the driver takes them: an array of pointers, each to one value."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from tilegym.kernels.cuda.tensor_maps import TensorMap, encode


class Parameters:
    """Packing them takes several times as long as a launch. So a plan keeps one, and changes only its addresses.

    An argument is a ctypes number, a `TensorMap`, a tensor or None; or a tuple for a struct of pointers and `i64`s.
    It holds no tensor.
    """

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.lock = threading.Lock()  # hold it from `point_at` until the launch has returned
        self._values = list(arguments)  # which keeps their memory alive
        self._places = (ctypes.c_void_p * len(arguments))()
        self._setters: list[Callable[[int], None]] = []  # for each tensor; it takes an address
        self.address = ctypes.addressof(self._places)
        for index, argument in enumerate(arguments):
            if isinstance(argument, TensorMap):
                x, rows = argument
                self._values[index], layout = None, (x.shape, x.stride(), rows)
                self._setters.append(functools.partial(_set_map, self._values, self._places, index, layout))
                continue
            if argument is None or isinstance(argument, (Tensor, tuple)):
                fields = list(_fields((argument,)))
                struct = self._values[index] = (ctypes.c_int64 * len(fields))()
                for place, field in enumerate(fields):
                    if isinstance(field, Tensor):
                        self._setters.append(functools.partial(struct.__setitem__, place))
                    else:
                        struct[place] = field or 0
            self._places[index] = ctypes.addressof(self._values[index])

    def point_at(self, tensors: Sequence[Tensor]) -> None:
        """They are the `tensors_of` these arguments, or of others with the same layouts."""
        for set_address, x in zip(self._setters, tensors, strict=True):
            set_address(x.data_ptr())


def tensors_of(arguments: Sequence[Any]) -> list[Tensor]:
    return [field for field in _fields(arguments) if isinstance(field, Tensor)]


def _fields(struct: Sequence[Any]) -> Iterator[Any]:
    for field in struct:
        if isinstance(field, tuple):
            yield from _fields(field)
        else:
            yield field


def _set_map(values: list[Any], places: Any, index: int, layout: tuple[Any, ...], address: int) -> None:
    values[index] = encoded = encode(address, *layout)
    places[index] = ctypes.addressof(encoded)
