"""The experts' gradients. The incoming gradient is spread over the same rows as the tokens were.

Going back through down, and through gate and up, is `moe_gemm` on transposed weights. Between the two,
`moe_gate_gradients` applies the routing weight, where a row is narrowest, and finds that weight's own gradient.
A weight's gradient sums over its expert's rows, which are consecutive, so one block makes each tile of it.
That sum takes in padding rows too, which therefore have to be zeros.
"""

import cuda.tile as ct
from torch import Tensor

from tilegym._layout import empty_if
from tilegym.configs import cutile as configs
from tilegym.configs.cutile import GemmTile, RowTile
from tilegym.kernels.cutile.launch import Kernel
from tilegym.kernels.cutile.moe import is_aligned, multiply
from tilegym.kernels.cutile.moe_routing import Routing
from tilegym.kernels.cutile.registration import implements_step
from tilegym.kernels.cutile.tile_math import ZERO, activate_with_slope, cdiv, dot, uses_tf32
from tilegym.kernels.devices import gpu_of


@Kernel
def moe_gate_gradients(
    first_block: int,
    tile: ct.Constant[RowTile],
    products: ct.Array,
    grad_gated: ct.Array | None,
    slots: ct.Array,
    topk_weights: ct.Array,
    grad_products: ct.Array | None,
    gated: ct.Array | None,
    grad_weights: ct.Array | None,
    inner: ct.Constant[int],
    activation: ct.Constant[str],
) -> None:
    """A block takes a few assignments. `gated` gets the gated rows again, times their routing weights."""
    assignments = (first_block + ct.bid(0)) * tile.rows + ct.arange(tile.rows, dtype=ct.int32)[:, None]
    choices = divmod(assignments, ct.int32(topk_weights.shape[1]))
    rows = ct.where(choices[0] < topk_weights.shape[0], ct.gather(slots, assignments), -1)
    weights = ct.gather(topk_weights, choices).astype(ct.float32)
    total = ct.zeros((tile.rows, tile.columns), ct.float32)
    for start in range(0, inner, tile.columns):
        columns = start + ct.arange(tile.columns, dtype=ct.int32)[None, :]
        gate = ct.gather(products, (rows, 0, columns)).astype(ct.float32)
        up = ct.gather(products, (rows, 1, columns)).astype(ct.float32)
        grads = 0.0 if grad_gated is None else ct.gather(grad_gated, (rows, columns)).astype(ct.float32)
        activated, slope = activate_with_slope(gate, activation)
        total += grads * activated * up
        if grad_products is not None:
            ct.scatter(grad_products, (rows, 0, columns), (grads * weights * up * slope).astype(products.dtype))
            ct.scatter(grad_products, (rows, 1, columns), (grads * weights * activated).astype(products.dtype))
        if gated is not None:
            ct.scatter(gated, (rows, columns), (activated * up * weights).astype(products.dtype))
    if grad_weights is not None:
        ct.scatter(grad_weights, choices, ct.sum(total, 1, keepdims=True).astype(grad_weights.dtype))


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


@implements_step
def fused_moe_backward(
    wanted: list[bool],
    grad: Tensor,
    products: Tensor,
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: str,
) -> tuple[Tensor | None, ...]:
    (experts, _, inner), assignments, size = w2.shape, topk_ids.numel(), products.shape[0]
    if assignments == 0 or w2.numel() == 0:
        return tuple(
            like.new_zeros(like.shape) if flag else None
            for flag, like in zip(wanted, (x, w1, w2, topk_weights), strict=True)
        )
    wants_x, wants_w1, wants_w2, wants_weights = wanted
    gpu = gpu_of(x)
    back, outer = configs.moe_backward(gpu, assignments // experts, x.element_size(), is_aligned(w1, w2))
    routing = Routing(topk_ids, experts, size, back.m)

    def weight_gradient(a: Tensor, b: Tensor) -> Tensor:
        out, tables, cleaner = (
            a.new_empty((experts, a.shape[1], b.shape[1])),
            (routing.counts, routing.starts),
            configs.PADDING,
        )
        moe_clear_padding.launch(experts * outer.k // cleaner.rows, cleaner, a, b, *tables, outer.k)
        blocks = min(experts * cdiv(a.shape[1], outer.m) * cdiv(b.shape[1], outer.n), outer.resident_blocks(gpu))
        moe_weight_gradients.launch(blocks, outer, a, b, *tables, out, uses_tf32(a))
        return out

    grad_rows, grad_gated = routing.spread(grad), None
    if wants_x or wants_w1 or wants_weights:
        grad_gated = x.new_empty((size, inner))
        multiply(routing, back, grad_rows, w2.mT[:, None], grad_gated)
    halves = products.unflatten(1, (2, inner))
    grad_halves, grad_weights = empty_if(wants_x or wants_w1, halves), empty_if(wants_weights, topk_weights)
    gated, tile = x.new_empty((size, inner)) if wants_w2 else None, configs.MOE_GATE
    arrays = (halves, grad_gated, routing.slots, topk_weights, grad_halves, gated, grad_weights)
    moe_gate_gradients.launch(cdiv(assignments, tile.rows), tile, *arrays, inner, activation)
    grad_x, grad_w1, grad_w2 = None, None, None if gated is None else weight_gradient(grad_rows, gated)
    del arrays, grad_gated, gated
    if grad_halves is not None and wants_x:
        multiply(routing, back, grad_halves.flatten(1), w1.mT[:, None], grad_rows)
        grad_x = routing.collect(grad_rows, None)
    del grad_rows
    if grad_halves is not None and wants_w1:
        grad_w1 = weight_gradient(grad_halves.flatten(1), routing.spread(x))
    return grad_x, grad_w1, grad_w2, grad_weights
