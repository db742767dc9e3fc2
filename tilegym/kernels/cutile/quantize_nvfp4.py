"""Quantising to NVFP4: 4-bit floats, with an 8-bit float as the scale of each 16.

The scales are stored in the tiles that Blackwell's tensor cores read, of 128 rows by 64 columns, so a block takes one
such tile. Both formats are made from fp32's bits by integer operations, as older GPUs have neither.

That leaves the kernel nearly bound by its count of instructions. So it reads a group as two halves of 16 bytes, which
gives both to one thread, and no maximum or word has to be put together across threads.
"""

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym._layout import NVFP4_GROUP, NVFP4_TILE, empty_nvfp4
from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import quantize as configs
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.tile_math import Tile
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.constants import E2M1_MAX, E4M3_MAX, E4M3_NAN, FLOAT32_MAX, TIE_LIFT

_ROWS, _COLUMNS = NVFP4_TILE
_GROUPS = _COLUMNS // NVFP4_GROUP
_WHOLE = 1.5 * 2**23  # a sum with this has 1 as its last place
_WHOLE_BITS = 0x4B400000


def to_e4m3(x: Tile) -> tuple[Tile, Tile]:
    """The nearest float8 to `x >= 0`, in fp32 and as bits. Ties go to even, and `x` saturates.

    Beside a power of two whose last place is worth one step of float8, fp32's own addition rounds `x` to whole steps,
    and leaves their count in the sum's low bits.
    """
    x, lowest = ct.minimum(x, E4M3_MAX), (127 - 6) << 23  # below 2^-6 the steps get no smaller
    exponent = ct.maximum(ct.bitcast(x, ct.int32) & 0x7F800000, lowest)
    anchor = ct.bitcast(exponent + (20 << 23), ct.float32)
    total = x + anchor
    return total - anchor, (ct.bitcast(total, ct.int32) & 0xFF) + ((exponent - lowest) >> 20)


def _to_e2m1(x: Tile) -> Tile:
    """The bits of the nearest of 0, 0.5, 1, 1.5, 2, 3, 4 and 6 to `x >= 0`. Ties go to even, and `x` saturates.

    The bits count steps of 1/2, then of 1, then of 2: the least of three lines, rounded. The multiply-add units find
    those at twice the rate of comparisons, which would leave this kernel behind memory.
    """
    lifted = ct.minimum(x, E2M1_MAX) + TIE_LIFT

    def steps(size: float, offset: int) -> Tile:
        return ct.bitcast(lifted * (1 / size) + (_WHOLE + offset - TIE_LIFT / size), ct.int32)

    return ct.minimum(ct.minimum(steps(0.5, 0), steps(1.0, 2)), steps(2.0, 4)) - _WHOLE_BITS


def _pack(values: Tile, factor: Tile) -> Tile:
    """The codes of each row's eight values, in the low half of an int64."""
    wide, shifts = values.astype(ct.float32), 4 * ct.arange(8, dtype=ct.int32)
    sizes = ct.sum(_to_e2m1(ct.abs(wide) * factor[:, None]) << shifts, 1)
    signs = ct.sum((ct.bitcast(wide, ct.int32) >> (28 - shifts)) & (8 << shifts), 1)
    return (sizes | signs).astype(ct.int64) & ct.int64(0xFFFFFFFF)


@Kernel
def nvfp4_tiles(
    first_block: int, tile: ct.Constant[RowTile], x: ct.Array, words: ct.Array, scales: ct.Array, s_enc: float
) -> None:
    """A word is the codes of one group."""
    index, place = first_block + ct.bid(0), ct.arange(_ROWS * _GROUPS, dtype=ct.int32)
    down, across = divmod(index, ct.num_tiles(x, 1, NVFP4_TILE))
    row, group = divmod(place, _GROUPS)
    rows, groups = ct.int64(down) * _ROWS + row, ct.int64(across) * _GROUPS + group
    columns = groups[:, None] * NVFP4_GROUP + ct.arange(8, dtype=ct.int32)
    low, high = ct.gather(x, (rows[:, None], columns)), ct.gather(x, (rows[:, None], columns + 8))
    pairs = ct.maximum(ct.abs(low), ct.abs(high), propagate_nan=True)
    largest = ct.max(pairs, 1, propagate_nan=True).astype(ct.float32)
    scale, scale_bits = to_e4m3(largest / E2M1_MAX * s_enc)
    is_finite = largest <= FLOAT32_MAX

    factor = ct.where(is_finite & (scale > 0), s_enc / scale, 0.0)
    ct.scatter(words, (rows, groups), _pack(low, factor) | (_pack(high, factor) << 32))
    at = (row % 32 * (_ROWS // 32) + row // 32) * _GROUPS + group  # rows that are 32 apart lie side by side
    ct.scatter(scales, (index, at), ct.where(is_finite, scale_bits, E4M3_NAN).astype(scales.dtype))


@BACKEND.implements("nvfp4_quantize")
def nvfp4_quantize(x: Tensor, s_enc: float) -> tuple[Tensor, Tensor]:
    packed, scales = empty_nvfp4(x)
    if x.numel():
        tiles = scales.view(-1, _ROWS * _GROUPS)
        nvfp4_tiles.launch(tiles.shape[0], configs.nvfp4(gpu_of(x)), x, packed.view(torch.int64), tiles, s_enc)
    return packed, scales
