"""Low-rank adapters. In decoding their weights are a hundredth of a layer's, so the time is that of the launches.

All the adapters of one input share two, of which only the second has to wait for the base products:

    x [M,K] --+-- shrink: x @ downs.T, a part for each run of K --> parts [S,M,ranks] --.
              '-- the base products, in any format ------------> results [M,N] --- expand: adds the parts, multiplies
                                                                                   by ups, and ends the layer

A shrink has few results and long sums. For few rows a block takes only some of the ranks and multiplies element by
element, which spreads it over the GPU where a tensor core's tile would be the whole result.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym.configs.cutile import GemmTile, RowTile
from tilegym.configs.cutile import lora as configs
from tilegym.kernels.cutile.launch import AnyLengthChainKernel, as_argument
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.rms_norm import normalize
from tilegym.kernels.cutile.tile_math import (
    ZERO,
    Tile,
    across,
    activate,
    await_inputs,
    dot,
    down,
    load_rows,
    load_vector,
    store_rows,
)
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.gemm import Norm
from tilegym.kernels.shared.operands import cdiv, uses_tf32

Vector = tuple[Tile, ...]  # a row of a matrix, in tiles
Downs = tuple[tuple[Any, int], ...]  # each with its first column in the parts


@AnyLengthChainKernel
def lora_shrink_few_rows(
    first_block: int,
    tile: ct.Constant[GemmTile],
    x: ct.Array,
    downs: tuple[tuple[Any, ...], ...],
    parts: ct.Array,
    norm: tuple[Any, ...] | None,
    features: ct.Constant[int],
    part_features: ct.Constant[int],
) -> None:
    row, part, weight, index, first_column = _find_work(first_block + ct.bid(0), tile, downs, parts)
    # In fours, a thread gets the same features from fp32 and from 16 bits. Otherwise they meet in shared memory.
    fours = down(0, tile.k // 4) * 4 + across(0, 4)

    def fetch(array: ct.Array, at: tuple[Tile, ...], start: Tile, length: int) -> Vector:
        return tuple(
            ct.gather(array, (*at, start + step + fours), mask=step + fours < length)
            for step in ct.static_iter(range(0, length, tile.k))
        )

    def fetch_each(array: ct.Array, number: Tile, count: int, start: Tile, length: int) -> tuple[Vector, ...]:
        return tuple(fetch(array, (number * count + each,), start, length) for each in ct.static_iter(range(count)))

    start = part * part_features
    weights = fetch_each(weight, index, tile.n, start, part_features)
    if norm is not None:
        gains = fetch(Norm(*norm).weight, (), start, part_features)
        weights = tuple(_scaled(own, gains, Norm(*norm).offset) for own in ct.static_iter(weights))
    await_inputs(tile)
    inputs = fetch_each(x, row, tile.m, start, part_features)
    terms = tuple(
        _terms(inputs[each // tile.n], weights[each % tile.n]) for each in ct.static_iter(range(tile.m * tile.n))
    )
    sums = ct.sum(_stacked(terms), 1).reshape((tile.m, tile.n))
    if norm is not None:
        whole = inputs if part_features == features else fetch_each(x, row, tile.m, 0, features)
        squares = ct.sum(_stacked(tuple(_terms(own, own) for own in ct.static_iter(whole))), 1, keepdims=True)
        sums *= ct.rsqrt(squares * (1 / features) + Norm(*norm).eps)
    ranks = across(index, tile.n)
    ct.scatter(parts, (part, down(row, tile.m), first_column + ranks), sums, mask=ranks < weight.shape[0])


def _scaled(weights: Vector, gains: Vector, offset: Tile) -> Vector:
    return tuple(weights[i] * (gains[i].astype(ct.float32) + offset) for i in ct.static_iter(range(len(gains))))


def _terms(left: Vector, right: Vector) -> Tile:
    """Of their dot product, as a row with one for each thread."""
    terms = 0.0
    for step in ct.static_iter(range(len(left))):
        terms += left[step].astype(ct.float32) * right[step].astype(ct.float32)
    return ct.sum(terms, 1)[None, :]


def _stacked(rows: tuple[Tile, ...]) -> Tile:
    half = len(rows) // 2
    return ct.cat((_stacked(rows[:half]), _stacked(rows[half:])), 0) if half else rows[0]


@AnyLengthChainKernel
def lora_shrink_tiles(
    first_block: int,
    tile: ct.Constant[GemmTile],
    x: ct.Array,
    downs: tuple[tuple[Any, ...], ...],
    parts: ct.Array,
    steps: int,
    tf32: ct.Constant[bool],
) -> None:
    """A part is `steps` tiles deep."""
    row, part, weight, index, first_column = _find_work(first_block + ct.bid(0), tile, downs, parts)
    await_inputs(tile)
    sums = ct.zeros((tile.m, tile.n), ct.float32)
    for step in range(part * steps, ct.minimum((part + 1) * steps, ct.num_tiles(x, 1, (tile.m, tile.k)))):
        inputs = ct.load(x, (row, step), (tile.m, tile.k), padding_mode=ZERO, latency=tile.latency)
        weights = ct.load(weight, (index, step), (tile.n, tile.k), padding_mode=ZERO, latency=tile.latency)
        # The tensor cores round their sums towards zero, which over a long one would show in fp32.
        sums += _multiply_mixed(inputs, weights.transpose(), tf32)
    ranks = across(index, tile.n)
    ct.scatter(parts, (part, down(row, tile.m), first_column + ranks), sums, mask=ranks < weight.shape[0])


def _multiply_mixed(inputs: Tile, weights: Tile, tf32: bool) -> Tile:
    """Weights that the tensor cores would round go in as pieces, each of which has what the ones before left out."""
    sums = ct.zeros((inputs.shape[0], weights.shape[1]), ct.float32)
    if inputs.dtype == ct.float32:
        return dot(inputs, weights.astype(ct.float32), sums, tf32)
    if inputs.dtype == weights.dtype:
        return ct.mma(inputs, weights, sums)
    narrow, pieces = (ct.bfloat16, 3) if inputs.dtype == ct.bfloat16 else (ct.tfloat32, 2)
    rest = weights.astype(ct.float32)
    for _ in ct.static_iter(range(pieces)):
        piece = rest.astype(narrow)
        sums = ct.mma(inputs.astype(narrow), piece, sums)
        rest -= piece.astype(ct.float32)
    return sums


def _find_work(block: Tile, tile: GemmTile, downs: Downs, parts: ct.Array) -> tuple[Any, ...]:
    """A block's tile of rows and its part; its matrix, its tile of that one's ranks, and that one's first column."""
    weight, first_column = downs[0]
    count = ct.int32(ct.num_tiles(weight, 0, (tile.n, tile.k)))
    for later, _ in ct.static_iter(downs[1:]):
        count += ct.int32(ct.num_tiles(later, 0, (tile.n, tile.k)))
    rest, index = divmod(block, count)  # blocks that read the same x are neighbours
    row, part = divmod(rest, ct.int32(parts.shape[0]))
    for later, its_column in ct.static_iter(downs[1:]):
        if index >= ct.num_tiles(weight, 0, (tile.n, tile.k)):
            index -= ct.int32(ct.num_tiles(weight, 0, (tile.n, tile.k)))
            weight, first_column = later, its_column
    return row, part, weight, index, first_column


