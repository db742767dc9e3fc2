"""Training LoRA adapters on frozen weights: all the projections of one input are one autograd node.

    forward                                   backward, with `grad` for each result
    shrunk = x @ downs.T                      grad_shrunk = grad @ up          grad_up = grad.T @ shrunk
    result = shrunk @ up.T + x @ weight.T     grad_x = grad_shrunk @ downs + grad @ weight, over all projections
                                              grad_downs = grad_shrunk.T @ x

`downs` is the adapters' first matrices, scaled and stacked, so that x is read once for all of them. Each thin product
is what a base product's sum starts from, so no pass adds the two. Only x, `shrunk` and dropout's masks are kept. A
quantised weight is unpacked for each product, and dropped again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilegym import ops
from tilegym.backend.failures import failed
from tilegym.backend.implementation import REFERENCE
from tilegym.backend.op import get_op
from tilegym.backend.plans import planned
from tilegym.backend.selector import AUTO, chosen_backend, get_current_backend
from tilegym.backend.training import Choice, first_order
from tilegym.ops._gradients.activation import activation_backward
from tilegym.ops._gradients.gemm import adapted_gate_forward, keeps_up
from tilegym.ops._quantized_unpacking import SCRATCH_BYTES, scratch_runs
from tilegym.weights.adapters import LowRank
from tilegym.weights.dense import Dense
from tilegym.weights.projection import Projection, Weight, project_each, project_gated

_LINEAR, _GATED_LINEAR, _GATED_ACTIVATION = map(get_op, ("linear", "gated_linear", "gated_activation"))

_DECODING_ROWS = 64
_FEW_ROWS = 128  # for which a weight is faster left packed
_GATE_PAYS_FROM = 512  # rows
_HIGHEST_FUSED_RANK = 64  # that the gate's kernel takes in one step


def has_kernels(x: Tensor) -> bool:
    """Whether the functions here serve such an input. Their gradients are first order, as the kernels' are."""
    return _choice_for(x) is not None


def train_each(x: Tensor, projections: Sequence[Projection]) -> Sequence[Tensor]:
    """Each projection of x `[M,K]`, in x's dtype. The weights are frozen, and each has one plain adapter or none."""
    if _is_decoding(x, projections):
        return project_each(x, None, projections)
    return _apply(x, projections, None)


def train_gated(x: Tensor, gate: Projection, up: Projection, activation: str) -> Tensor:
    if _is_decoding(x, (gate, up)):
        return project_gated(x, None, gate, up, activation)
    return _apply(x, (gate, up), activation)[0]


def _is_decoding(x: Tensor, projections: Sequence[Projection]) -> bool:
    """A few rows with no gradients take the engine's kernels, which need half the launches."""
    if torch.is_grad_enabled() or len(x) > _DECODING_ROWS or any(each.dropout for each in _adapters(projections)):
        return False
    is_narrow = all(weight.values.dtype == x.dtype for weight, _, _ in projections if isinstance(weight, Dense))
    return is_narrow and all(each.bias is None or each.bias.dtype == x.dtype for each in projections) and _on_cutile(x)


def _on_cutile(x: Tensor) -> bool:
    choice = _choice_for(x)
    return choice is not None and choice.backend == "cutile"


def _apply(x: Tensor, projections: Sequence[Projection], activation: str | None) -> tuple[Tensor, ...]:
    matrices = [matrix for each in projections for adapter in each.adapters for matrix in (adapter.down, adapter.up)]
    biases = [each.bias for each in projections]
    return _Adapted.apply(tuple(projections), activation, torch.is_grad_enabled(), x, *biases, *matrices)


class _Kept(NamedTuple):
    """What the backward pass needs. The lists have an entry for each adapter."""

    x: Tensor | None
    shrunk: Tensor  # `[M,ranks]`
    downs: Tensor  # `[ranks,K]`
    ups: Sequence[Tensor]
    masks: Sequence[Tensor | None]
    gated: Sequence[Tensor | None]  # the gate, up and the result, as `activation_backward` takes them


class _Adapted(torch.autograd.Function):
    """`leaves` are the projections' own biases and adapters again, as autograd does not look into records."""

    @staticmethod
    def forward(
        ctx: Any, projections: tuple[Projection, ...], activation: str | None, trains: bool, x: Tensor, *leaves: Any
    ) -> tuple[Tensor, ...]:
        masks = [_draw_mask(x, adapter.dropout) for adapter in _adapters(projections)]
        results, kept = _forward(x, projections, masks, activation, trains and any(ctx.needs_input_grad))
        wants_downs = any(ctx.needs_input_grad[4 + len(projections) :: 2])
        # Saved, and not on `ctx`: autograd then notices a merge between the passes, and a spent loss holds no model.
        dense = [each.weight.values if isinstance(each.weight, Dense) else None for each in projections]
        ctx.save_for_backward(x if wants_downs else None, *kept[1:3], *kept.ups, *masks, *kept.gated, *dense)
        ctx.packed = [None if isinstance(each.weight, Dense) else each.weight for each in projections]
        ctx.adapters, ctx.activation = [each.adapters for each in projections], activation
        ctx.backend, ctx.choice = get_current_backend(), None if activation is None else _choice_for(x)
        return tuple(results)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, shrunk, downs, *rest = ctx.saved_tensors
        layers = zip(rest[-len(ctx.packed) :], ctx.packed, ctx.adapters, strict=True)
        projections = [Projection(packed or Dense(dense), None, adapters) for dense, packed, adapters in layers]
        count = len(_adapters(projections))
        if ctx.activation is not None:
            gate, up, out = rest[2 * count : 2 * count + 3]
            grads = activation_backward(ctx.choice, grads[0], gate, up, out, ctx.activation, [True, True])
        kept = _Kept(x, shrunk, downs, rest[:count], rest[count : 2 * count], ())
        with chosen_backend(ctx.backend):
            return None, None, None, *_backward(shrunk, grads, projections, kept, ctx.needs_input_grad[3:])


