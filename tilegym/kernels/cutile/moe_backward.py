"""The experts' gradients. The incoming gradient is spread over the same rows as the tokens were.

Going back through down, and through gate and up, is `moe_gemm` on transposed weights. Between the two,
`moe_gate_gradients` applies the routing weight, where a row is narrowest, and finds that weight's own gradient.
A weight's gradient sums over its expert's rows, which are consecutive, so one block makes each tile of it.
That sum takes in padding rows too, which therefore have to be zeros. A bias's gradient masks them.
"""

from typing import Any

import cuda.tile as ct
from torch import Tensor

from tilegym._layout import SCALE_BLOCK
from tilegym.configs.cutile import GemmTile, RowTile
from tilegym.configs.cutile import moe as configs
from tilegym.kernels.cutile.launch import Kernel, as_argument
from tilegym.kernels.cutile.moe import multiply
from tilegym.kernels.cutile.moe_math import gate_factors
from tilegym.kernels.cutile.moe_routing import Routing
from tilegym.kernels.cutile.quantize import quantize_rows
from tilegym.kernels.cutile.registration import BACKEND
from tilegym.kernels.cutile.tile_math import ZERO, Tile, across, dot, down
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.shared.moe import Experts, Gate
from tilegym.kernels.shared.moe_backward import BackwardLaunchers, GateArrays, register
from tilegym.kernels.shared.operands import cdiv, uses_tf32


@Kernel
def moe_gate_gradients(
    first_block: int,
    tile: ct.Constant[RowTile],
    slots: ct.Array,
    ids: ct.Array | None,
    fields: tuple[Any, ...],
    inner: ct.Constant[int],
    gate: ct.Constant[Gate],
    is_float8: ct.Constant[bool],
) -> None:
    """A block takes a few assignments."""
    arrays, assignments = GateArrays(*fields), down(first_block + ct.bid(0), tile.rows)
    choices, dtype = divmod(assignments, ct.int32(arrays.topk_weights.shape[1])), arrays.products.dtype
    rows = ct.where(choices[0] < arrays.topk_weights.shape[0], ct.gather(slots, assignments), -1)
    weights = ct.gather(arrays.topk_weights, choices).astype(ct.float32)
    total = ct.zeros((tile.rows, tile.columns), ct.float32)
    for start in range(0, inner, tile.columns):
        columns = start + ct.arange(tile.columns, dtype=ct.int32)[None, :]
        gates = ct.gather(arrays.products, (rows, 0, columns)).astype(ct.float32)
        ups = ct.gather(arrays.products, (rows, 1, columns)).astype(ct.float32)
        grads = 0.0 if arrays.grad_gated is None else ct.gather(arrays.grad_gated, (rows, columns)).astype(ct.float32)
        activated, factor, slope = gate_factors(gates, ups, gate)
        total += grads * _through_float8(activated * factor, dtype) if is_float8 else grads * activated * factor
        if arrays.grad_products is not None:
            grad_gates, grad_ups = grads * weights * factor * slope, grads * weights * activated
            if gate.limit is not None:  # as in PyTorch, the limit is rounded like the products, and counts as inside
                edge = ct.full((1, 1), gate.limit, ct.float32).astype(dtype).astype(ct.float32)
                grad_gates = ct.where(gates <= edge, grad_gates, 0.0)
                grad_ups = ct.where(ct.abs(ups) <= edge, grad_ups, 0.0)
            _store_pair(arrays.grad_products, rows, start, grad_gates.astype(dtype), grad_ups.astype(dtype), gate)
        if arrays.gated is not None:
            ct.scatter(arrays.gated, (rows, columns), (activated * factor * weights).astype(dtype))
    if arrays.down_bias is not None:
        experts = ct.gather(ids, assignments).astype(ct.int32)
        for part in range(ct.cdiv(ct.int32(arrays.grad.shape[1]), tile.columns)):
            biases = ct.gather(arrays.down_bias, (experts, across(part, tile.columns)), mask=rows >= 0)
            incoming = ct.gather(arrays.grad, (choices[0], across(part, tile.columns)), mask=rows >= 0)
            total += incoming.astype(ct.float32) * biases.astype(ct.float32)
    if arrays.grad_weights is not None:
        ct.scatter(arrays.grad_weights, choices, ct.sum(total, 1, keepdims=True).astype(arrays.grad_weights.dtype))
    if arrays.row_weights is not None:
        ct.scatter(arrays.row_weights, rows, weights)


