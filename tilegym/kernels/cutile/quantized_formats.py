"""The tile loader of quantised weights: all that the kernels know about formats.

A tile of a weight is read in two parts, so that a kernel can ask for each as early as it likes: its codes, and the
scales and zeros of its blocks. Within a *run* of columns those do not change, so values come as `[rows, runs, run]`.

The GPU converts integers to floats slowly, so codes are put into a float's mantissa instead. `0x4300 | code` is the
bfloat16 `128 + code`, and subtracting `128 + zero` from that is exact. Four-bit codes go two at a time:

    a byte        . . . . . . h l
    * 0x1001      . . . h l . h l
    & 0x000F000F  . . . h . . . l
    | 0x43004300  4 3 0 h 4 3 0 l      two bfloat16s
"""

import math
from dataclasses import dataclass
from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym._quantized import QuantizedWeight
from tilegym.kernels.cutile.compiling import PackedVariant
from tilegym.kernels.cutile.launch import AnyLengthKernel, ChainKernel, as_argument
from tilegym.kernels.cutile.tile_math import ZERO, Tile, across, down
from tilegym.kernels.shared.operands import float8_problem

_NIBBLES = 0x000F000F  # one in each half of a word
_SIGNS = 0x80008000 - 2**32
_CODES_PER_ELEMENT = {"uint4": 8, "uint8": 4, "codebook4": 2, "mxfp4": 2}  # along a row

# For each piece of a tile, what is stored for its runs, `[rows, runs, 1]`: scales, packed zeros, and scales of scales.
Blocks = tuple[tuple[Tile, Tile, Tile], ...]


class PackedKernel(AnyLengthKernel):
    variant_type = PackedVariant


class PackedChainKernel(ChainKernel, PackedKernel):
    pass


@dataclass(frozen=True)
class Layout:
    """What a kernel is compiled for: a kind of weight, and a tile of it."""

    format: str
    block_rows: int
    block_columns: int
    nested_block: int
    row_step: int  # 2 where gate and up alternate
    rows: int
    columns: int
    run: int
    pieces: int  # the runs that are gathered one by one, or 1 if they come together
    code_rows: int  # the sides of a tile of codes
    code_columns: int
    feeds_product: bool = True


@dataclass(frozen=True)
class Packed:
    """A weight's arrays. `codes` has only the wanted rows; the others are whole, so they need `first_row`."""

    codes: Any
    scales: Any
    zeros: Any
    codebook: Any
    nested_codebook: Any
    nested_scales: Any
    nested_offset: Any
    first_row: Any


