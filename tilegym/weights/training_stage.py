"""Both passes of the projections of one input, each of which has a frozen weight and one LoRA adapter or none.

    forward                                   backward, with `grad` for each result
    shrunk = scale * x @ down.T               grad_shrunk = scale * grad @ up
    result = shrunk @ up.T + x @ weight.T     grad_down = grad_shrunk.T @ x        grad_up = grad.T @ shrunk
                                              grad_x = grad_shrunk @ down + grad @ weight, over all projections

A small batch waits for the host, so each line is one launch for all the projections. Only large base products are
launched apart. Their sums start from the thin product, so no pass adds the two.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilegym import ops
from tilegym.backend.failures import failed
from tilegym.backend.implementation import REFERENCE
from tilegym.backend.op import get_op
from tilegym.backend.recording import replayed
from tilegym.backend.selector import AUTO, get_current_backend
from tilegym.backend.training import Choice
from tilegym.ops._gradients.activation import activation_backward
from tilegym.ops._gradients.gemm import adapted_gate_forward, keeps_up
from tilegym.ops._gradients.lora import lora_matrix_gradients, lora_narrow, lora_widen
from tilegym.ops._quantized_unpacking import SCRATCH_BYTES
from tilegym.weights.adapters import LowRank
from tilegym.weights.dense import Dense
from tilegym.weights.projection import Projection, Weight
from tilegym.weights.quantized import Quantized

_LINEAR, _GATED_LINEAR = get_op("linear"), get_op("gated_linear")

_GATE_PAYS_FROM = 512  # rows
_HIGHEST_FUSED_RANK = 64  # that the gate's kernel takes in one step
_SMALL_FLOPS = 4e10  # up to which a launch of its own costs the host more than it saves the GPU


class Stage(NamedTuple):
    projections: tuple[Projection, ...]
    activation: str | None = None  # if the two are a gate and up, and give one result

    @property
    def adapters(self) -> list[LowRank]:
        return [adapter for each in self.projections for adapter in each.adapters]

    @property
    def matrices(self) -> list[Tensor]:
        return [matrix for adapter in self.adapters for matrix in (adapter.down, adapter.up)]

    @property
    def leaves(self) -> list[Tensor | None]:
        """What may get a gradient, in the order in which `backward` gives them."""
        return [*(each.bias for each in self.projections), *self.matrices]


class Outline(NamedTuple):
    """What the backward pass needs of a stage, but for the tensors that `forward` keeps."""

    shape: torch.Size  # of x
    activation: str | None
    packed: tuple[Quantized | None, ...]  # for each projection
    scales: tuple[float | None, ...]  # the same; None where it has no adapter
    kept: int
    leaves: int


def forward(
    choice: Choice, x: Tensor, stage: Stage, wanted: Sequence[bool]
) -> tuple[list[Tensor], Outline, list[Tensor | None]]:
    """The results, and what to keep. `wanted` says which of x and the leaves will get gradients."""
    (projections, activation), adapters, rows = stage, stage.adapters, x.flatten(0, -2)
    masks = [_draw_mask(rows, adapter.dropout) for adapter in adapters]
    downs, scales = [adapter.down for adapter in adapters], list(map(_scale_of, adapters))
    shrunk = lora_narrow(_thin(choice), [rows] * len(adapters), masks, downs, scales)
    gated: list[Tensor | None] = [None] * 3
    if activation is None:
        results = _products(choice, x, rows, stage, shrunk)
    else:
        out, gated = _gate(choice, x, rows, stage, shrunk, activation, any(wanted))
        results = [out]

    dense = [each.weight.values if isinstance(each.weight, Dense) else None for each in projections]
    kept = [rows if any(wanted[1 + len(projections) :: 2]) else None, shrunk, *gated, *dense, *masks, *stage.matrices]
    packed = tuple(None if isinstance(each.weight, Dense) else each.weight for each in projections)
    own_scales = tuple(_scale_of(each.adapters[0]) if each.adapters else None for each in projections)
    return results, Outline(x.shape, activation, packed, own_scales, len(kept), len(wanted) - 1), kept


def backward(
    choice: Choice, outline: Outline, kept: Sequence[Any], grads: Sequence[Any], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The gradients of x and of the leaves."""
    scales, count, thin = [scale for scale in outline.scales if scale is not None], len(outline.scales), _thin(choice)
    x, shrunk, gate, up, out, *rest = kept
    dense, masks, matrices = rest[:count], rest[count : count + len(scales)], rest[count + len(scales) :]
    if outline.activation is not None:
        grads = activation_backward(choice, grads[0], gate, up, out, outline.activation, [True, True])
    grads = [grad.flatten(0, -2) for grad in grads]
    adapted = [grad for grad, scale in zip(grads, outline.scales, strict=True) if scale is not None]

    grad_shrunk = lora_narrow(thin, adapted, [None] * len(scales), [matrix.T for matrix in matrices[1::2]], scales)
    of_matrices = lora_matrix_gradients(thin, x, masks, shrunk, adapted, grad_shrunk, matrices, [*wanted[1 + count :]])
    of_biases = [grad.sum(0) if wants else None for grad, wants in zip(grads, wanted[1 : 1 + count], strict=True)]
    if not wanted[0]:
        return [None, *of_biases, *of_matrices]

    weights: list[Weight] = [packed or Dense(values) for packed, values in zip(outline.packed, dense, strict=True)]
    terms = grad_shrunk, masks, [down.T for down in matrices[::2]], [None], list(outline.shape[:-1])
    if _are_small(choice, shrunk, outline.shape[-1], weights):
        (total,) = lora_widen(thin, *terms, grads, [values.T for values in dense])
        return [total, *of_biases, *of_matrices]
    (total,) = lora_widen(thin, *terms, [], [])
    for grad, weight in zip(grads, weights, strict=True):
        if isinstance(weight, Dense):
            total = _add_product(total, grad, _unpacked(weight, grad).T)
        else:
            total = weight.add_input_gradient(total.flatten(0, -2), grad).view(outline.shape)
    return [total, *of_biases, *of_matrices]


