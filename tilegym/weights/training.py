"""Training LoRA adapters on frozen weights. All the projections of one input are one autograd node, and so is an MLP.

A node keeps only each input, its product with the adapters' first matrices, and dropout's masks. `training_stage.py`
has the arithmetic.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilegym._torch_internals import is_graph_retained
from tilegym.backend.op import get_op
from tilegym.backend.plans import planned
from tilegym.backend.selector import AUTO, chosen_backend, get_current_backend
from tilegym.backend.training import Choice, KernelFunction, first_order
from tilegym.weights import training_stage
from tilegym.weights.dense import Dense
from tilegym.weights.projection import project_each, project_gated
from tilegym.weights.training_stage import Outline, Stage

_GATED_ACTIVATION = get_op("gated_activation")
_DECODING_ROWS = 64


def has_kernels(x: Tensor) -> bool:
    """Whether `train` serves such an input. Its gradients are first order, as the kernels' are."""
    return choice_for(x) is not None


def train(x: Tensor, *stages: Stage) -> Sequence[Tensor]:
    """The results of the last stage, in the dtype of x `[...,K]`. An earlier one has one result, for the next."""
    if not _is_decoding(x, stages):
        return _apply(x, stages)
    results = [x.flatten(0, -2)]
    for projections, activation in stages:
        if activation is None:
            results = project_each(results[0], None, projections)
        else:
            results = [project_gated(results[0], None, projections[0], projections[1], activation)]
    return [result.unflatten(0, x.shape[:-1]) for result in results]


def _is_decoding(x: Tensor, stages: Sequence[Stage]) -> bool:
    """A few rows with no gradients take the engine's kernels, which are made for them."""
    if torch.is_grad_enabled() or x.shape[:-1].numel() > _DECODING_ROWS:
        return False
    for weight, bias, adapters in (each for stage in stages for each in stage.projections):
        is_wider = (isinstance(weight, Dense) and weight.values.dtype != x.dtype) or (
            bias is not None and bias.dtype != x.dtype
        )
        if is_wider or any(adapter.dropout for adapter in adapters):
            return False
    choice = choice_for(x)
    return choice is not None and choice.backend == "cutile"


@planned
def choice_for(x: Tensor) -> Choice | None:
    """A tuning table has no say: it would answer for one size of an activation, and not for all of the work here."""
    current, call = get_current_backend(), ((x, x), {"activation": "silu"})
    chosen = _GATED_ACTIVATION.choose(None, *call, warn=False)
    if chosen.backend != current:
        chosen = _GATED_ACTIVATION.by_rule(*call, skip=None)
    return Choice(chosen.backend, current == AUTO) if chosen.opaque else None


@planned
def _apply(x: Tensor, stages: tuple[Stage, ...]) -> tuple[Tensor, ...]:
    return _Adapted.apply(stages, torch.is_grad_enabled(), x, *(leaf for stage in stages for leaf in stage.leaves))


class _Adapted(KernelFunction):
    """`leaves` are the stages' own biases and adapters again, as autograd does not look into records."""

    @staticmethod
    def forward(ctx: Any, stages: tuple[Stage, ...], trains: bool, x: Tensor, *leaves: Any) -> tuple[Tensor, ...]:
        choice, wanted = choice_for(x), [trains and wants for wants in ctx.needs_input_grad[2:]]
        assert choice is not None
        results, outlines, kept, start = [x], [], [], 1
        for stage in stages:
            own = _wanted_of(wanted, start, len(stage.leaves))
            results, outline, tensors = training_stage.forward(choice, results[0], stage, own)
            outlines.append(outline)
            kept += tensors
            start += outline.leaves
        # Saved, and not on `ctx`: autograd then notices a merge between the passes, and a spent loss holds no model.
        ctx.save_for_backward(*kept)
        ctx.node = get_current_backend(), choice, tuple(outlines)
        return tuple(results)

    @staticmethod
    @first_order
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kept, (backend, choice, outlines) = ctx.saved_tensors, ctx.node
        if not is_graph_retained():  # packed weights are not saved, as hooks that offload would copy them
            ctx.node = backend, choice, ()
        with chosen_backend(backend):
            return None, None, *_backward(choice, outlines, ctx.needs_input_grad[2:], grads, *kept)


@planned
def _backward(
    choice: Choice, outlines: Sequence[Outline], wanted: Sequence[bool], grads: Sequence[Any], *kept: Any
) -> list[Tensor | None]:
    found: list[Tensor | None] = []
    for outline in reversed(outlines):
        kept, own = kept[: -outline.kept], kept[-outline.kept :]
        own_wanted = _wanted_of(wanted, len(wanted) - len(found) - outline.leaves, outline.leaves)
        if not any(own_wanted):
            return [None] * (len(wanted) - len(found)) + found
        grad, *of_leaves = training_stage.backward(choice, outline, own, grads, own_wanted)
        grads, found = [grad], of_leaves + found
    return [grads[0], *found]


def _wanted_of(wanted: Sequence[bool], start: int, count: int) -> list[bool]:
    """For a stage's input, and its leaves. The input needs a gradient if anything before it does."""
    return [any(wanted[:start]), *wanted[start : start + count]]