@planned
def _choice_for(x: Tensor) -> Choice | None:
    """A tuning table has no say: it would answer for one size of an activation, and not for all of the work here."""
    current, call = get_current_backend(), ((x, x), {"activation": "silu"})
    chosen = _GATED_ACTIVATION.choose(None, *call, warn=False)
    if chosen.backend != current:
        chosen = _GATED_ACTIVATION.by_rule(*call, skip=None)
    return Choice(chosen.backend, current == AUTO) if chosen.opaque else None


def _draw_mask(x: Tensor, dropout: float) -> Tensor | None:
    """From PyTorch's generator, which seeds and checkpoints see to."""
    return x.new_empty(x.shape, dtype=torch.bool).bernoulli_(1 - dropout) if dropout else None


@planned
def _forward(
    x: Tensor, projections: Sequence[Projection], masks: list[Tensor | None], activation: str | None, trains: bool
) -> tuple[list[Tensor], _Kept]:
    adapters = _adapters(projections)
    ranks = [adapter.down.shape[0] for adapter in adapters]
    downs, shrunk = x.new_empty((sum(ranks), x.shape[1])), x.new_empty((x.shape[0], sum(ranks)))
    for adapter, down in zip(adapters, downs.split_with_sizes(ranks), strict=True):
        torch.mul(adapter.down, _scale_of(adapter), out=down)
    for mask, run in _shared_inputs(masks, ranks):
        torch.mm(x if mask is None else x * mask, downs[run].T, out=shrunk[:, run])
    kept = _Kept(None, shrunk, downs, [adapter.up.to(x.dtype) for adapter in adapters], (), ())
    factors = list(zip(shrunk.split_with_sizes(ranks, 1), kept.ups, strict=True))
    if activation is None:
        return _products(x, projections, factors), kept
    out, gated = _gate(x, projections, factors, activation, trains)
    return [out], kept._replace(gated=gated)


def _products(x: Tensor, projections: Sequence[Projection], factors: list[tuple[Tensor, Tensor]]) -> list[Tensor]:
    results, remaining = [], iter(factors)
    for weight, bias, adapters in projections:
        bias = None if bias is None else bias.to(x.dtype)
        if not adapters:
            results.append(weight.linear(x, None, bias, None))
            continue
        shrunk, up = next(remaining)
        total = shrunk @ up.T if bias is None else torch.addmm(bias, shrunk, up.T)
        if isinstance(weight, Dense) or (len(x) > _FEW_ROWS and _fits_unpacked(x, weight)):
            results.append(_add_product(total, x, weight.dequantize().to(x.dtype)))
        else:
            results.append(weight.linear(x, None, None, total))
    return results


def _gate(
    x: Tensor, pair: Sequence[Projection], factors: list[tuple[Tensor, Tensor]], activation: str, trains: bool
) -> tuple[Tensor, Sequence[Tensor | None]]:
    """The result, and what is kept of the gate. One kernel makes all four products, if it can."""
    if _suits_one_kernel(x, pair):
        weights = [each.weight.dequantize().to(x.dtype) for each in pair]
        pair = [each._replace(weight=Dense(weight)) for each, weight in zip(pair, weights, strict=True)]
        if (choice := _gate_kernel_for(x, weights, activation)) is not None:
            keeps = [trains, trains and keeps_up(x.dtype, activation)]
            try:
                out, gate, up = adapted_gate_forward(choice, x, *weights, *factors[0], *factors[1], activation, keeps)
                return out, (gate, up, out if up is None else None)
            except Exception:
                if not (choice.is_auto and (adapted_gate_forward.name, choice.backend) in failed):
                    raise
    gate, up = _products(x, pair, factors)
    return ops.gated_activation(gate, up, activation=activation), (gate, up, None)


