"""The experts of a mixture-of-experts layer, forward and backward, with no wait for the host.

A (token, expert) pair is an assignment. Each gets a row of one buffer, expert after expert and each padded to whole
tiles, so that every tile of rows has a single expert and the products are ordinary ones. A row of a product depends on
no other row, so the junk in padding rows does no harm: they are never collected.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from tilegym._layout import expert_rows
from tilegym.backend.implementation import Declines
from tilegym.configs import Gpu
from tilegym.kernels.devices import gpu_of
from tilegym.kernels.registration import KernelBackend
from tilegym.kernels.shared.operands import cdiv, suits_tma

TileRule = Callable[[Gpu, int, int, bool], tuple[Any, Any]]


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
class Gate:
    """How gate and up become one row; the fields are `fused_moe`'s options."""

    activation: str
    interleaved: bool = False
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0


@dataclass(frozen=True)
class Projection:
    """One layer of every expert."""

    weights: Any  # `[E,2,N,K]` for gate and then up, or `[E,1,N,K]`, which also holds the two where they alternate
    bias: Any = None  # `[E,2,N]` for gate and up, or `[E,1,N]`
    scales: Any = None  # of float8 weights: like them, with an element for each block


@dataclass(frozen=True)
class Experts:
    up: Projection
    down: Projection
    gate: Gate
    is_aligned: bool

    @property
    def is_plain(self) -> bool:
        """Whether they have no option but the activation."""
        extras = (self.up.bias, self.up.scales, self.down.bias, self.down.scales)
        return self.gate == Gate(self.gate.activation) and all(x is None for x in extras)

    def as_dense_rows(self) -> tuple[Tensor, Tensor] | None:
        """w1 and w2, if they are plain and their rows are dense."""
        w1, w2 = self.up.weights, self.down.weights
        return (w1.flatten(1, 2), w2[:, 0]) if self.is_plain and w1.stride(3) == w2.stride(3) == 1 else None


@dataclass(frozen=True)
class Launchers:
    routing: type[Routing]
    multiply: Callable[..., None]  # rows by a `Projection`, and through a `Gate` if it is given one
    tiles: TileRule  # for gate and up, and for down


def as_experts(
    w1: Tensor,
    w2: Tensor,
    activation: str,
    *,
    w1_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    **gate_options: Any,
) -> Experts:
    """Views of `fused_moe`'s arguments."""
    gate, inner = Gate(activation, **gate_options), w2.shape[2]
    parts = 1 if gate.interleaved else 2
    if w1_bias is not None:
        w1_bias = w1_bias.unflatten(1, (inner, 2)).mT if gate.interleaved else w1_bias.unflatten(1, (2, inner))
    up = Projection(_in_parts(w1, parts), w1_bias, _in_parts(w1_scale, parts))
    return Experts(up, Projection(*(_in_parts(x, 1) for x in (w2, w2_bias, w2_scale))), gate, _is_aligned(w1, w2))


def experts_in_training(w1: Tensor, w2: Tensor, *options: Any) -> Experts:
    """The same from a training op's arguments, which have no names."""
    names = ("w1_bias", "w2_bias", "w1_scale", "w2_scale", *(field.name for field in fields(Gate)))
    return as_experts(w1, w2, **dict(zip(names, options, strict=True)))


def rows_in_training(assignments: int, experts: int) -> int:
    """The rows per expert to choose tiles by. One backend's backward pass may stand in for the other's, so both have to
    pad alike, and their rules move to tall tiles at 13 and at 17 rows."""
    rows = assignments // experts
    return rows if rows <= 12 else max(rows, 17)


def gate_and_up(products: Tensor | None) -> Tensor | None:
    """What the forward pass keeps, as `[2,rows,N]`."""
    return None if products is None else products.unflatten(1, (2, -1)).transpose(0, 1)


def run_routed(
    multiply: Callable[..., None],
    routing: Routing,
    tiles: tuple[Any, Any],
    x: Tensor,
    experts: Experts,
    topk_weights: Tensor,
    products: Tensor | None = None,
) -> Tensor:
    rows, gated = routing.spread(x), x.new_empty((routing.rows, experts.down.weights.shape[3]))
    multiply(routing, tiles[0], rows, experts.up, gated, gate_and_up(products), experts.gate)
    multiply(routing, tiles[1], gated, experts.down, rows)  # the tokens' copies are spent
    return routing.collect(rows, topk_weights)


def register(
    backend: KernelBackend, launchers: Launchers, run_special: Callable[..., Tensor | None], declines: Declines
) -> None:
    """`run_special` serves the calls for which the backend has another way, such as one token, or returns None."""

    def run(x: Tensor, experts: Experts, weights: Tensor, ids: Tensor, products: Tensor | None) -> Tensor:
        if (result := run_special(x, experts, weights, ids, products)) is not None:
            return result
        count, assignments = experts.down.weights.shape[0], ids.numel()
        rows = assignments // count if products is None else rows_in_training(assignments, count)
        tiles = launchers.tiles(gpu_of(x), rows, x.element_size(), experts.is_aligned)
        size = expert_rows(assignments, count, tiles[0].m) if products is None else products.shape[0]
        routing = launchers.routing(ids, count, size, tiles[0].m)
        return run_routed(launchers.multiply, routing, tiles, x, experts, weights, products)

    @backend.implements("fused_moe", declines=declines)
    def fused_moe(
        hidden_states: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, **options: Any
    ) -> Tensor:
        if topk_ids.numel() == 0 or w2.numel() == 0:
            return hidden_states.new_zeros(hidden_states.shape)
        return run(hidden_states, as_experts(w1, w2, **options), topk_weights, topk_ids, None)

    @backend.implements_training_op
    def fused_moe_forward(
        x: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor, *options: Any
    ) -> tuple[Tensor, Tensor]:
        products = x.new_empty((expert_rows(topk_ids.numel(), w1.shape[0]), w1.shape[1]))
        if topk_ids.numel() == 0 or w2.numel() == 0:
            return x.new_zeros(x.shape), products
        return run(x, experts_in_training(w1, w2, *options), topk_weights, topk_ids, products), products


def _in_parts(x: Tensor | None, parts: int) -> Tensor | None:
    return None if x is None else x.unflatten(1, (parts, -1))


def _is_aligned(w1: Tensor, w2: Tensor) -> bool:
    multiple = 16 if w2.element_size() == 1 else 8
    return suits_tma(w1, w2) and w2.shape[1] % multiple == 0 and w2.shape[2] % multiple == 0
