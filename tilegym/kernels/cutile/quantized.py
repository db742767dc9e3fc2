"""Quantised weights: unpacking one whole, and the choice among the kernels that multiply by one.

All of them are written over the tile loader in `quantized_formats.py`.
"""

import dataclasses
from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym._quantized import QuantizedWeight
from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import quantized as configs
from tilegym.kernels.cutile.quantized_few_rows import launch_few_rows
from tilegym.kernels.cutile.quantized_formats import (
    Layout,
    Packed,
    PackedKernel,
    as_packed,
    gather_blocks,
    has_dense_rows,
    layout_for,
    load_codes,
    unpack,
)
from tilegym.kernels.cutile.quantized_inputs import round_rows
from tilegym.kernels.cutile.quantized_moe import launch_experts
from tilegym.kernels.cutile.quantized_one_row import launch_gemv
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.rms_norm import normalize
from tilegym.kernels.cutile.tile_math import store_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.gemm import Norm, Product
from tilegym.kernels.shared.operands import cdiv
from tilegym.kernels.shared.quantized import Experts, Launchers, register


@PackedKernel
def dequantize_tiles(
    first_block: int, tile: ct.Constant[RowTile], out: ct.Array, layout: ct.Constant[Layout], fields: tuple[Any, ...]
) -> None:
    weight = Packed(*fields)
    rest, column = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(out.shape[-1]), tile.columns))
    at = (rest, column) if out.ndim == 2 else (*divmod(rest, ct.cdiv(ct.int32(out.shape[1]), tile.rows)), column)
    codes, blocks = load_codes(weight, layout, at), gather_blocks(weight, layout, at)
    store_rows(out, at, unpack(weight, layout, at[-2], codes, blocks, out.dtype))


def _dequantize(weight: QuantizedWeight, out: Tensor) -> None:
    tile, (n, k) = configs.dequantize(gpu_of(out), *configs.traits(weight, out.element_size())), out.shape[-2:]
    blocks = out.numel() // (n * k) * cdiv(n, tile.rows) * cdiv(k, tile.columns)
    layout = dataclasses.replace(layout_for(weight, tile.rows, tile.columns), feeds_product=False)
    dequantize_tiles.launch(blocks, tile, out, layout, as_packed(weight))


def _project(
    x: Tensor, norm: Norm | None, fp8_group: int | None, products: list[Product], activation: str | None
) -> None:
    if fp8_group is not None:
        x, norm = round_rows(x, norm, fp8_group), None
    if x.shape[0] == 1 and has_dense_rows(products[0].weight):
        launch_gemv(x, norm, products, activation)
        return
    if norm is not None:
        normed = x.new_empty(x.shape)
        normalize(x.shape[1], (x, None, normed, None), norm.weight, None, norm.eps, norm.offset)
        x = normed
    launch_few_rows(x, products, activation)


def _declines(x: Tensor | torch.dtype, *weights: QuantizedWeight) -> str | None:
    if any(weight.format == "awq4" and weight.first_row % 8 for weight in weights):
        return "awq4 rows have to start a word"
    return None


def _declines_experts(experts: Experts, choices: int) -> str | None:
    shares_words = experts.gate.interleaved or experts.w2.in_features % 8
    return "gate and up share awq4 words" if experts.w1.format == "awq4" and shares_words else None


_LAUNCHERS = Launchers(_dequantize, _project, launch_experts, most_rows=256, declines_experts=_declines_experts)
register(BACKEND, _LAUNCHERS, _declines)