@dataclass(frozen=True)
class Adapter:
    up: Any
    parts: Any  # its own columns of them
    scale: float
    bias: Any
    gains: Any
    number: int


@AnyLengthChainKernel
def lora_expand_tiles(
    first_block: int,
    tile: ct.Constant[GemmTile],
    parts: ct.Array,
    choices: ct.Array | None,
    outputs: tuple[tuple[Any, ...], ...],
    residual: ct.Array | None,
    steps: ct.Constant[int],
    activation: ct.Constant[str | None],
    tf32: ct.Constant[bool],
) -> None:
    """An output is its array and then its one or two layers. A layer is a result, a bias and then its adapters.

    The blocks of each output follow those of the one before. The highest rank is `steps` tiles deep.
    """
    block = first_block + ct.bid(0)
    for output in ct.static_iter(outputs):
        out = output[0]
        columns = ct.int32(ct.num_tiles(out, 1, (tile.m, tile.n)))
        blocks = ct.int32(ct.num_tiles(out, 0, (tile.m, tile.n))) * columns
        if (block >= 0) & (block < blocks):
            at = divmod(block, columns)
            constants = tuple(_fetch_constants(layer, at[1], tile) for layer in ct.static_iter(output[1:]))
            await_inputs(tile)
            result = _adapt(output[1], constants[0], at, tile, choices, steps, tf32)
            if activation is not None:
                result = activate(result, activation)
                result *= _adapt(output[2], constants[1], at, tile, choices, steps, tf32)
            if residual is not None:
                result += load_rows(residual, at, RowTile(tile.m, tile.n))
            store_rows(out, at, result)
        block -= blocks


def _fetch_constants(layer: tuple[Any, ...], column: Tile, tile: GemmTile) -> tuple[Any, ...]:
    """The layer's bias, and the first weights of its first adapter."""
    bias = 0.0 if layer[1] is None else load_vector(layer[1], column, tile.n)
    return bias, _fetch_up(Adapter(*layer[2]), column, 0, tile) if len(layer) > 2 else None


def _fetch_up(adapter: Adapter, column: Tile, step: Tile, tile: GemmTile) -> Tile:
    return load_rows(adapter.up, (column, step), RowTile(tile.n, tile.k))


