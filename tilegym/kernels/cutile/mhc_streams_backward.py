"""The gradients of Sinkhorn's rounds, and of mixing the streams.

On logarithms, each division of a round is a log-softmax, whose gradient needs only the matrix that it gave. So a block
runs the rounds again and keeps their sums in registers. Going back, multiplying by those undoes one division at a time.

Mixing is bound by memory. A block owns a token, and reads each of its streams once for all three gradients.
"""

import cuda.tile as ct
import torch
from torch import Tensor

from tilegym._layout import empty_if
from tilegym.configs.cutile import RowTile
from tilegym.configs.cutile import mhc as configs
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.mhc_streams import copy_gates, first_round, matrix_elements
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.tile_math import Tile, across, divide, down
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.constants import SINKHORN_ROUNDS
from tilegym.kernels.shared.operands import cdiv, with_dense_rows

_AXES = (2, 1) * (SINKHORN_ROUNDS - 1)  # of the sums after the first round


@Kernel
def mhc_balance_gradients(
    first_block: int, tile: ct.Constant[RowTile], grad: ct.Array, y: ct.Array, out: ct.Array, streams: ct.Constant[int]
) -> None:
    at, is_real = matrix_elements(first_block + ct.bid(0), tile, streams)
    by_rows, matrix = first_round(y, at, is_real, tile, streams)
    sums: tuple[Tile, ...] = ()
    for axis in ct.static_iter(_AXES):
        sums = (ct.sum(matrix, axis, keepdims=True), *sums)
        matrix *= divide(1.0, sums[0])

    grad_logs = ct.gather(grad, at, mask=is_real).astype(ct.float32) * matrix
    for step, axis in ct.static_iter(enumerate(reversed(_AXES))):
        grad_logs -= matrix * ct.sum(grad_logs, axis, keepdims=True)
        matrix *= sums[step]
    grad_logs -= matrix * ct.sum(grad_logs, 1, keepdims=True)
    grad_logs -= ct.exp(by_rows) * ct.sum(grad_logs, 2, keepdims=True)
    ct.scatter(out, at, grad_logs.astype(out.dtype), mask=is_real)
    copy_gates(grad, out, at[0], tile, streams)


@Kernel
def mhc_mix_gradients(
    first_block: int,
    tile: ct.Constant[RowTile],
    grad: ct.Array,
    x: ct.Array | None,
    f_out: ct.Array | None,
    y: ct.Array,
    grad_x: ct.Array | None,
    grad_f: ct.Array | None,
    grad_y: ct.Array | None,
    streams: ct.Constant[int],
) -> None:
    """`grad`, x and `grad_x` are `[M,n,C]`. A tile has all streams."""
    token, own = first_block + ct.bid(0), down(0, tile.rows)
    new, old = own[:, :, None], own[None, :, :]
    at, is_real = (token, (2 + new) * streams + old), (new < streams) & (old < streams)

    def read(array: ct.Array | None, *where: Tile) -> Tile:
        return 0.0 if array is None else ct.gather(array, (token, *where)).astype(ct.float32)

    def sum_in_threads(products: Tile) -> Tile:
        """A thread holds 8 neighbouring columns. Sums across threads bring barriers, and so wait for the end."""
        return ct.sum(products.reshape((tile.rows, products.shape[1], tile.columns // 8, 8)), 3)

    matrix = ct.gather(y, at, mask=is_real).astype(ct.float32)
    post = ct.gather(y, (token, streams + own), mask=own < streams).astype(ct.float32)
    matrix_parts = ct.zeros((tile.rows, tile.rows, tile.columns // 8), ct.float32)
    post_parts = ct.zeros((tile.rows, 1, tile.columns // 8), ct.float32)
    for column in range(ct.cdiv(ct.int32(grad.shape[2]), tile.columns)):
        columns = across(column, tile.columns)
        grads, streams_in, layer_out = read(grad, own, columns), read(x, own, columns), read(f_out, columns)
        if grad_x is not None:
            ct.scatter(grad_x, (token, own, columns), ct.sum(matrix * grads[:, None, :], 0).astype(grad_x.dtype))
        if grad_f is not None:
            ct.scatter(grad_f, (token, columns), ct.sum(post * grads, 0, keepdims=True).astype(grad_f.dtype))
        if grad_y is not None:
            matrix_parts += sum_in_threads(grads[:, None, :] * streams_in[None, :, :])
            post_parts += sum_in_threads((grads * layer_out)[:, None, :])
    if grad_y is not None:
        ct.scatter(grad_y, (token, own), ct.zeros(post.shape, grad_y.dtype), mask=own < streams)
        ct.scatter(grad_y, (token, streams + own), ct.sum(post_parts, 2).astype(grad_y.dtype), mask=own < streams)
        ct.scatter(grad_y, at, ct.sum(matrix_parts, 2, keepdims=True).astype(grad_y.dtype), mask=is_real)


@BACKEND.implements_training_op
def mhc_sinkhorn_backward(grad: Tensor, y: Tensor, n: int) -> Tensor:
    out, tile = y.new_empty(y.shape), configs.mhc_sinkhorn_backward(gpu_of(y), n)
    mhc_balance_gradients.launch(cdiv(y.shape[0], tile.rows), tile, with_dense_rows(grad), with_dense_rows(y), out, n)
    return out


@BACKEND.implements_training_op
def mhc_residual_backward(
    wanted: list[bool], f_dtype: torch.dtype, grad: Tensor, x: Tensor | None, f_out: Tensor | None, y: Tensor, n: int
) -> tuple[Tensor | None, ...]:
    tokens, width = grad.shape[0], grad.shape[1] // n
    grad_x, grad_y = empty_if(wanted[0], grad), empty_if(wanted[2], y)
    grad_f = grad.new_empty((tokens, width), dtype=f_dtype) if wanted[1] else None
    grad, f_out = with_dense_rows(grad), None if f_out is None else with_dense_rows(f_out)
    x = None if x is None else with_dense_rows(x)
    incoming, old, out = (None if each is None else each.unflatten(1, (n, width)) for each in (grad, x, grad_x))
    tile = configs.mhc_residual_backward(gpu_of(grad), n, width)
    mhc_mix_gradients.launch(tokens, tile, incoming, old, f_out, y, out, grad_f, grad_y, n)
    return grad_x, grad_f, grad_y