def _products(choice: Choice, x: Tensor, rows: Tensor, stage: Stage, shrunk: Tensor) -> list[Tensor]:
    adapted = [each for each in stage.projections if each.adapters]
    ups, weights = [adapter.up for adapter in stage.adapters], [each.weight for each in adapted]
    terms = shrunk, [None] * len(ups), ups, [each.bias for each in adapted], list(x.shape[:-1])
    is_small = _are_small(choice, shrunk, x.shape[-1], weights)
    bases = ([rows] * len(ups), [weight.values for weight in weights]) if is_small else ([], [])
    totals, results = iter(lora_widen(_thin(choice), *terms, *bases)), []
    for weight, bias, adapters in stage.projections:
        if not adapters:
            result = weight.linear(x, None, None if bias is None else bias.to(x.dtype), None)
            # With a bias `F.linear` returns a view, which autograd would forbid the caller to change in place.
            results.append(result if bias is None else replayed(Tensor.detach, result))
        elif is_small:
            results.append(next(totals))
        elif isinstance(weight, Dense) or not (weight.stays_packed(x) or _is_too_large(x, weight)):
            results.append(_add_product(next(totals), rows, _unpacked(weight, x)))
        else:
            results.append(weight.linear(x, None, None, next(totals)))
    return results


def _are_small(choice: Choice, shrunk: Tensor, features: int, weights: Sequence[Weight]) -> bool:
    """Whether these weights' products share the thin one's launch."""
    if choice.backend != "cutile" or shrunk.itemsize != 2:
        return False
    for weight in weights:
        if not isinstance(weight, Dense) or weight.values.dtype != shrunk.dtype or not weight.values.is_contiguous():
            return False
        if features % 8 or weight.out_features % 8:  # TMA takes rows of whole 16 bytes
            return False
    return 2 * shrunk.shape[1] * features * sum(weight.out_features for weight in weights) <= _SMALL_FLOPS