def _suits_one_kernel(x: Tensor, pair: Sequence[Projection]) -> bool:
    """TMA takes rows of whole 16 bytes, so the ranks come in eights."""
    ranks = [adapter.down.shape[0] for adapter in _adapters(pair)]
    is_plain = len(ranks) == 2 and all(each.bias is None for each in pair) and x.itemsize == 2
    suits_tiles = len(x) >= _GATE_PAYS_FROM and all(rank % 8 == 0 and rank <= _HIGHEST_FUSED_RANK for rank in ranks)
    return is_plain and suits_tiles and _fits_unpacked(x, *(each.weight for each in pair))


def _gate_kernel_for(x: Tensor, weights: list[Tensor], activation: str) -> Choice | None:
    """It is `gated_linear`'s kernel, so it pays where that does."""
    current, call = get_current_backend(), ((x, *weights), {"activation": activation})
    if current == AUTO:
        backend = _GATED_LINEAR.by_rule(*call, skip=None).backend
        return Choice(backend, True) if backend == adapted_gate_forward.next_backend() else None
    return Choice(current, False) if current in adapted_gate_forward.launchers else None


@planned
def _backward(
    shrunk: Tensor, grads: Sequence[Tensor], projections: Sequence[Projection], kept: _Kept, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of x, of each bias, and of each adapter's two matrices."""
    adapters, count = _adapters(projections), len(projections)
    wants_biases, wants_downs, wants_ups = wanted[1 : 1 + count], wanted[1 + count :: 2], wanted[2 + count :: 2]
    ranks = [up.shape[1] for up in kept.ups]
    adapted = [grad for grad, each in zip(grads, projections, strict=True) if each.adapters]

    grad_shrunk, grad_downs = shrunk.new_empty(shrunk.shape), kept.downs.new_empty(kept.downs.shape)
    for grad, up, own in zip(adapted, kept.ups, grad_shrunk.split_with_sizes(ranks, 1), strict=True):
        torch.mm(grad, up, out=own)
    if kept.x is not None:
        for mask, run in _shared_inputs(kept.masks, ranks):
            torch.mm(grad_shrunk[:, run].T, kept.x if mask is None else kept.x * mask, out=grad_downs[run])

    found = [_grad_of_input(grads, projections, grad_shrunk, kept) if wanted[0] else None]
    found += [grad.sum(0) if wants else None for grad, wants in zip(grads, wants_biases, strict=True)]
    runs = grad_downs.split_with_sizes(ranks), shrunk.split_with_sizes(ranks, 1)
    for adapter, grad, grad_down, own, wants_down, wants_up in zip(
        adapters, adapted, *runs, wants_downs, wants_ups, strict=True
    ):
        down = adapter.down
        found.append(torch.mul(grad_down, _scale_of(adapter), out=down.new_empty(down.shape)) if wants_down else None)
        found.append(grad.T @ own if wants_up else None)
    return found


def _grad_of_input(
    grads: Sequence[Tensor], projections: Sequence[Projection], grad_shrunk: Tensor, kept: _Kept
) -> Tensor:
    (mask, run), *others = _shared_inputs(kept.masks, [up.shape[1] for up in kept.ups])
    total = grad_shrunk[:, run] @ kept.downs[run]
    total = total if mask is None else total.mul_(mask)
    for mask, run in others:
        part = grad_shrunk[:, run] @ kept.downs[run]
        total = total.add_(part) if mask is None else total.addcmul_(part, mask)
    for grad, (weight, _, _) in zip(grads, projections, strict=True):
        if _fits_unpacked(total, weight):
            total = _add_product(total, grad, weight.dequantize().to(grad.dtype).T)
            continue
        sizes = [stop - start for start, stop in scratch_runs(weight.out_features, total.shape[1] * total.itemsize)]
        parts: Sequence[Weight] = weight.split(sizes)
        for columns, rows in zip(grad.split(sizes, 1), parts, strict=True):
            total = _add_product(total, columns, rows.dequantize().T)
    return total


def _add_product(total: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
    """`total + x @ matrix.T`, which may overwrite `total`: cuBLAS adds for free only in place."""
    if _LINEAR.choose(None, (x, matrix, None), {"activation": None, "residual": total}).backend == REFERENCE:
        return total.addmm_(x, matrix.T)
    return ops.linear(x, matrix, residual=total)


def _adapters(projections: Sequence[Projection]) -> list[LowRank]:
    return [adapter for each in projections for adapter in each.adapters]


def _scale_of(adapter: LowRank) -> float:
    """With what makes up for the inputs that dropout takes."""
    return adapter.scale / (1 - adapter.dropout)


def _shared_inputs(masks: Sequence[Tensor | None], ranks: list[int]) -> list[tuple[Tensor | None, slice]]:
    """The runs of ranks that read the same input, each with its mask. Under dropout every adapter has its own."""
    if all(mask is None for mask in masks):
        return [(None, slice(0, sum(ranks)))]
    return [(mask, slice(sum(ranks[:index]), sum(ranks[: index + 1]))) for index, mask in enumerate(masks)]


def _fits_unpacked(x: Tensor, *weights: Weight) -> bool:
    rows = sum(weight.out_features for weight in weights if not isinstance(weight, Dense))
    return rows * x.shape[1] * x.itemsize <= SCRATCH_BYTES