def layout_for(weight: QuantizedWeight, rows: int, columns: int, row_step: int = 1, longest_run: int = 0) -> Layout:
    """Without a `longest_run`, the tile is for `unpack`. There the compiler would spread a few runs' scales over their
    columns by way of shared memory, so each is gathered alone."""
    run = longest_run or columns
    if weight.block[1] < weight.in_features:
        run = math.gcd(weight.block[1], run)
    pieces = columns // run if columns <= 4 * run and not longest_run else 1
    nested_block = 0 if weight.nested is None else weight.nested.block
    codes = (rows // 8 if weight.format == "awq4" else rows, columns // _CODES_PER_ELEMENT.get(weight.format, 1))
    return Layout(weight.format, *weight.block, nested_block, row_step, rows, columns, run, pieces, *codes)


def as_packed(weight: QuantizedWeight, row_step: int = 1) -> tuple[Any, ...]:
    """With a `row_step`, it stands for its first row and every such one after."""
    start, stop = weight.first_row, weight.first_row + weight.out_features
    rows = slice(start // 8, -(-stop // 8)) if weight.format == "awq4" else slice(start, stop, row_step)
    codes = weight.codes[..., rows, :]
    if weight.format == "e4m3" and float8_problem(codes):
        codes = codes.view(torch.uint8)
    nested: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)
    if weight.nested is not None:
        nested = (weight.nested.codebook, weight.nested.scales, weight.nested.offset.view(1))
    return as_argument(Packed(codes, weight.scales, weight.zeros, weight.codebook, *nested, start))


def has_dense_rows(weight: QuantizedWeight) -> bool:
    return weight.format != "awq4" and weight.codes.stride(-1) == 1


def load_codes(weight: Packed, layout: Layout, at: tuple[Tile, ...], latency: int | None = None) -> Tile:
    """`at` is a tile's row and column, after an expert if there are any. By TMA, where the strides allow."""
    shape = (layout.code_rows, layout.code_columns)
    sides = shape if len(at) == 2 else (1, *shape)
    return ct.load(weight.codes, at, sides, padding_mode=ZERO, latency=latency).reshape(shape)


def gather_codes(weight: Packed, layout: Layout, at: tuple[Tile, ...]) -> Tile:
    """The same straight into registers. The tile may lie outside the weight."""
    return ct.gather(weight.codes, (*at[:-2], down(at[-2], layout.code_rows), across(at[-1], layout.code_columns)))


def gather_blocks(weight: Packed, layout: Layout, at: tuple[Tile, ...]) -> Blocks:
    rows, runs = _block_rows(weight, layout, at[-2]), layout.columns // layout.run // layout.pieces

    def gather(piece: int) -> tuple[Tile, Tile, Tile]:
        starts = at[-1] * layout.columns + layout.run * (piece + ct.arange(runs, dtype=ct.int32)[None, :, None])
        columns = _quotient(starts, layout.block_columns)
        scales, zeros, outer = ct.gather(weight.scales, (*at[:-2], rows, columns)), 0, 0
        if weight.zeros is not None:
            per_element = 1 if layout.format == "int8" else 4 if layout.format == "uint8" else 8
            zeros = ct.gather(weight.zeros, (*at[:-2], _quotient(rows, per_element), columns))
        if weight.nested_scales is not None:
            outer = ct.gather(
                weight.nested_scales, _quotient(rows * weight.scales.shape[1] + columns, layout.nested_block)
            )
        return scales, zeros, outer

    return tuple(gather(piece) for piece in ct.static_iter(range(layout.pieces)))


def unpack(weight: Packed, layout: Layout, row: Tile, codes: Tile, blocks: Blocks, dtype: Any) -> Tile:
    """The tile `[rows, columns]` of the weight, rounded once to `dtype`."""
    values = unscaled(weight, layout, row, codes, blocks, ct.float16 if dtype == ct.float16 else ct.bfloat16)
    scales = scales_of(weight, layout, blocks)
    is_exact = weight.scales.dtype == dtype or (layout.format == "mxfp4" and dtype == ct.bfloat16)
    wide = dtype if is_exact and values.dtype == dtype else ct.float32
    return (values.astype(wide) * scales.astype(wide)).astype(dtype).reshape((layout.rows, layout.columns))


def scales_of(weight: Packed, layout: Layout, blocks: Blocks) -> Tile:
    return _joined(layout, tuple(_scales(weight, layout, own[0], own[2]) for own in ct.static_iter(blocks)))


def _scales(weight: Packed, layout: Layout, scales: Tile, outer: Tile) -> Tile:
    if layout.format == "mxfp4":  # the byte is a bfloat16's exponent, but for 2 ** -127, which is subnormal
        return ct.bitcast(ct.maximum(scales.astype(ct.int32) << 7, 1 << 6).astype(ct.int16), ct.bfloat16)
    if weight.nested_scales is None:
        return scales
    inner = ct.gather(weight.nested_codebook, scales.astype(ct.int32), check_bounds=False)
    return inner * outer + ct.gather(weight.nested_offset, 0)


def unscaled(weight: Packed, layout: Layout, row: Tile, codes: Tile, blocks: Blocks, half: Any) -> Tile:
    """Each code's value less its zero, exactly: in the 16-bit dtype `half` where that is quick, or else in fp32."""
    name, width = layout.format, layout.run * layout.pieces
    shape = (layout.rows, layout.columns // width, width)
    if name == "e4m3":
        return _float8(codes).reshape(shape)
    if name == "codebook4":
        nibbles = _fields(codes.astype(ct.int32), 4 - 4 * ct.arange(2, dtype=ct.int32)) & 15
        if not layout.feeds_product:
            return ct.gather(weight.codebook, nibbles.reshape(shape), check_bounds=False)
        return _look_up(weight.codebook, nibbles).reshape(shape)
    if name == "mxfp4":
        return _float4(_spread(codes.astype(ct.int32)), half).reshape(shape)

    def zeros(least: int, dtype: Any) -> Tile:
        each = tuple((_zeros(weight, layout, row, own[1]) + least).astype(dtype) for own in ct.static_iter(blocks))
        return each[0] if weight.zeros is None else _joined(layout, each)

    if name == "int8" or name == "uint8":
        bits = codes.astype(ct.int32) + 0x4B000080 if name == "int8" else _bytes(codes) | 0x4B000000
        return ct.bitcast(bits, ct.float32).reshape(shape) - zeros(2**23, ct.float32)
    exponent, least = (0x6400, 1024) if half == ct.float16 else (0x4300, 128)
    if name == "uint4":
        values = _halves(_spread(_bytes(codes)) | (exponent * 0x10001), half)
    else:
        nibbles = (codes[:, None, :] >> _awq_shift(ct.arange(8, dtype=ct.int32))[None, :, None]) & 15
        values = ct.bitcast((nibbles | exponent).astype(ct.int16), half)
    return values.reshape(shape) - zeros(least, half)


def _joined(layout: Layout, pieces: tuple[Tile, ...]) -> Tile:
    """Each register holds a known column, so these choices cost nothing."""
    joined, columns = pieces[0], ct.arange(layout.columns, dtype=ct.int32)[None, None, :]
    for piece in ct.static_iter(range(1, layout.pieces)):
        joined = ct.where(columns >= piece * layout.run, pieces[piece], joined)
    return joined


def _block_rows(weight: Packed, layout: Layout, row: Tile) -> Tile:
    rows = row * layout.rows + ct.arange(layout.rows, dtype=ct.int32)[:, None, None]
    first = ct.assume_divisible_by(weight.first_row, 8) if layout.format == "awq4" else weight.first_row
    return _quotient(first + rows * layout.row_step, layout.block_rows)


def _quotient(index: Tile, divisor: int) -> Tile:
    """A shift lets the compiler see which neighbours are equal, or consecutive, and load them together."""
    if divisor & (divisor - 1):
        return index // divisor
    return index if divisor == 1 else index >> ct.static_eval(divisor.bit_length() - 1)


def _zeros(weight: Packed, layout: Layout, row: Tile, stored: Tile) -> Tile:
    """As int32, and for int8 with 128 added."""
    if weight.zeros is None:
        return ct.full((1, 1, 1), 8 if layout.format == "uint4" else 128, ct.int32)
    if layout.format == "int8":
        return stored.astype(ct.int32) + 128
    rows = _block_rows(weight, layout, row)
    if layout.format == "uint8":
        return (stored >> (8 * (rows & 3))) & 255
    return (stored >> (4 * (rows & 7) if layout.format == "uint4" else _awq_shift(rows))) & 15


def _awq_shift(rows: Tile) -> Tile:
    """Even rows fill a word's lower half, and odd ones its upper."""
    return 16 * (rows & 1) + 2 * (rows & 6)


def _fields(words: Tile, shifts: Tile) -> Tile:
    return words[:, :, None] >> shifts[None, None, :]


def _bytes(words: Tile) -> Tile:
    return _fields(words, 8 * ct.arange(4, dtype=ct.int32)) & 255


def _spread(byte: Tile) -> Tile:
    return (byte * 0x1001) & _NIBBLES


def _halves(words: Tile, half: Any) -> Tile:
    return ct.unpack_from_bytes(ct.pack_to_bytes(words), half)


def _look_up(codebook: ct.Array, codes: Tile) -> Tile:
    """Each bit of a code halves the candidates. The first choice is a multiply-add, which has other hardware than a
    select. A gather is faster, but tileiras fails on one that feeds a product."""
    entries = tuple(ct.bitcast(ct.gather(codebook, code), ct.int32) for code in ct.static_iter(range(16)))
    left = tuple(
        ct.wrapping_add(ct.wrapping_mul(codes & 1, ct.wrapping_sub(entries[i + 1], entries[i])), entries[i])
        for i in ct.static_iter(range(0, 16, 2))
    )
    for bit in ct.static_iter((2, 4, 8)):
        left = tuple(ct.where(codes & bit != 0, left[i + 1], left[i]) for i in ct.static_iter(range(0, len(left), 2)))
    return ct.bitcast(left[0], ct.float32)


def _float4(pairs: Tile, half: Any) -> Tile:
    """A small float is a wider one with the exponent's top bits clear, times a constant. That holds for subnormals."""
    shift, factor = (9, 2.0**14) if half == ct.float16 else (6, 2.0**126)
    return _halves(((pairs & 0x00070007) << shift) | ((pairs << 12) & _SIGNS), half) * factor


def _float8(codes: Tile) -> Tile:
    """Before Hopper there is no such type, and the codes come as bytes."""
    if codes.dtype != ct.uint8:
        return codes.astype(ct.float32)
    byte = codes.astype(ct.int32)
    values = ct.bitcast(((byte & 127) << 20) | ((byte >> 7) << 31), ct.float32) * 2.0**120
    return ct.where((byte & 127) == 127, math.nan, values)
