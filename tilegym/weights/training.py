"""Training LoRA adapters on frozen weights: all the projections of one input are one autograd node.

    forward                                   backward, with `grad` for each result
    shrunk = scale * x @ down.T               grad_shrunk = scale * grad @ up
    result = shrunk @ up.T + x @ weight.T     grad_down = grad_shrunk.T @ x        grad_up = grad.T @ shrunk
                                              grad_x = grad_shrunk @ down + grad @ weight, over all projections

The thin products of a line are one launch for all the adapters, as a small batch waits for the host. Their result is
what a base product's sum starts from, so no pass adds the two. Only x, `shrunk` and dropout's masks are kept.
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
from tilegym.backend.training import Choice, KernelFunction, first_order
from tilegym.ops._gradients.activation import activation_backward
from tilegym.ops._gradients.gemm import adapted_gate_forward, keeps_up
from tilegym.ops._gradients.lora import lora_matrix_gradients, lora_narrow, lora_widen
from tilegym.ops._quantized_unpacking import SCRATCH_BYTES
from tilegym.weights.adapters import LowRank
from tilegym.weights.dense import Dense
from tilegym.weights.projection import Projection, Weight, project_each, project_gated
from tilegym.weights.quantized import Quantized

_LINEAR, _GATED_LINEAR, _GATED_ACTIVATION = map(get_op, ("linear", "gated_linear", "gated_activation"))

_DECODING_ROWS = 64
_GATE_PAYS_FROM = 512  # rows
_HIGHEST_FUSED_RANK = 64  # that the gate's kernel takes in one step


def has_kernels(x: Tensor) -> bool:
    """Whether the functions here serve such an input. Their gradients are first order, as the kernels' are."""
    return _choice_for(x) is not None


def train_each(x: Tensor, projections: Sequence[Projection]) -> Sequence[Tensor]:
    """Each projection of x `[...,K]`, in its dtype. The weights are frozen, and each has one plain adapter or none."""
    if _is_decoding(x, projections):
        return [out.unflatten(0, x.shape[:-1]) for out in project_each(x.flatten(0, -2), None, projections)]
    return _apply(x, tuple(projections), None)


def train_gated(x: Tensor, gate: Projection, up: Projection, activation: str) -> Tensor:
    if _is_decoding(x, (gate, up)):
        return project_gated(x.flatten(0, -2), None, gate, up, activation).unflatten(0, x.shape[:-1])
    return _apply(x, (gate, up), activation)[0]


def _is_decoding(x: Tensor, projections: Sequence[Projection]) -> bool:
    """A few rows with no gradients take the engine's kernels, which need half the launches."""
    if torch.is_grad_enabled() or x.shape[:-1].numel() > _DECODING_ROWS:
        return False
    if any(each.dropout for each in _adapters(projections)):
        return False
    is_narrow = all(weight.values.dtype == x.dtype for weight, _, _ in projections if isinstance(weight, Dense))
    return is_narrow and all(each.bias is None or each.bias.dtype == x.dtype for each in projections) and _on_cutile(x)


def _on_cutile(x: Tensor) -> bool:
    choice = _choice_for(x)
    return choice is not None and choice.backend == "cutile"


@planned
def _apply(x: Tensor, projections: tuple[Projection, ...], activation: str | None) -> tuple[Tensor, ...]:
    biases, matrices = [each.bias for each in projections], _matrices(_adapters(projections))
    return _Adapted.apply(projections, activation, torch.is_grad_enabled(), x, *biases, *matrices)


class _Node(NamedTuple):
    """What the backward pass needs, but for tensors."""

    backend: str  # that was current
    choice: Choice
    shape: torch.Size  # of x
    activation: str | None
    packed: tuple[Quantized | None, ...]  # for each projection
    scales: tuple[float | None, ...]  # the same; None where it has no adapter


