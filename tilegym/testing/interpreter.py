"""Running Triton kernels on CPU tensors, in Triton's own interpreter, beside the compiler in one process.

The interpreter keeps bf16 as integers, and checks no address. So here it gets conversions and a matrix product that are
right for bf16, and an access outside the launch's tensors raises.
"""

import contextlib
import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from tilegym._layout import span_of
from tilegym.testing.tiles import EmulationError

_builder = interpreter.interpreter_builder
_USER_OF_THE_LANGUAGE = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
_one_at_a_time = threading.Lock()  # the interpreter's state is global


def interpret_launch(grid: tuple[int, ...], kernel: JITFunction, args: tuple[Any, ...], options: Any = None) -> None:
    """`kernel[grid](*args)` for CPU tensors."""
    with _one_at_a_time, np.errstate(all="ignore"), contextlib.ExitStack() as patches:
        patches.callback(interpreter._patch_lang(_USER_OF_THE_LANGUAGE).restore)
        for owner, name, replacement in _corrections(list(_extents(args))):
            patches.enter_context(mock.patch.object(owner, name, replacement))
        passed = [
            _unwrapped(x) if p.is_constexpr else _as_argument(x) for x, p in zip(args, kernel.params, strict=True)
        ]
        _builder.set_grid_dim(grid[0], 1, 1)
        for block in range(grid[0]):
            _builder.set_grid_idx(block, 0, 0)
            kernel(*passed)


def _corrections(extents: list[tuple[int, int]]) -> Iterator[tuple[Any, str, Any]]:
    def checked(access: Callable[..., Any], mask_at: int) -> Callable[..., Any]:
        def run(pointers: Any, *rest: Any, **options: Any) -> Any:
            # A broadcast scalar comparison is not bool, and a descriptor's mask in Triton 3.6 is a bare array.
            mask = interpreter.TensorHandle(np.asarray(rest[mask_at].data).astype(bool), tl.int1)
            used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
            if used.size and not any(start <= used.min() and used.max() < stop for start, stop in extents):
                raise EmulationError("an access lies outside the kernel's tensors")
            return access(pointers, *rest[:mask_at], mask, *rest[mask_at + 1 :], **options)

        return run

    cast, dot = _builder.cast_impl, _builder.create_dot

    def convert(source: Any, kind: Any) -> Any:
        if source.dtype.scalar == tl.bfloat16:
            source = interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if kind.scalar != tl.bfloat16:
            return cast(source, kind)
        rounded = torch.from_numpy(source.data.astype(np.float32)).bfloat16()
        return interpreter.TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def multiply(a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> Any:
        a, b = convert(a, tl.float32), convert(b, tl.float32)
        for operand in (a, b) if precision == ir.INPUT_PRECISION.TF32 else ():
            operand.data = (operand.data.view(np.int32) & -(2**13)).view(np.float32)
        return dot(a, b, total, precision, *rest)

    for kind in (JITFunction, interpreter.InterpretedFunction):  # under TRITON_INTERPRET, `tl.sum` is the second
        yield kind, "__call__", lambda function, *args, **options: _rewritten(function.fn)(*args, **options)
    yield tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item())  # Triton 3.6's fails under NumPy 2.4
    yield _builder, "options", dataclasses.replace(_builder.options, sanitize_overflow=False)  # it checks nothing here
    yield _builder, "cast_impl", convert
    yield _builder, "create_dot", multiply
    yield _builder, "create_masked_load", checked(_builder.create_masked_load, 0)
    yield _builder, "create_masked_store", checked(_builder.create_masked_store, 1)


@functools.cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()


def _unwrapped(value: Any) -> Any:
    """The interpreter computes with plain numbers, where the compiler has `tl.constexpr`. And it has no overlap."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    return dataclasses.replace(value, **{name: name != "starts_early" and x.value for name, x in vars(value).items()})


def _as_argument(value: Any) -> Any:
    if isinstance(value, tuple):
        items = map(_as_argument, value)
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, float):
        return tl.tensor(interpreter.TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return interpreter._implicit_cvt(value)


def _extents(value: Any) -> Iterator[tuple[int, int]]:
    if isinstance(value, tuple):
        for item in value:
            yield from _extents(item)
    elif isinstance(value, TensorDescriptor):
        yield from _extents(value.base)
    elif isinstance(value, torch.Tensor) and value.numel():
        yield value.data_ptr(), value.data_ptr() + span_of(value) * value.element_size()