def _through_float8(gated: Tile, dtype: Any) -> Tile:
    """The gated rows as the product with down saw them."""
    groups = (
        gated.astype(dtype).astype(ct.float32).reshape((gated.shape[0] * gated.shape[1] // SCALE_BLOCK, SCALE_BLOCK))
    )
    values, scales = quantize_rows(groups)
    return (values.astype(ct.float32) * scales).reshape(gated.shape)


def _store_pair(out: ct.Array, rows: Tile, start: Tile, gates: Tile, ups: Tile, gate: Gate) -> None:
    """In the order of w1's rows."""
    height, width = gates.shape
    if gate.interleaved:  # joined first, as a scatter of every second element would write 2 bytes at a time
        pairs = ct.cat((gates[:, :, None], ups[:, :, None]), 2).reshape((height, 2 * width))
        ct.scatter(out, (rows, 0, 2 * start + ct.arange(2 * width, dtype=ct.int32)[None, :]), pairs)
    else:
        columns = start + ct.arange(width, dtype=ct.int32)[None, :]
        ct.scatter(out, (rows, 0, columns), gates)
        ct.scatter(out, (rows, 1, columns), ups)


@Kernel
def moe_bias_gradients(
    first_block: int,
    tile: ct.Constant[RowTile],
    grad_rows: ct.Array,
    row_weights: ct.Array | None,
    counts: ct.Array,
    starts: ct.Array,
    out: ct.Array,
) -> None:
    """A block sums some columns of one expert's rows, each times its weight if there are any."""
    expert, column = divmod(first_block + ct.bid(0), ct.cdiv(ct.int32(out.shape[1]), tile.columns))
    first, count, columns = ct.load(starts, (expert,), ()), ct.load(counts, (expert,), ()), across(column, tile.columns)
    total = ct.zeros((tile.rows, tile.columns), ct.float32)
    for step in range(ct.cdiv(count, tile.rows)):
        ranks = down(step, tile.rows)
        grads = ct.gather(grad_rows, (first + ranks, columns), mask=ranks < count).astype(ct.float32)
        total += grads if row_weights is None else grads * ct.gather(row_weights, first + ranks, mask=ranks < count)
    ct.scatter(out, (expert, columns), ct.sum(total, 0, keepdims=True).astype(out.dtype))


@Kernel
def moe_clear_padding(
    first_block: int,
    tile: ct.Constant[RowTile],
    a: ct.Array,
    b: ct.Array,
    counts: ct.Array,
    starts: ct.Array,
    step: ct.Constant[int],
) -> None:
    """Zero each expert's rows from its last assignment to the end of that `step`."""
    expert, part = divmod(first_block + ct.bid(0), step // tile.rows)
    count = ct.gather(counts, expert)
    ranks = count + part * tile.rows + ct.arange(tile.rows, dtype=ct.int32)[:, None]
    rows = ct.where(ranks < ct.cdiv(count, step) * step, ct.gather(starts, expert) + ranks, -1)
    for matrix in ct.static_iter((a, b)):
        for start in range(0, ct.int32(matrix.shape[1]), tile.columns):
            columns = start + ct.arange(tile.columns, dtype=ct.int32)[None, :]
            ct.scatter(matrix, (rows, columns), ct.zeros((tile.rows, tile.columns), matrix.dtype))


@Kernel
def moe_weight_gradients(
    first_block: int,
    tile: ct.Constant[GemmTile],
    a: ct.Array,
    b: ct.Array,
    counts: ct.Array,
    starts: ct.Array,
    out: ct.Array,
    tf32: ct.Constant[bool],
) -> None:
    """`out[e] = a[rows of e].T @ b[rows of e]`."""
    shape = (1, tile.m, tile.n)
    rows, columns = ct.num_tiles(out, 1, shape), ct.num_tiles(out, 2, shape)
    for index in range(first_block + ct.bid(0), ct.int32(out.shape[0]) * rows * columns, ct.num_blocks(0)):
        expert, within = divmod(index, rows * columns)
        row, column = divmod(within, columns)
        first = ct.load(starts, (expert,), ()) // tile.k
        product = ct.zeros((tile.m, tile.n), ct.float32)
        for step in range(first, first + ct.cdiv(ct.load(counts, (expert,), ()), tile.k)):
            left = ct.load(a, (step, row), (tile.k, tile.m), padding_mode=ZERO, latency=tile.latency)
            right = ct.load(b, (step, column), (tile.k, tile.n), padding_mode=ZERO, latency=tile.latency)
            product = dot(left.transpose(), right, product, tf32)
        ct.store(out, (expert, row, column), product.astype(out.dtype)[None, :, :])


def _gate_gradients(routing: Routing, arrays: GateArrays, experts: Experts) -> None:
    inner, ids = arrays.products.shape[2], None if arrays.down_bias is None else routing.ids
    tile = configs.moe_gate(gpu_of(routing.slots), inner, experts.is_plain)
    constants = (inner, experts.gate, experts.up.scales is not None)
    blocks = cdiv(routing.ids.numel(), tile.rows)
    moe_gate_gradients.launch(blocks, tile, routing.slots, ids, as_argument(arrays), *constants)


def _bias_gradient(routing: Routing, grad_rows: Tensor, row_weights: Tensor | None) -> Tensor:
    experts, width = routing.counts.shape[0], grad_rows.shape[1]
    out, tile = grad_rows.new_empty((experts, width)), configs.moe_bias_gradient(gpu_of(grad_rows))
    blocks = experts * cdiv(width, tile.columns)
    moe_bias_gradients.launch(blocks, tile, grad_rows, row_weights, routing.counts, routing.starts, out)
    return out


def _weight_gradient(routing: Routing, tile: GemmTile, a: Tensor, b: Tensor) -> Tensor:
    experts, tables, cleaner = routing.counts.shape[0], (routing.counts, routing.starts), configs.PADDING
    out = a.new_empty((experts, a.shape[1], b.shape[1]))
    moe_clear_padding.launch(experts * tile.k // cleaner.rows, cleaner, a, b, *tables, tile.k)
    blocks = min(experts * cdiv(a.shape[1], tile.m) * cdiv(b.shape[1], tile.n), tile.resident_blocks(gpu_of(a)))
    moe_weight_gradients.launch(blocks, tile, a, b, *tables, out, uses_tf32(a))
    return out


_STEPS = (_gate_gradients, _weight_gradient, _bias_gradient)
register(BACKEND, BackwardLaunchers(Routing, multiply, configs.moe_backward, *_STEPS, configs.float8_moe_backward))
