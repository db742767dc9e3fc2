"""Which quantised weights the CUDA kernels read, and how one is described to them: see `quantized_weight.cuh`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegym._layout import span_of
from tilegym._quantized import FORMATS, QuantizedWeight
from tilegym.kernels.cuda.launch import ELEMENTS
from tilegym.kernels.cuda.tensor_maps import aligned, has_aligned_rows
from tilegym.kernels.shared.operands import starts_aligned

_PIECE_BITS = 128
_ALL = 2**30  # the rows or pieces that share a scale, if all do
_SCALES = ELEMENTS | {torch.uint8: "ue8m0"}


def problem_with(weight: QuantizedWeight) -> str | None:
    depth, piece = weight.in_features, codes_in_a_piece(weight)
    if weight.format == "awq4":
        return "it reads along a weight's rows, and AWQ packs across them"
    if depth % piece or (weight.block[1] % piece and weight.block[1] < depth):
        return f"it takes a K and a block width that are multiples of {piece}"
    if weight.codes.itemsize == 1 and not has_dense_rows(weight):
        return "it takes bytes in dense rows whose strides are multiples of 16"
    if weight.nested is not None and not weight.scales.is_contiguous():
        return "it takes nested scales that are contiguous"
    if weight.scales.dtype not in _SCALES:
        return f"it takes no scales of {weight.scales.dtype}"
    small = [weight.scales] if weight.zeros is None else [weight.scales, weight.zeros]
    if max(*map(span_of, small), weight.stored_rows, *(4 * stride for stride in weight.codes.stride()[-2:])) >= _ALL:
        return "it counts rows and scales in int32"
    return None


def codes_in_a_piece(weight: QuantizedWeight) -> int:
    return _PIECE_BITS // FORMATS[weight.format].bits


def has_dense_rows(weight: QuantizedWeight) -> bool:
    return has_aligned_rows(weight.codes, may_repeat=True)


def is_read_in_place(weight: QuantizedWeight) -> bool:
    """Whether `as_struct` copies none of it."""
    tables = (weight.codebook, *(weight.nested or ())[:3])
    is_aligned = starts_aligned(weight.codes) or not has_dense_rows(weight)
    return is_aligned and all(table is None or table.is_contiguous() for table in tables)


def as_macros(weights: Sequence[QuantizedWeight]) -> dict[str, Any]:
    """For weights of one kind and depth."""
    first = weights[0]
    return {
        "FORMAT": f"{first.format}_codes",
        "SCALE": _SCALES[first.scales.dtype],
        "BLOCK_ROWS": first.block[0] if any(weight.scales.shape[-2] > 1 for weight in weights) else _ALL,
        "GROUP": first.block[1] // codes_in_a_piece(first) if first.block[1] < first.in_features else _ALL,
        "HAS_ZEROS": int(first.zeros is not None),
        "WHOLE_WORDS": int(all(_is_whole_words(x) for weight in weights for x in (weight.scales, weight.zeros))),
        "NESTED": int(first.nested is not None),
        "NESTED_BLOCK": _ALL if first.nested is None else first.nested.block,
    }


def as_struct(weight: QuantizedWeight, first_row: int = 0, row_step: int = 1) -> tuple[Any, ...]:
    """For every `row_step`-th row from `first_row` on."""
    codes, nested = aligned(weight.codes) if has_dense_rows(weight) else weight.codes, weight.nested
    tables = (weight.codebook, *((None, None, None) if nested is None else nested[:3]))
    return (
        codes,
        tuple(stride * codes.itemsize for stride in _strides(codes)),
        weight.scales,
        _strides(weight.scales),
        weight.zeros,
        _strides(weight.zeros),
        tuple(None if table is None else table.contiguous() for table in tables),
        (weight.first_row + first_row, row_step),
    )


def _is_whole_words(x: Tensor | None) -> bool:
    return x is None or (starts_aligned(x) and span_of(x) * x.itemsize % 4 == 0)


def _strides(x: Tensor | None) -> tuple[int, ...]:
    """Between experts, rows and columns."""
    return (0, 0, 0) if x is None else (0, *x.stride())[-3:]
