"""A quantised weight as a checkpoint stores it. The record only points at the checkpoint's tensors."""

from typing import NamedTuple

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
        per_element = 1 if self.format == "awq4" else 8 * self.codes.itemsize // FORMATS[self.format].bits
        return self.codes.shape[-1] * per_element

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-2], self.out_features, self.in_features)