class _Adapted(KernelFunction):
    """`leaves` are the projections' own biases and adapters again, as autograd does not look into records."""

    @staticmethod
    def forward(
        ctx: Any, projections: tuple[Projection, ...], activation: str | None, trains: bool, x: Tensor, *leaves: Any
    ) -> tuple[Tensor, ...]:
        choice, adapters, rows = _choice_for(x), _adapters(projections), x.flatten(0, -2)
        assert choice is not None
        masks = [_draw_mask(rows, adapter.dropout) for adapter in adapters]
        downs, scales = [adapter.down for adapter in adapters], list(map(_scale_of, adapters))
        shrunk = lora_narrow(_thin(choice), [rows] * len(adapters), masks, downs, scales)
        gated: list[Tensor | None] = [None] * 3
        if activation is None:
            results = _products(choice, x, projections, shrunk)
        else:
            out, gated = _gate(choice, x, projections, shrunk, activation, trains and any(ctx.needs_input_grad))
            results = [out]

        # Saved, and not on `ctx`: autograd then notices a merge between the passes, and a spent loss holds no model.
        wants_downs = any(ctx.needs_input_grad[4 + len(projections) :: 2])
        dense = [each.weight.values if isinstance(each.weight, Dense) else None for each in projections]
        ctx.save_for_backward(rows if wants_downs else None, shrunk, *gated, *dense, *masks, *_matrices(adapters))
        packed = tuple(None if isinstance(each.weight, Dense) else each.weight for each in projections)
        own_scales = tuple(_scale_of(each.adapters[0]) if each.adapters else None for each in projections)
        ctx.node = _Node(get_current_backend(), choice, x.shape, activation, packed, own_scales)
        return tuple(results)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        with chosen_backend(ctx.node.backend):
            return None, None, None, *_backward(ctx.node, ctx.needs_input_grad[3:], grads, *ctx.saved_tensors)


@planned
def _choice_for(x: Tensor) -> Choice | None:
    """A tuning table has no say: it would answer for one size of an activation, and not for all of the work here."""
    current, call = get_current_backend(), ((x, x), {"activation": "silu"})
    chosen = _GATED_ACTIVATION.choose(None, *call, warn=False)
    if chosen.backend != current:
        chosen = _GATED_ACTIVATION.by_rule(*call, skip=None)
    return Choice(chosen.backend, current == AUTO) if chosen.opaque else None


def _thin(choice: Choice) -> Choice:
    """Only cuTile has kernels for the thin products."""
    return choice if choice.backend == "cutile" else Choice(REFERENCE, False)


def _draw_mask(x: Tensor, dropout: float) -> Tensor | None:
    """From PyTorch's generator, which seeds and checkpoints see to."""
    return x.new_empty(x.shape, dtype=torch.uint8).bernoulli_(1 - dropout) if dropout else None


def _products(choice: Choice, x: Tensor, projections: Sequence[Projection], shrunk: Tensor) -> list[Tensor]:
    ups = [adapter.up for adapter in _adapters(projections)]
    biases = [each.bias for each in projections if each.adapters]
    totals = iter(lora_widen(_thin(choice), shrunk, [None] * len(ups), ups, biases, list(x.shape[:-1])))
    results, rows = [], x.flatten(0, -2)
    for weight, bias, adapters in projections:
        if not adapters:
            results.append(weight.linear(x, None, None if bias is None else bias.to(x.dtype), None))
        elif isinstance(weight, Dense) or not (weight.stays_packed(x) or _is_too_large(x, weight)):
            results.append(_add_product(next(totals), rows, _unpacked(weight, x)))
        else:
            results.append(weight.linear(x, None, None, next(totals)))
    return results


def _gate(
    choice: Choice, x: Tensor, pair: Sequence[Projection], shrunk: Tensor, activation: str, trains: bool
) -> tuple[Tensor, list[Tensor | None]]:
    """The result; and the gate, up and the result as `activation_backward` takes them. One kernel may make all."""
    if _suits_one_kernel(x, pair):
        weights = [_unpacked(each.weight, x) for each in pair]
        pair = [each._replace(weight=Dense(weight)) for each, weight in zip(pair, weights, strict=True)]
        if (kernel := _gate_kernel_for(x, weights, activation)) is not None:
            keeps = [trains, trains and keeps_up(x.dtype, activation)]
            gate_lora, up_lora = (adapter.up.to(x.dtype) for adapter in _adapters(pair))
            try:
                factors = shrunk[0], gate_lora, shrunk[1], up_lora
                out, gate, up = adapted_gate_forward(kernel, x, *weights, *factors, activation, keeps)
                return out, [gate, up, out if up is None else None]
            except Exception:
                if not (kernel.is_auto and (adapted_gate_forward.name, kernel.backend) in failed):
                    raise
    gate, up = _products(choice, x, pair, shrunk)
    return ops.gated_activation(gate, up, activation=activation), [gate, up, None]


