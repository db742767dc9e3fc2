"""A quantised weight as a checkpoint stores it. The record only points at the checkpoint's tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Format(NamedTuple):
    bits: int  # of a code
    storage: torch.dtype


FORMATS = {
    "uint4": Format(4, torch.int32),
    "uint8": Format(8, torch.int32),
    "awq4": Format(4, torch.int32),
    "int8": Format(8, torch.int8),
    "e4m3": Format(8, torch.float8_e4m3fn),
    "codebook4": Format(4, torch.uint8),
    "mxfp4": Format(4, torch.uint8),
}
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that holds each of a word's eight rows


class NestedScales(NamedTuple):
    """Double quantisation: the i-th of the flattened scales is `codebook[byte] * scales[i // block] + offset`."""

    codebook: Tensor  # fp32 `[256]`
    scales: Tensor  # fp32, 1-D
    offset: Tensor  # fp32, 0-D
    block: int


class QuantizedWeight(NamedTuple):
    """A matrix `[N,K]`, or `[E,N,K]` for experts: `weight[n,k] = (value of its code - zero) * scale`.

    Each `block` of rows by columns shares a scale and a zero. Tensors may have any strides.

    | format    | codes                           | a code's value    | zeros, with G blocks across           |
    |-----------|---------------------------------|-------------------|---------------------------------------|
    | uint4     | int32 `[N,K/8]`, lowest first   | 0 to 15           | int32 `[N/8,G]`; 8 if None            |
    | uint8     | int32 `[N,K/4]`, lowest first   | 0 to 255          | int32 `[N/4,G]`; 128 if None          |
    | awq4      | int32 `[N/8,K]`, in AWQ's order | 0 to 15           | int32 `[N/8,G]`, in AWQ's order       |
    | int8      | int8 `[N,K]`                    | itself            | int8 `[N,G]`; 0 if None               |
    | e4m3      | float8 `[N,K]`                  | itself            |                                       |
    | codebook4 | uint8 `[N,K/2]`, highest first  | `codebook[code]`  |                                       |
    | mxfp4     | uint8 `[N,K/2]`, lowest first   | float4 E2M1       |                                       |

    Scales are floats, except that mxfp4's are bytes that stand for `2 ** (byte - 127)`, and `nested` ones are bytes.
    """

    format: str
    codes: Tensor
    scales: Tensor  # `[ceil(N / block[0]), ceil(K / block[1])]`
    block: tuple[int, int]
    zeros: Tensor | None = None
    codebook: Tensor | None = None  # fp32 `[16]`
    nested: NestedScales | None = None
    rows: tuple[int, int] | None = None  # if it stands for only the rows from the first of these up to the second

    @property
    def first_row(self) -> int:
        return 0 if self.rows is None else self.rows[0]

    @property
    def stored_rows(self) -> int:
        return self.codes.shape[-2] * (8 if self.format == "awq4" else 1)

    @property
    def out_features(self) -> int:
        return self.stored_rows if self.rows is None else self.rows[1] - self.rows[0]

    @property
    def in_features(self) -> int:
        bits, storage = FORMATS[self.format]
        return self.codes.shape[-1] * (1 if self.format == "awq4" else 8 * storage.itemsize // bits)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-2], self.out_features, self.in_features)

    @property
    def kind(self) -> tuple[Any, ...]:
        """Equal for weights that one launch can multiply by."""
        nested_block = None if self.nested is None else self.nested.block
        return self.format, self.block, self.scales.dtype, self.zeros is None, nested_block

    def narrow_rows(self, start: int, stop: int) -> "QuantizedWeight":
        """Those of its rows, with no copy. They need not start where a block or a word does."""
        rows = (self.first_row + start, self.first_row + stop)
        return self._replace(rows=None if rows == (0, self.stored_rows) else rows)

    def narrow_experts(self, start: int, stop: int) -> "QuantizedWeight":
        zeros = None if self.zeros is None else self.zeros[start:stop]
        return self._replace(codes=self.codes[start:stop], scales=self.scales[start:stop], zeros=zeros)


def most_few_rows(weight: QuantizedWeight) -> int:
    """For each matrix. With more, the tile languages do better to unpack it once. A codebook costs them the most."""
    return 256 if weight.codebook is None else 128


def is_rounded_in_a_product(fp8_group: int, depth: int) -> bool:
    """Whether the kernels for one row can round x in such groups: lanes of a warp share a scale, or all threads do."""
    return fp8_group >= depth or fp8_group in (32, 64, 128)


# `torch.library` has no records. There a weight is a list of tensors, and all weights' other fields come last.
FLAT_SCHEMA = "str formats, SymInt[] sizes"
_SIZES = 5  # of a weight


def flatten(args: Sequence[Any]) -> tuple[Any, ...]:
    """An op's positional arguments, as `torch.library` takes them."""
    flat, formats = [], []
    sizes: list[int] = []
    for value in args:
        if isinstance(value, QuantizedWeight):
            *nested, nested_block = (None, None, None, 0) if value.nested is None else value.nested
            formats.append(value.format)
            sizes += [*value.block, nested_block, *((-1, -1) if value.rows is None else value.rows)]
            value = [value.codes, value.scales, value.zeros, value.codebook, *nested]
        flat.append(value)
    return (*flat, " ".join(formats), sizes)


def unflatten(flat: Sequence[Any]) -> tuple[Any, ...]:
    *args, formats, sizes = flat
    places = [place for place, value in enumerate(args) if isinstance(value, (list, tuple))]
    for number, (place, name) in enumerate(zip(places, formats.split(), strict=True)):
        codes, scales, zeros, codebook, *outer = args[place]
        block_rows, block_columns, nested_block, start, stop = sizes[number * _SIZES : (number + 1) * _SIZES]
        nested = None if outer[0] is None else NestedScales(outer[0], outer[1], outer[2], nested_block)
        rows = None if start < 0 else (start, stop)
        args[place] = QuantizedWeight(name, codes, scales, (block_rows, block_columns), zeros, codebook, nested, rows)
    return tuple(args)
