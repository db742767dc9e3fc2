"""Describing a tensor to Hopper's copy engine (TMA)."""

import ctypes
import functools
from ctypes import c_int, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from torch import Tensor

from tilegym.kernels.cuda.driver import checked
from tilegym.kernels.shared.operands import starts_aligned

ALIGNMENT = 16  # bytes, of all that the copy engine moves
_BOX_COLUMNS = 64  # a panel of `SharedTile` in wgmma.cuh
_MAP_BYTES = 128
_UINT16, _NOT_INTERLEAVED, _SWIZZLE_128_BYTES, _FETCH_128_BYTES, _PAD_WITH_ZEROS = 1, 0, 3, 2, 0  # as in cuda.h


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy if it starts off a boundary. That cannot be declined, because a trace knows no address."""
    return x if starts_aligned(x) else x.new_empty(x.shape).copy_(x)


def has_aligned_rows(x: Tensor, *, may_repeat: bool) -> bool:
    """Whether the last dim is dense, and the other strides are multiples of 16 bytes: 0 too, if rows may repeat."""
    (*strides, last), unit = x.stride(), ALIGNMENT // x.element_size()
    for size, stride in zip(x.shape, strides, strict=False):
        if size > 1 and (stride % unit or (stride == 0 and not may_repeat)):
            return False
    return last == 1


class TensorMap(NamedTuple):
    """A launch argument: a `[B,H,S,D]` tensor of 16-bit elements, to be moved in swizzled boxes of `rows` tokens."""

    tensor: Tensor
    rows: int


@functools.lru_cache(maxsize=1024)
def encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...], rows: int) -> Any:
    room = ctypes.create_string_buffer(2 * _MAP_BYTES)
    encoded = (ctypes.c_char * _MAP_BYTES).from_buffer(room, -ctypes.addressof(room) % _MAP_BYTES)
    # The driver wants the dims from the innermost out, and checks even the stride of one that has a single entry.
    sizes = (c_uint64 * 4)(*reversed(shape))
    steps = (c_uint64 * 3)(*(2 * strides[dim] if shape[dim] > 1 else ALIGNMENT for dim in (2, 1, 0)))
    box, every_element = (c_uint32 * 4)(_BOX_COLUMNS, rows, 1, 1), (c_uint32 * 4)(1, 1, 1, 1)
    modes = (_NOT_INTERLEAVED, _SWIZZLE_128_BYTES, _FETCH_128_BYTES, _PAD_WITH_ZEROS)
    if status := _encoder()(encoded, _UINT16, 4, address, sizes, steps, box, every_element, *modes):
        raise RuntimeError(f"the CUDA driver has no tensor map for shape {shape}, strides {strides}: error {status}")
    return encoded


@functools.cache
def _encoder() -> Any:
    """Called through ctypes: older releases of cuda-bindings do not align the map, as the driver requires."""
    from cuda.bindings import driver

    signature = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_uint32, *[c_void_p] * 5, *[c_int] * 4)
    return signature(int(checked(driver.cuGetProcAddress(b"cuTensorMapEncodeTiled", 12000, 0))))
