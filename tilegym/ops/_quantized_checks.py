"""Checking that a `QuantizedWeight`'s fields fit its format, and each other."""

import math
from typing import Any

import torch
from torch import Tensor

from tilegym._quantized import FORMATS, NestedScales, QuantizedWeight
from tilegym.ops._checks import FLOATS, check_choice, check_int, check_shape, check_tensor, format_shape

_BYTES = frozenset((torch.uint8,))
_ZEROS_PER_ELEMENT = {"uint4": 8, "uint8": 4, "awq4": 8, "int8": 1}


def check_weight(name: str, weight: QuantizedWeight, beside: Tensor | None, *shape: int | str) -> None:
    """`weight` stands for a tensor of this shape, where a str names a size that is free. With none, any will do."""
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"{name}: expected a QuantizedWeight, got {type(weight).__name__}")
    check_choice(f"{name}.format", weight.format, tuple(FORMATS))
    codes, storage = weight.codes, FORMATS[weight.format].storage
    if not (weight.format == "e4m3" and isinstance(codes, Tensor) and codes.dtype == torch.float64):
        check_tensor(f"{name}.codes", codes, frozenset((storage,)), beside=beside)
    if codes.ndim not in (2, 3):
        raise ValueError(f"{name}.codes: expected 2 dimensions, or 3 for experts, got {codes.ndim}")
    _check_pair(f"{name}.block", weight.block, 1)
    if weight.rows is not None:
        _check_pair(f"{name}.rows", weight.rows, 0)
        check_int(f"{name}.rows[1]", weight.rows[1], weight.rows[0], weight.stored_rows)
    actual = weight.shape
    matches = len(actual) == len(shape)
    for size, wanted in zip(actual, shape):  # noqa: B905 (ranks may differ)
        matches = matches and (isinstance(wanted, str) or size == wanted)
    if shape and not matches:
        raise ValueError(f"{name}: expected a weight of shape {format_shape(shape)}, got {format_shape(actual)}")
    _check_scales_and_zeros(name, weight)
    if weight.format == "codebook4":
        _check_floats(f"{name}.codebook", weight.codebook, codes, 16)
    else:
        _check_absent(f"{name}.codebook", weight.codebook, weight.format)


def _check_scales_and_zeros(name: str, weight: QuantizedWeight) -> None:
    codes, stack = weight.codes, weight.codes.shape[:-2]
    down, across = -(-weight.stored_rows // weight.block[0]), -(-weight.in_features // weight.block[1])
    are_bytes = weight.format == "mxfp4" or weight.nested is not None
    check_tensor(f"{name}.scales", weight.scales, _BYTES if are_bytes else FLOATS, beside=codes)
    check_shape(f"{name}.scales", weight.scales, *stack, down, across)
    if weight.format not in _ZEROS_PER_ELEMENT:
        _check_absent(f"{name}.zeros", weight.zeros, weight.format)
    elif weight.zeros is not None or weight.format == "awq4":
        zeros: Any = weight.zeros
        check_tensor(f"{name}.zeros", zeros, frozenset((codes.dtype,)), beside=codes)
        check_shape(f"{name}.zeros", zeros, *stack, -(-down // _ZEROS_PER_ELEMENT[weight.format]), across)
    if weight.format == "mxfp4" or stack:
        _check_absent(f"{name}.nested", weight.nested, "a stack of experts" if stack else "mxfp4")
    elif weight.nested is not None:
        _check_nested(f"{name}.nested", weight.nested, weight.scales)


def _check_nested(name: str, nested: NestedScales, scales: Tensor) -> None:
    if not isinstance(nested, NestedScales):
        raise TypeError(f"{name}: expected NestedScales or None, got {type(nested).__name__}")
    check_int(f"{name}.block", nested.block, 1)
    _check_floats(f"{name}.codebook", nested.codebook, scales, 256)
    _check_floats(f"{name}.scales", nested.scales, scales, -(-math.prod(scales.shape) // nested.block))
    _check_floats(f"{name}.offset", nested.offset, scales)


def _check_floats(name: str, value: Any, beside: Tensor, *shape: int) -> None:
    """float64 can stand in for fp32, as it can for float8."""
    check_tensor(name, value, frozenset((torch.float32, torch.float64)), beside=beside)
    check_shape(name, value, *shape)


def _check_pair(name: str, pair: Any, minimum: int) -> None:
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise TypeError(f"{name}: expected a tuple of two ints, got {pair!r}")
    for place in (0, 1):
        check_int(f"{name}[{place}]", pair[place], minimum)


def _check_absent(name: str, value: object, holder: str) -> None:
    if value is not None:
        raise ValueError(f"{name}: expected None, as {holder} has none")
