"""The thin products of training LoRA. They are bound by memory on many rows, and by their launches on few.

    narrow     wide [M,K] @ matrix.T  ->  thin [M,rank]      a block owns some rows, and walks along K
    widen      thin @ matrix.T        ->  wide [M,N]         a block makes one tile, and may add base products
    gradients  wide.T @ thin          ->  matrix [N,rank]    a block owns some columns, and walks down M

So a launch takes a list of such *jobs*, each with the number of its first block, and casts and scales as it goes.

"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import cuda.tile as ct
from torch import Tensor

from tilegym._layout import thin_width
from tilegym.configs.cutile import GemmTile
from tilegym.configs.cutile import lora as configs
from tilegym.configs.cutile.lora import WidenTile
from tilegym.kernels.cutile.quantized_formats import PackedKernel
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.tile_math import ZERO, Tile, dot, load_vector, store_rows
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.operands import cdiv, uses_tf32

Jobs = tuple[tuple[Any, ...], ...]


def _find_job(block: Tile, jobs: Jobs) -> tuple[Any, ...]:
    """The block's number within its job, and then that job's arguments."""
    job = jobs[0]
    for later in ct.static_iter(jobs[1:]):
        if block >= later[0]:
            job = later
    return block - job[0], *job[1:]


def _masked(values: Tile, mask: ct.Array | None, at: tuple[Tile, Tile], latency: int | None) -> Tile:
    if mask is None:
        return values
    is_kept = ct.load(mask, at, values.shape, padding_mode=ZERO, latency=latency) != 0
    return ct.where(is_kept, values, ct.zeros(values.shape, values.dtype))


def _load_thin(thin: ct.Array, at: tuple[Tile, ...], shape: tuple[int, int], latency: int | None) -> Tile:
    return ct.load(thin, at, (1, *shape), padding_mode=ZERO, latency=latency).reshape(shape)


@PackedKernel
def lora_narrow_tiles(
    first_block: int, tile: ct.Constant[GemmTile], thin: ct.Array, jobs: Jobs, tf32: ct.Constant[bool]
) -> None:
    """`tile.n` counts ranks."""
    block, wide, mask, matrix, scale, adapter = _find_job(first_block + ct.bid(0), jobs)
    row, ranks = divmod(block, ct.cdiv(ct.int32(matrix.shape[0]), tile.n))
    sums = ct.zeros((tile.m, tile.n), ct.float32)
    for step in range(ct.cdiv(ct.int32(wide.shape[1]), tile.k)):
        inputs = ct.load(wide, (row, step), (tile.m, tile.k), padding_mode=ZERO, latency=tile.latency)
        weights = ct.load(matrix, (ranks, step), (tile.n, tile.k), padding_mode=ZERO, latency=tile.latency)
        sums = dot(_masked(inputs, mask, (row, step), tile.latency), weights.astype(wide.dtype).transpose(), sums, tf32)
    store_rows(thin, (adapter, row, ranks), sums * scale)


@PackedKernel
def lora_widen_tiles(
    first_block: int, tile: ct.Constant[WidenTile], thin: ct.Array, jobs: Jobs, tf32: ct.Constant[bool]
) -> None:
    """A result is the sum of its thin `terms`, and of any base `products`."""
    block, out, bias, terms, products = _find_job(first_block + ct.bid(0), jobs)
    row, column = divmod(block, ct.cdiv(ct.int32(out.shape[1]), tile.n))
    total = _widened(thin, terms[0], (row, column), tile, tf32)
    for term in ct.static_iter(terms[1:]):
        total += _widened(thin, term, (row, column), tile, tf32)
    for x, weight in ct.static_iter(products):
        for step in range(ct.cdiv(ct.int32(x.shape[1]), tile.k)):
            inputs = ct.load(x, (row, step), (tile.m, tile.k), padding_mode=ZERO, latency=tile.latency)
            weights = ct.load(weight, (column, step), (tile.n, tile.k), padding_mode=ZERO, latency=tile.latency)
            total = dot(inputs, weights.transpose(), total, tf32)
    if bias is not None:
        total += load_vector(bias, column, tile.n)
    ct.store(out, (row, column), total.astype(out.dtype))


def _widened(thin: ct.Array, term: tuple[Any, ...], at: tuple[Tile, Tile], tile: WidenTile, tf32: bool) -> Tile:
    adapter, mask, matrix = term

    def add_ranks(step: Tile, sums: Tile) -> Tile:
        weights = ct.load(matrix, (at[1], step), (tile.n, tile.ranks), padding_mode=ZERO, latency=1)
        inputs = _load_thin(thin, (adapter, at[0], step), (tile.m, tile.ranks), 1)
        return dot(inputs, weights.astype(thin.dtype).transpose(), sums, tf32)

    sums, step = add_ranks(0, ct.zeros((tile.m, tile.n), ct.float32)), 1
    if tile.has_more_ranks:
        while step * tile.ranks < matrix.shape[1]:  # a `for` would take shared memory to load ahead
            sums, step = add_ranks(step, sums), step + 1
    return _masked(sums, mask, at, 1)


@PackedKernel
def lora_gradient_tiles(
    first_block: int,
    tile: ct.Constant[GemmTile],
    like: ct.Array,
    jobs: Jobs,
    outs: tuple[Any, ...],
    tf32: ct.Constant[bool],
) -> None:
    """`tile.n` counts ranks. The results differ in layout, so they are no part of a job. `like` gives the device."""
    block, wide, mask, thin, adapter = _find_job(first_block + ct.bid(0), jobs)
    ranks, column = divmod(block, ct.cdiv(ct.int32(wide.shape[1]), tile.m))
    sums = ct.zeros((tile.m, tile.n), ct.float32)
    for step in range(ct.cdiv(ct.int32(wide.shape[0]), tile.k)):
        inputs = ct.load(wide, (step, column), (tile.k, tile.m), padding_mode=ZERO, latency=tile.latency)
        factors = _load_thin(thin, (adapter, step, ranks), (tile.k, tile.n), tile.latency)
        sums = dot(_masked(inputs, mask, (step, column), tile.latency).transpose(), factors, sums, tf32)
    for index in ct.static_iter(range(len(jobs))):
        if first_block + ct.bid(0) - block == jobs[index][0]:
            store_rows(outs[index], (column, ranks), sums)


class _Job(NamedTuple):
    blocks: int
    arguments: tuple[Any, ...]
    out: Tensor | None = None


def _launches(jobs: Iterable[_Job]) -> Iterable[tuple[int, Jobs, tuple[Any, ...]]]:
    """The blocks, jobs and results of each launch. A kernel can only choose between arrays of one type."""
    alike: dict[Any, list[_Job]] = {}
    for job in jobs:
        alike.setdefault(_type_of(job.arguments), []).append(job)
    for group in alike.values():
        blocks, numbered = 0, []
        for job in group:
            numbered.append((blocks, *job.arguments))
            blocks += job.blocks
        yield blocks, tuple(numbered), tuple(job.out for job in group)


def _type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_type_of, value))
    return (value.dtype, PackedKernel.layout_of(value)) if isinstance(value, Tensor) else type(value)


@BACKEND.implements_training_op
def lora_narrow(wides: list[Tensor], masks: list[Tensor | None], matrices: list[Tensor], scales: list[float]) -> Tensor:
    rows = len(wides[0])
    thin = wides[0].new_empty((len(wides), rows, thin_width(matrices)))
    tile = configs.narrow(gpu_of(thin), thin.shape[2], thin.itemsize)
    jobs = (
        _Job(cdiv(rows, tile.m) * cdiv(len(matrix), tile.n), (wide, mask, matrix, scale, adapter))
        for adapter, (wide, mask, matrix, scale) in enumerate(zip(wides, masks, matrices, scales, strict=True))
    )
    for blocks, numbered, _ in _launches(jobs):
        lora_narrow_tiles.launch(blocks, tile, thin, numbered, uses_tf32(thin))
    return thin


@BACKEND.implements_training_op
def lora_widen(
    thin: Tensor,
    masks: list[Tensor | None],
    matrices: list[Tensor],
    biases: list[Tensor | None],
    rows: list[int],
    inputs: list[Tensor],
    weights: list[Tensor],
) -> list[Tensor]:
    outs = [thin.new_empty((*rows, len(matrix))) for matrix in matrices[: len(biases)]]
    terms = [(adapter, *term) for adapter, term in enumerate(zip(masks, matrices, strict=True))]
    products = list(zip(inputs, weights, strict=True))
    columns = sum(len(matrix) for matrix in matrices[: len(outs)])
    sizes = thin.shape[2], thin.itemsize, thin.shape[1] * columns, len(products) // len(outs)
    tile = configs.widen(gpu_of(thin), *sizes, any(mask is not None for mask in masks))
    jobs = []
    for index, (out, bias) in enumerate(zip(outs, biases, strict=True)):
        own = slice(None) if len(outs) == 1 else slice(index, index + 1)
        blocks = cdiv(thin.shape[1], tile.m) * cdiv(out.shape[-1], tile.n)
        jobs.append(_Job(blocks, (out.flatten(0, -2), bias, tuple(terms[own]), tuple(products[own]))))
    for blocks, numbered, _ in _launches(jobs):
        lora_widen_tiles.launch(blocks, tile, thin, numbered, uses_tf32(thin))
    return outs


@BACKEND.implements_training_op
def lora_matrix_gradients(
    x: Tensor | None,
    masks: list[Tensor | None],
    shrunk: Tensor,
    grads: list[Tensor],
    grad_shrunk: Tensor,
    matrices: list[Tensor],
    wanted: list[bool],
) -> list[Tensor | None]:
    found = [matrix.new_empty(matrix.shape) if wants else None for matrix, wants in zip(matrices, wanted, strict=True)]
    tile, jobs = configs.matrix_gradients(gpu_of(shrunk), shrunk.shape[2], shrunk.itemsize), []

    def add_job(out: Tensor, *arguments: Any) -> None:
        jobs.append(_Job(cdiv(out.shape[0], tile.m) * cdiv(out.shape[1], tile.n), arguments, out))

    for adapter, (grad_down, grad_up) in enumerate(zip(found[::2], found[1::2], strict=True)):
        if grad_down is not None:
            add_job(grad_down.T, x, masks[adapter], grad_shrunk, adapter)
        if grad_up is not None:
            add_job(grad_up, grads[adapter], None, shrunk, adapter)
    for blocks, numbered, outs in _launches(jobs):
        lora_gradient_tiles.launch(blocks, tile, shrunk, numbered, outs, uses_tf32(shrunk))
    return found
