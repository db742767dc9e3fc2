"""mHC's coefficients: a product with a few columns, over the input's RMS. The time is that of reading the input.

A block streams a tile of rows once, and takes both their product and their sum of squares from it. Where that leaves
multiprocessors idle, blocks also split the depth, and a second kernel adds their parts in a fixed order.
"""

from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs.cutile import GemmTile, RowTile
from tilegym.configs.cutile import mhc as configs
from tilegym.configs.cutile.mhc import MAX_SPLITS
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.tile_math import ZERO, Tile, dot, load_vector, store_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.operands import cdiv, suits_tma, uses_tf32

_MIN_STEPS_PER_SPLIT = 4


@Kernel
def mhc_project(
    first_block: int,
    tile: ct.Constant[GemmTile],
    x: ct.Array,
    w: ct.Array,
    parts: ct.Array | None,
    part_squares: ct.Array | None,
    ending: tuple[Any, ...],
    splits: int,
    learned: ct.Constant[bool],
    tf32: ct.Constant[bool],
) -> None:
    rest, column = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(w.shape[1]), tile.n))
    row, split = divmod(rest, splits)
    steps = ct.cdiv(ct.int32(x.shape[1]), tile.k)
    product = ct.zeros((tile.m, tile.n), ct.float32)
    each_square = ct.zeros((tile.m, tile.k), ct.float32)  # a sum in the loop would bring shuffles and barriers
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        inputs = ct.load(x, (row, step), (tile.m, tile.k), padding_mode=ZERO, latency=tile.latency)
        weights = ct.load(w, (step, column), (tile.k, tile.n), padding_mode=ZERO, latency=tile.latency)
        if x.dtype != w.dtype:
            product = dot(inputs.astype(ct.float32), weights.astype(ct.float32), product, tf32)
        else:
            product = dot(inputs, weights, product, tf32)
        wide = inputs.astype(ct.float32)
        each_square += wide * wide
    squares = ct.sum(each_square, 1, keepdims=True)
    if parts is None:
        _finish(product, squares, row, column, learned, *ending)
    else:
        store_rows(parts, (split, row, column), product)
        store_rows(part_squares, (split, row, column), squares)  # later columns are out of bounds


@Kernel
def mhc_add_parts(
    first_block: int,
    tile: ct.Constant[RowTile],
    parts: ct.Array,
    part_squares: ct.Array,
    ending: tuple[Any, ...],
    splits: int,
    learned: ct.Constant[bool],
) -> None:
    row, column = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(parts.shape[2]), tile.columns))
    split = ct.arange(MAX_SPLITS, dtype=ct.int32)[:, None, None]
    rows = row * tile.rows + ct.arange(tile.rows, dtype=ct.int32)[None, :, None]
    columns = column * tile.columns + ct.arange(tile.columns, dtype=ct.int32)[None, None, :]
    product = ct.sum(ct.gather(parts, (split, rows, columns), mask=split < splits), 0)
    squares = ct.sum(ct.gather(part_squares, (split, rows, 0), mask=split < splits), 0)
    _finish(product, squares, row, column, learned, *ending)


def alpha_by_column(alphas: tuple[Any, ...], learned: bool, is_pre: Tile, is_gate: Tile) -> Tile:
    def alpha(section: int) -> Tile:
        return ct.gather(alphas[section], 0).astype(ct.float32) if learned else ct.float32(alphas[section])

    return ct.where(is_pre, alpha(0), ct.where(is_gate, alpha(1), alpha(2)))


def _finish(
    product: Tile,
    squares: Tile,
    row: Tile,
    column: Tile,
    learned: bool,
    bias: ct.Array,
    out: ct.Array,
    out_rms: ct.Array,
    streams: Tile,
    depth: Tile,
    alphas: tuple[Any, ...],
    normed: ct.Array | None,
) -> None:
    width = product.shape[1]
    columns = column * width + ct.arange(width, dtype=ct.int32)[None, :]
    is_pre, is_gate = columns < streams, columns < 2 * streams
    rms = ct.sqrt(squares / depth)
    scale = alpha_by_column(alphas, learned, is_pre, is_gate)
    logits = scale * product / ct.where(rms == 0, 1.0, rms) + load_vector(bias, column, width)
    store_rows(out, (row, column), ct.where(is_gate, ct.where(is_pre, 1.0, 2.0) / (1 + ct.exp(-logits)), logits))
    store_rows(out_rms, (row, column), rms)  # later columns are out of bounds
    if normed is not None:  # for the backward pass
        store_rows(normed, (row, column), product / ct.where(rms == 0, 1.0, rms))


def _launch(
    x: Tensor, w: Tensor, n: int, alphas: tuple[Any, ...], bias: Tensor, normed: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The alphas are all floats, or all tensors."""
    (tokens, depth), width, gpu = x.shape, w.shape[1], gpu_of(x)
    out, rms = bias.new_empty((tokens, width)), x.new_empty((tokens, 1), dtype=torch.float32)
    if tokens == 0:
        return out, rms
    tile = configs.mhc_gemm(gpu, width, x.element_size() if x.dtype == w.dtype else 4, suits_tma(x, w))
    rows, columns = cdiv(tokens, tile.m), cdiv(width, tile.n)
    ending = (bias, out, rms, n, float(depth), alphas, normed)
    learned, tf32 = isinstance(alphas[0], Tensor), uses_tf32(x) or uses_tf32(w)
    splits = min(gpu.multiprocessors // (rows * columns), depth // (_MIN_STEPS_PER_SPLIT * tile.k), MAX_SPLITS)
    if splits < 2:
        mhc_project.launch(rows * columns, tile, x, w, None, None, ending, 1, learned, tf32)
        return out, rms
    # Whole tiles, so that the strides, which a compile specialises on, do not follow the length.
    parts = [rms.new_empty((MAX_SPLITS, rows * tile.m, size)) for size in (columns * tile.n, 1)]
    mhc_project.launch(rows * columns * splits, tile, x, w, *parts, ending, splits, learned, tf32)
    adder = RowTile(128 // tile.n, tile.n)
    mhc_add_parts.launch(cdiv(tokens, adder.rows) * columns, adder, *parts, ending, splits, learned)
    return out, rms


@BACKEND.implements("mhc_gemm_rms_scale")
def mhc_gemm_rms_scale(
    x: Tensor, w: Tensor, n: int, alpha_pre: Any, alpha_post: Any, alpha_res: Any, bias: Tensor
) -> tuple[Tensor, Tensor]:
    return _launch(x, w, n, (alpha_pre, alpha_post, alpha_res), bias, None)


@BACKEND.implements_training_op
def mhc_coefficients_forward(x: Tensor, w: Tensor, *scaling: Any) -> tuple[Tensor, Tensor, Tensor]:
    (*alphas, bias, n), normed = scaling, x.new_empty((x.shape[0], w.shape[1]), dtype=torch.float32)
    return *_launch(x, w, n, tuple(alphas), bias, normed), normed