def _suits_one_kernel(x: Tensor, pair: Sequence[Projection]) -> bool:
    """TMA takes rows of whole 16 bytes, so the ranks come in eights."""
    ranks = [adapter.down.shape[0] for adapter in _adapters(pair)]
    is_plain = len(ranks) == 2 and all(each.bias is None for each in pair) and x.itemsize == 2
    suits_tiles = all(rank % 8 == 0 and rank <= _HIGHEST_FUSED_RANK for rank in ranks)
    packed = [each.weight for each in pair if not isinstance(each.weight, Dense)]
    is_worth_unpacking = not (any(weight.stays_packed(x) for weight in packed) or _is_too_large(x, *packed))
    return is_plain and suits_tiles and x.shape[:-1].numel() >= _GATE_PAYS_FROM and is_worth_unpacking


def _gate_kernel_for(x: Tensor, weights: list[Tensor], activation: str) -> Choice | None:
    """It is `gated_linear`'s kernel, so it pays where that does."""
    current, call = get_current_backend(), ((x, *weights), {"activation": activation})
    if current == AUTO:
        backend = _GATED_LINEAR.by_rule(*call, skip=None).backend
        return Choice(backend, True) if backend == adapted_gate_forward.next_backend() else None
    return Choice(current, False) if current in adapted_gate_forward.launchers else None


@planned
def _backward(node: _Node, wanted: Sequence[bool], grads: Sequence[Any], *saved: Any) -> list[Tensor | None]:
    """The gradients of x, of each bias, and of each adapter's two matrices."""
    scales, count, thin = [scale for scale in node.scales if scale is not None], len(node.scales), _thin(node.choice)
    x, shrunk, gate, up, out, *rest = saved
    dense, masks, matrices = rest[:count], rest[count : count + len(scales)], rest[count + len(scales) :]
    if node.activation is not None:
        grads = activation_backward(node.choice, grads[0], gate, up, out, node.activation, [True, True])
    grads = [grad.flatten(0, -2) for grad in grads]
    adapted = [grad for grad, scale in zip(grads, node.scales, strict=True) if scale is not None]

    grad_shrunk = lora_narrow(thin, adapted, [None] * len(scales), [matrix.T for matrix in matrices[1::2]], scales)
    of_matrices = lora_matrix_gradients(thin, x, masks, shrunk, adapted, grad_shrunk, matrices, [*wanted[1 + count :]])
    of_biases = [grad.sum(0) if wants else None for grad, wants in zip(grads, wanted[1 : 1 + count], strict=True)]
    if not wanted[0]:
        return [None, *of_biases, *of_matrices]
    (total,) = lora_widen(thin, grad_shrunk, masks, [down.T for down in matrices[::2]], [None], [len(grads[0])])
    for grad, packed, weight in zip(grads, node.packed, dense, strict=True):
        if packed is None:
            total = _add_product(total, grad, _unpacked(Dense(weight), grad).T)
        else:
            total = packed.add_input_gradient(total, grad)
    return [total.view(node.shape), *of_biases, *of_matrices]


def _add_product(total: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
    """`total + x @ matrix.T` for a matrix x, which may overwrite `total`: cuBLAS adds for free only in place."""
    sums = total if total.ndim == 2 else total.flatten(0, -2)
    if _LINEAR.choose(None, (x, matrix, None), {"activation": None, "residual": sums}).backend != REFERENCE:
        return ops.linear(x.unflatten(0, total.shape[:-1]), matrix, residual=total)
    sums.addmm_(x, matrix.T)
    return total


def _unpacked(weight: Weight, like: Tensor) -> Tensor:
    matrix = weight.dequantize()
    return matrix if matrix.dtype == like.dtype else matrix.to(like.dtype)


def _adapters(projections: Sequence[Projection]) -> list[LowRank]:
    return [adapter for each in projections for adapter in each.adapters]


def _matrices(adapters: Sequence[LowRank]) -> list[Tensor]:
    return [matrix for adapter in adapters for matrix in (adapter.down, adapter.up)]


def _scale_of(adapter: LowRank) -> float:
    """With what makes up for the inputs that dropout takes."""
    return adapter.scale / (1 - adapter.dropout)


def _is_too_large(x: Tensor, *weights: Quantized) -> bool:
    """To be unpacked whole."""
    return sum(weight.out_features for weight in weights) * x.shape[-1] * x.itemsize > SCRATCH_BYTES