def _gate(
    choice: Choice, x: Tensor, rows: Tensor, stage: Stage, shrunk: Tensor, activation: str, trains: bool
) -> tuple[Tensor, list[Tensor | None]]:
    """The result; and the gate, up and the result as `activation_backward` takes them. One kernel may make all."""
    if _suits_one_kernel(x, stage):
        weights = [_unpacked(each.weight, x) for each in stage.projections]
        pair = zip(stage.projections, weights, strict=True)
        stage = Stage(tuple(each._replace(weight=Dense(weight)) for each, weight in pair), activation)
        if (kernel := _gate_kernel_for(x, weights, activation)) is not None:
            keeps, ups = [trains, trains and keeps_up(x.dtype, activation)], [each.up for each in stage.adapters]
            if 4 * len(rows) * weights[0].numel() > _SMALL_FLOPS:  # the kernel would wait for a cast in each tile
                ups = [up.to(x.dtype) for up in ups]
            try:
                gate_shrunk, up_shrunk = shrunk.unbind()
                factors = gate_shrunk, ups[0], up_shrunk, ups[1]
                out, gate, up = adapted_gate_forward(kernel, x, *weights, *factors, activation, keeps)
                return out, [gate, up, out if up is None else None]
            except Exception:
                if not (kernel.is_auto and (adapted_gate_forward.name, kernel.backend) in failed):
                    raise
    gate, up = _products(choice, x, rows, stage, shrunk)
    return ops.gated_activation(gate, up, activation=activation), [gate, up, None]


def _suits_one_kernel(x: Tensor, stage: Stage) -> bool:
    """TMA takes rows of whole 16 bytes, so the ranks come in eights."""
    ranks = [adapter.down.shape[0] for adapter in stage.adapters]
    is_plain = len(ranks) == 2 and all(each.bias is None for each in stage.projections) and x.itemsize == 2
    suits_tiles = all(rank % 8 == 0 and rank <= _HIGHEST_FUSED_RANK for rank in ranks)
    packed = [each.weight for each in stage.projections if not isinstance(each.weight, Dense)]
    is_worth_unpacking = not (any(weight.stays_packed(x) for weight in packed) or _is_too_large(x, *packed))
    return is_plain and suits_tiles and x.shape[:-1].numel() >= _GATE_PAYS_FROM and is_worth_unpacking


def _gate_kernel_for(x: Tensor, weights: list[Tensor], activation: str) -> Choice | None:
    """It is `gated_linear`'s kernel, so it pays where that does."""
    current, call = get_current_backend(), ((x, *weights), {"activation": activation})
    if current == AUTO:
        backend = _GATED_LINEAR.by_rule(*call, skip=None).backend
        return Choice(backend, True) if backend == adapted_gate_forward.next_backend() else None
    return Choice(current, False) if current in adapted_gate_forward.launchers else None


def _thin(choice: Choice) -> Choice:
    """Only cuTile has kernels for the thin products."""
    return choice if choice.backend == "cutile" else Choice(REFERENCE, False)


def _draw_mask(x: Tensor, dropout: float) -> Tensor | None:
    """From PyTorch's generator, which seeds and checkpoints see to."""
    return x.new_empty(x.shape, dtype=torch.uint8).bernoulli_(1 - dropout) if dropout else None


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


def _scale_of(adapter: LowRank) -> float:
    """With what makes up for the inputs that dropout takes."""
    return adapter.scale / (1 - adapter.dropout)


def _is_too_large(x: Tensor, *weights: Quantized) -> bool:
    """To be unpacked whole."""
    return sum(weight.out_features for weight in weights) * x.shape[-1] * x.itemsize > SCRATCH_BYTES
