"""The experts of a mixture-of-experts layer, forward and backward, with no wait for the host.

A (token, expert) pair is an assignment. Each gets a row of one buffer, expert after expert and each padded to whole
tiles, so that every tile of rows has a single expert and the products are ordinary ones. A row of a product depends on
no other row, so the junk in padding rows does no harm: they are never collected.

Backwards, the incoming gradient is spread over the same rows. The routing weight is applied between the two products,
where a row is narrowest. A weight's gradient sums over its expert's rows, which are consecutive.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilegym._layout import empty_if, expert_rows
from tilegym.backend.op import get_op
from tilegym.configs import Gpu
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.registration import KernelBackend
from tilegym.kernels.shared.operands import cdiv, suits_tma

TileRule = Callable[[Gpu, int, int, bool], tuple[Any, Any]]

_FUSED_MOE = get_op("fused_moe")


class Routing:
    """Where each assignment lies in buffers of `rows` rows. A backend's subclass fills the tables, and moves rows."""

    def __init__(self, topk_ids: Tensor, experts: int, rows: int, tile_rows: int) -> None:
        self.ids, (self.tokens, self.top_k) = topk_ids.reshape(-1), topk_ids.shape
        self.rows = rows
        self.slots = topk_ids.new_empty(16 * cdiv(topk_ids.numel(), 16), dtype=torch.int32)  # -1 for no expert
        sizes = (experts, experts, 1, rows // tile_rows)
        self.counts, self.starts, self.used_tiles, self.tile_experts = (self.slots.new_empty(size) for size in sizes)

    def spread(self, x: Tensor) -> Tensor:
        """Each token's copies. Padding rows hold whatever was in memory."""
        raise NotImplementedError

    def collect(self, rows: Tensor, topk_weights: Tensor | None) -> Tensor:
        """The sum of each token's rows."""
        raise NotImplementedError


@dataclass(frozen=True)
class Launchers:
    routing: type[Routing]
    multiply: Callable[..., None]  # rows by weights `[E,1,N,K]`, or with an activation by gate and up, `[E,2,N,K]`
    tiles: TileRule  # for gate and up, and for down


def plain_only(*_: Any, **options: Any) -> str | None:
    option = _FUSED_MOE.option_beyond(("activation",), options)
    return option and f"its kernels do not take `{option}`"


def register(backend: KernelBackend, launchers: Launchers, one_token: Callable[..., Tensor]) -> None:
    def run(
        x: Tensor, w1: Tensor, w2: Tensor, weights: Tensor, ids: Tensor, activation: str, products: Tensor | None
    ) -> Tensor:
        (experts, _, inner), assignments = w2.shape, ids.numel()
        if assignments == 0 or w2.numel() == 0:
            return x.new_zeros(x.shape)
        up, down = launchers.tiles(gpu_of(x), assignments // experts, x.element_size(), _is_aligned(w1, w2))
        size = expert_rows(assignments, experts, up.m) if products is None else products.shape[0]
        routing = launchers.routing(ids, experts, size, up.m)
        rows, gated = routing.spread(x), x.new_empty((size, inner))
        halves = None if products is None else products.unflatten(1, (2, inner)).transpose(0, 1)
        launchers.multiply(routing, up, rows, w1.unflatten(1, (2, inner)), gated, halves, activation)
        launchers.multiply(routing, down, gated, w2[:, None], rows)  # the tokens' copies are spent
        return routing.collect(rows, weights)

    @backend.implements("fused_moe", declines=plain_only)
    def fused_moe(
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        *,
        activation: str,
        **_: Any,
    ) -> Tensor:
        if hidden_states.shape[0] == 1 and topk_ids.numel() and w2.numel() and w1.stride(2) == w2.stride(2) == 1:
            return one_token(hidden_states, w1, w2, topk_weights, topk_ids, activation)
        return run(hidden_states, w1, w2, topk_weights, topk_ids, activation, None)

    @backend.implements_step
    def fused_moe_forward(
        x: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, activation: str
    ) -> tuple[Tensor, Tensor]:
        products = x.new_empty((expert_rows(topk_ids.numel(), w1.shape[0]), w1.shape[1]))
        return run(x, w1, w2, topk_weights, topk_ids, activation, products), products


def register_backward(
    backend: KernelBackend,
    launchers: Launchers,
    gate_gradients: Callable[..., None],
    weight_gradient: Callable[..., Tensor],
) -> None:
    """Here `launchers.tiles` is for the products with transposed weights, and for the weights' gradients."""

    @backend.implements_step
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
            inputs = zip(wanted, (x, w1, w2, topk_weights), strict=True)
            return tuple(like.new_zeros(like.shape) if flag else None for flag, like in inputs)
        wants_x, wants_w1, wants_w2, wants_weights = wanted
        back, outer = launchers.tiles(gpu_of(x), assignments // experts, x.element_size(), _is_aligned(w1, w2))
        routing = launchers.routing(topk_ids, experts, size, back.m)

        grad_rows, grad_gated = routing.spread(grad), None
        if wants_x or wants_w1 or wants_weights:
            grad_gated = x.new_empty((size, inner))
            launchers.multiply(routing, back, grad_rows, w2.mT[:, None], grad_gated)
        halves = products.unflatten(1, (2, inner))
        grad_halves, grad_weights = empty_if(wants_x or wants_w1, halves), empty_if(wants_weights, topk_weights)
        gated = x.new_empty((size, inner)) if wants_w2 else None
        gate_gradients(halves, grad_gated, routing.slots, topk_weights, grad_halves, gated, grad_weights, activation)
        grad_x, grad_w1 = None, None
        grad_w2 = None if gated is None else weight_gradient(routing, outer, grad_rows, gated)
        del grad_gated, gated
        if grad_halves is not None and wants_x:
            launchers.multiply(routing, back, grad_halves.flatten(1), w1.mT[:, None], grad_rows)
            grad_x = routing.collect(grad_rows, None)
        del grad_rows
        if grad_halves is not None and wants_w1:
            grad_w1 = weight_gradient(routing, outer, grad_halves.flatten(1), routing.spread(x))
        return grad_x, grad_w1, grad_w2, grad_weights


def _is_aligned(w1: Tensor, w2: Tensor) -> bool:
    return suits_tma(w1, w2) and w2.shape[1] % 8 == 0 and w2.shape[2] % 8 == 0
