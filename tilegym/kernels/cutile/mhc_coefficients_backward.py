"""The gradients of mHC's coefficients. The time is that of reading the input and writing its gradient.

`mhc_scaling_gradients` goes back through the sigmoids, the alphas and the RMS, on rows of a few columns. It leaves the
product's gradient, and for each token the multiple of x that reaches x through the RMS.

In `mhc_projection_gradients` a block owns some features and walks down its share of the tokens. Each tile of x gives
that tile of x's gradient, and adds to the block's part of w's.
"""

from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym._layout import empty_if
from tilegym.configs.cutile import GemmTile, RowTile
from tilegym.configs.cutile import mhc as configs
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.mhc_coefficients import alpha_by_column
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.sums import launch_sum
from tilegym.kernels.cutile.tile_math import (
    ZERO,
    Tile,
    across,
    divide,
    dot,
    load_column,
    load_rows,
    load_vector,
    store_rows,
)
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.operands import cdiv, suits_tma, uses_tf32, with_dense_rows


@Kernel
def mhc_scaling_gradients(
    first_block: int,
    tile: ct.Constant[RowTile],
    grad: ct.Array,
    grad_rms: ct.Array,
    rms: ct.Array,
    normed: ct.Array,
    alphas: tuple[Any, ...],
    bias: ct.Array,
    grad_product: ct.Array | None,
    multiples: ct.Array | None,
    alpha_parts: tuple[Any, ...],
    bias_parts: ct.Array | None,
    streams: int,
    depth: float,
) -> None:
    """Each block writes a row of the parts. `grad_product` and `multiples` are whole tiles, with zeros for padding."""
    row = first_block + ct.bid(0)
    divisor = load_column(rms, (row,), tile.rows)
    inverse = ct.where(divisor == 0, 0.0, divide(1.0, divisor))
    sections = ct.arange(4, dtype=ct.int32)[:, None]
    along, grad_alphas = ct.zeros((tile.rows, 1), ct.float32), ct.zeros((4, 1), ct.float32)
    for column in range(ct.cdiv(ct.int32(bias.shape[0]), tile.columns)):
        columns, values = across(column, tile.columns), load_rows(normed, (row, column), tile)
        section = ct.minimum(columns // streams, 2)
        alpha = alpha_by_column(alphas, True, section == 0, section < 2)
        small = ct.exp(-ct.abs(alpha * values + load_vector(bias, column, tile.columns)))
        slope = ct.where(section < 2, (1 + section).astype(ct.float32) * divide(small, (1 + small) * (1 + small)), 1.0)
        grad_logits = load_rows(grad, (row, column), tile) * slope
        along += ct.sum(grad_logits * alpha * values, 1, keepdims=True)
        by_column = ct.sum(grad_logits * values, 0, keepdims=True)
        grad_alphas += ct.sum(ct.where(section == sections, by_column, 0.0), 1, keepdims=True)
        if grad_product is not None:
            store_rows(grad_product, (row, column), grad_logits * alpha * inverse)
        if bias_parts is not None:
            store_rows(bias_parts, (row, column), ct.sum(grad_logits, 0, keepdims=True))
    if multiples is not None:
        store_rows(multiples, (row, 0), (load_column(grad_rms, (row,), tile.rows) - along * inverse) * inverse / depth)
    for own in ct.static_iter(range(3)):
        if alpha_parts[own] is not None:
            store_rows(alpha_parts[own], (row, 0), ct.extract(grad_alphas, (own, 0), (1, 1)))


@Kernel
def mhc_projection_gradients(
    first_block: int,
    tile: ct.Constant[GemmTile],
    x: ct.Array,
    w: ct.Array,
    grad_product: ct.Array,
    multiples: ct.Array | None,
    grad_x: ct.Array | None,
    w_parts: ct.Array | None,
    splits: int,
    column_tiles: ct.Constant[int],
    tf32: ct.Constant[bool],
) -> None:
    """A tile is `m` tokens by `k` features. With several tiles of coefficients, a launch makes one of the gradients."""
    rest, feature = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(x.shape[1]), tile.k))
    column, split = divmod(rest, splits)
    dtype, rows = grad_product.dtype, ct.cdiv(ct.int32(x.shape[0]), tile.m)

    def weights(at: Tile) -> Tile:
        return ct.load(w, (feature, at), (tile.k, tile.n), padding_mode=ZERO).astype(dtype).transpose()

    def gradients(row: Tile, at: Tile) -> Tile:
        return ct.load(grad_product, (row, at), (tile.m, tile.n), padding_mode=ZERO, latency=tile.latency)

    own, grad_w = weights(column), ct.zeros((tile.k, tile.n), ct.float32)
    for row in range(split * rows // splits, (split + 1) * rows // splits):
        inputs = ct.load(x, (row, feature), (tile.m, tile.k), padding_mode=ZERO, latency=tile.latency)
        grads = gradients(row, column)
        if w_parts is not None:
            grad_w = dot(inputs.astype(dtype).transpose(), grads, grad_w, tf32)
        if grad_x is not None:
            multiple = ct.load(multiples, (row,), (tile.m,), padding_mode=ZERO, latency=tile.latency)[:, None]
            total = dot(grads, own, ct.zeros((tile.m, tile.k), ct.float32), tf32)
            if column_tiles > 1:
                for later in range(1, column_tiles):
                    total = dot(gradients(row, later), weights(later), total, tf32)
            ct.store(grad_x, (row, feature), (total + multiple * inputs.astype(ct.float32)).astype(grad_x.dtype))
    if w_parts is not None:
        store_rows(w_parts, (split, feature, column), grad_w)


def _project_back(x: Tensor, w: Tensor, grad_product: Tensor, multiples: Any, grad_x: Any, grad_w: Any) -> None:
    (tokens, depth), width, gpu = x.shape, w.shape[1], gpu_of(x)
    tile = configs.mhc_gemm_backward(gpu, width, grad_product.element_size(), suits_tma(x))
    features, columns = cdiv(depth, tile.k), cdiv(width, tile.n)
    splits = max(1, min(tile.resident_blocks(gpu) // features, cdiv(tokens, tile.m), configs.MAX_SPLITS))
    parts = None if grad_w is None else x.new_empty((configs.MAX_SPLITS, depth, width), dtype=torch.float32)
    tf32 = uses_tf32(x) or uses_tf32(w) or x.dtype == w.dtype == torch.float16  # which has TF32's bits

    def launch(blocks: int, *outs: Tensor | None) -> None:
        mhc_projection_gradients.launch(blocks, tile, x, w, grad_product, *outs, splits, columns, tf32)

    if columns == 1:
        launch(features * splits, multiples, grad_x, parts)
    if columns > 1 and grad_x is not None:
        launch(features * splits, multiples, grad_x, None)
    if columns > 1 and parts is not None:
        launch(features * splits * columns, None, None, parts)
    if parts is not None:
        launch_sum(parts[:splits].flatten(1), grad_w.view(1, -1), configs.PART_ADDER)


@BACKEND.implements_training_op
def mhc_coefficients_backward(
    wanted: list[bool], grad: Tensor, grad_rms: Tensor, rms: Tensor, normed: Tensor, x: Any, w: Tensor, *scaling: Any
) -> tuple[Tensor | None, ...]:
    (tokens, width), (*alphas, bias, n) = normed.shape, scaling
    grad_x, grad_w, *sums = results = tuple(map(empty_if, wanted, (x, w, *alphas, bias)))
    if tokens == 0:
        return tuple(None if each is None else each.zero_() for each in results)
    tile = configs.mhc_scaling_backward(width)
    blocks, grad_product, multiples = cdiv(tokens, tile.rows), None, None
    if x is not None:  # fp16's range would not hold a gradient over the RMS
        dtype = x.dtype if x.dtype == w.dtype == torch.bfloat16 else torch.float32
        grad_product = x.new_empty((blocks * tile.rows, cdiv(width, tile.columns) * tile.columns), dtype=dtype)
        multiples = None if grad_x is None else rms.new_empty((blocks * tile.rows,))
    # Spare rows, so that their number costs no compile.
    parts = [None if each is None else rms.new_empty((cdiv(blocks, 16) * 16, each.shape[0])) for each in sums]
    outs = (grad_product, None if multiples is None else multiples[:, None], tuple(parts[:3]), parts[3])
    mhc_scaling_gradients.launch(
        blocks, tile, with_dense_rows(grad), grad_rms, rms, normed, tuple(alphas), bias, *outs, n, float(w.shape[0])
    )
    for own, out in zip(parts, sums, strict=True):
        if own is not None and out is not None:
            launch_sum(own[:blocks], out[None])
    if grad_product is not None:
        _project_back(x, w, grad_product, multiples, grad_x, grad_w)
    return results
