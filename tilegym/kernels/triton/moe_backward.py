"""The experts' gradients. Going back through down, and through gate and up, is `moe_gemm` on transposed weights.

Between the two, `moe_gate_gradients` applies the routing weight and finds that weight's own gradient. One block makes
each tile of a weight's gradient, and masks the padding at the end of its expert's rows.
"""

import triton.language as tl
from torch import Tensor

from tilegym.configs.triton import GemmTile
from tilegym.configs.triton import moe as configs
from tilegym.kernels.shared.moe import Experts
from tilegym.kernels.shared.moe_backward import BackwardLaunchers, GateArrays, register
from tilegym.kernels.shared.operands import cdiv, uses_tf32
from tilegym.kernels.triton.arrays import Array, MaybeArray, Pointer, Size, fetch_tile, load, store, store_tile
from tilegym.kernels.triton.launch import Kernel
from tilegym.kernels.triton.moe import multiply
from tilegym.kernels.triton.moe_routing import Routing
from tilegym.kernels.triton.registration import BACKEND
from tilegym.kernels.triton.tile_math import activate_with_slope, dot


@Kernel
def moe_gate_gradients(
    tile: tl.constexpr,
    products: Array,
    grad_gated: MaybeArray,
    slots: Pointer,
    topk_weights: Array,
    grad_products: MaybeArray,
    gated: MaybeArray,
    grad_weights: MaybeArray,
    activation: tl.constexpr,
    assignments: int,
    top_k: tl.constexpr,
    inner: tl.constexpr,
) -> None:
    """A block takes a few assignments. `gated` gets the gated rows again, times their routing weights."""
    own = tl.program_id(0) * tile.rows + tl.arange(0, tile.rows)[:, None]
    rows, choices = tl.load(slots + own, own < assignments, -1), (own // top_k, own % top_k)
    weights = load(topk_weights, choices, rows >= 0)
    total = tl.zeros((tile.rows, tile.columns), tl.float32)
    for start in range(0, inner, tile.columns):
        columns = start + tl.arange(0, tile.columns)[None, :]
        inside = (rows >= 0) & (columns < inner)
        activated, slope = activate_with_slope(load(products, (rows, 0, columns), inside), activation)
        up = load(products, (rows, 1, columns), inside)
        if grad_gated is not None:
            grads = load(grad_gated, (rows, columns), inside)
            total += grads * activated * up
            if grad_products is not None:
                store(grad_products, (rows, 0, columns), grads * weights * up * slope, inside)
                store(grad_products, (rows, 1, columns), grads * weights * activated, inside)
        if gated is not None:
            store(gated, (rows, columns), activated * up * weights, inside)
    if grad_weights is not None:
        store(grad_weights, choices, tl.sum(total, 1, keep_dims=True), own < assignments)


@Kernel
def moe_weight_gradients(
    tile: tl.constexpr,
    a: Array,
    b: Array,
    counts: Pointer,
    starts: Pointer,
    out: Array,
    m: Size,
    n: Size,
    tf32: tl.constexpr,
) -> None:
    """`out[e] = a[rows of e].T @ b[rows of e]`."""
    rows, columns = tl.cdiv(m, tile.m), tl.cdiv(n, tile.n)
    expert, within = tl.program_id(0) // (rows * columns), tl.program_id(0) % (rows * columns)
    row, column = within // columns * tile.m, within % columns * tile.n
    first = tl.load(starts + expert)
    stop = first + tl.load(counts + expert)
    product = tl.zeros((tile.m, tile.n), tl.float32)
    for start in range(first, stop, tile.k):
        left = fetch_tile(a, (), (start, row), (stop, m), tile.k, tile.m)
        product = dot(left.T, fetch_tile(b, (), (start, column), (stop, n), tile.k, tile.n), product, tf32)
    store_tile(out, (expert,), (row, column), (m, n), product)


def _gate_gradients(routing: Routing, arrays: GateArrays, experts: Experts) -> None:
    tile, weights = configs.MOE_GATE, arrays.topk_weights
    inputs = (arrays.products, arrays.grad_gated, routing.slots, weights)
    outs = (arrays.grad_products, arrays.gated, arrays.grad_weights)
    sizes = (weights.numel(), weights.shape[1], arrays.products.shape[2])
    moe_gate_gradients.launch(cdiv(sizes[0], tile.rows), tile, *inputs, *outs, experts.gate.activation, *sizes)


def _weight_gradient(routing: Routing, tile: GemmTile, a: Tensor, b: Tensor) -> Tensor:
    experts, m, n = routing.counts.shape[0], a.shape[1], b.shape[1]
    out, blocks = a.new_empty((experts, m, n)), experts * cdiv(m, tile.m) * cdiv(n, tile.n)
    moe_weight_gradients.launch(blocks, tile, a, b, routing.counts, routing.starts, out, m, n, uses_tf32(a))
    return out


register(BACKEND, BackwardLaunchers(Routing, multiply, configs.moe_backward, _gate_gradients, _weight_gradient))