def _adapt(
    layer: tuple[Any, ...],
    constants: tuple[Any, ...],
    at: tuple[Tile, Tile],
    tile: GemmTile,
    choices: ct.Array | None,
    steps: int,
    tf32: bool,
) -> Tile:
    rows, result = down(at[0], tile.m), load_rows(layer[0], at, RowTile(tile.m, tile.n))

    def multiply(adapter: Adapter, step: Tile, weights: Tile, sums: Tile) -> Tile:
        ranks = ct.broadcast_to(across(step, tile.k), weights.shape) if tile.m == 1 else across(step, tile.k)
        shrunk = ct.gather(adapter.parts, (0, rows, ranks))
        for part in ct.static_iter(range(1, tile.splits)):
            shrunk += ct.gather(adapter.parts, (part, rows, ranks))
        if tile.m == 1:
            return sums + ct.sum(weights * shrunk, 1)[None, :]
        return dot(shrunk, weights.transpose(), sums, tf32)

    for index in ct.static_iter(range(2, len(layer))):
        adapter = Adapter(*layer[index])
        weights = constants[1] if index == 2 else _fetch_up(adapter, at[1], 0, tile)
        update = multiply(adapter, 0, weights, ct.zeros((tile.m, tile.n), ct.float32))
        if steps > 1:
            for step in range(1, ct.int32(ct.num_tiles(adapter.up, 1, (tile.n, tile.k)))):
                update = multiply(adapter, step, _fetch_up(adapter, at[1], step, tile), update)
        if adapter.bias is not None:
            update += load_vector(adapter.bias, at[1], tile.n)
        adapted = result + adapter.scale * update
        if adapter.gains is not None:
            adapted *= load_vector(adapter.gains, at[1], tile.n)
        result = adapted if choices is None else ct.where(ct.gather(choices, rows) == adapter.number, adapted, result)
    return result + constants[0]


def _first_columns(ranks: list[int]) -> list[int]:
    return list(itertools.accumulate(ranks[:-1], initial=0))


@BACKEND.implements("lora_shrink")
def lora_shrink(
    x: Tensor, downs: list[Tensor], *, part_features: int | None, norm_weight: Tensor | None, eps: float, offset: float
) -> Tensor:
    (rows, features), ranks, gpu = x.shape, [weight.shape[0] for weight in downs], gpu_of(x)
    part_features = min(part_features or features, features)
    parts = x.new_empty((cdiv(features, part_features), rows, sum(ranks)), dtype=torch.float32)
    if not parts.numel():
        return parts
    if configs.has_few_rows(rows, sum(ranks), part_features):
        kernel, tile = lora_shrink_few_rows, configs.few_rows_shrink(gpu, rows, sum(ranks), part_features)
        rest: tuple[Any, ...] = (None if norm_weight is None else (norm_weight, eps, offset), features, part_features)
    else:
        kernel, tile = lora_shrink_tiles, configs.shrink(gpu, max(ranks))
        rest = (cdiv(part_features, tile.k), uses_tf32(x))
        if norm_weight is not None:
            x, raw = x.new_empty(x.shape), x
            normalize(features, (raw, None, x, None), norm_weight, None, eps, offset)
    groups: dict[Any, list[tuple[Tensor, int]]] = {}  # a kernel can only choose between arrays of one type
    for weight, column in zip(downs, _first_columns(ranks), strict=True):
        groups.setdefault((weight.dtype, kernel.layout_of(weight)), []).append((weight, column))
    for group in groups.values():
        blocks = cdiv(rows, tile.m) * parts.shape[0] * sum(cdiv(weight.shape[0], tile.n) for weight, _ in group)
        kernel.launch(blocks, tile, x, tuple(group), parts, *rest)
    return parts


@BACKEND.implements("lora_expand")
def lora_expand(
    parts: Tensor,
    ups: list[Tensor],
    results: list[Tensor],
    *,
    targets: list[int],
    scales: list[float],
    up_biases: list[Tensor | None],
    gains: list[Tensor | None],
    numbers: list[int],
    choices: Tensor | None,
    biases: list[Tensor | None],
    activation: str | None,
    residual: Tensor | None,
) -> list[Tensor]:
    rows, ranks = parts.shape[1], [up.shape[1] for up in ups]
    layers: list[tuple[Any, ...]] = list(zip(results, biases, strict=True))
    adapters = map(Adapter, ups, parts.split(ranks, 2), scales, up_biases, gains, numbers)
    for target, adapter in zip(targets, adapters, strict=True):
        layers[target] += (as_argument(adapter),)
    groups = [(layer,) for layer in layers] if activation is None else [tuple(layers)]
    outs = [group[0][0].new_empty(group[0][0].shape) for group in groups]
    tile = configs.expand(gpu_of(parts), rows, max(ranks), parts.shape[0])
    outputs = tuple((out, *group) for out, group in zip(outs, groups, strict=True) if out.numel())
    blocks = cdiv(rows, tile.m) * sum(cdiv(out.shape[1], tile.n) for out in outs)
    tf32 = results[0].dtype != torch.float32 or uses_tf32(results[0])  # it rounds no more than 16 bits will
    options = (residual, cdiv(max(ranks), tile.k), activation, tf32)
    lora_expand_tiles.launch(blocks, tile, parts, choices, outputs, *options)
    return outs
