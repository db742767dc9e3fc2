"""Training LoRA with a whole decoder layer as one autograd node, for layers of Llama's structure.

    x -+- norm - qkv - head norms - RoPE - attention - out -(+)-+- norm - gate - down -(+)-
       '-----------------------------------------------------'  '-----------------------'
                                                           stream

It launches what the ops would launch one by one. But the host then finds one plan for each pass, and autograd has one
node where it would have sixteen. The four stages of projections are those of `training_stage.py`.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tilegym import ops
from tilegym._torch_internals import is_graph_retained
from tilegym.backend.failures import failed
from tilegym.backend.implementation import PLAIN_TENSORS
from tilegym.backend.plans import planned_at_once
from tilegym.backend.selector import AUTO, chosen_backend, get_current_backend
from tilegym.backend.training import Choice, KernelFunction, first_order
from tilegym.ops._attention import choose_for_training
from tilegym.ops._gradients.attention import Chosen, attention_backward, attention_forward
from tilegym.ops._gradients.rms_norm import rms_norm_backward
from tilegym.ops._gradients.rope import rope_backward
from tilegym.weights import training_stage
from tilegym.weights.norm import Norm
from tilegym.weights.training import choice_for
from tilegym.weights.training_stage import Outline, Stage

_QKV, _OUT, _GATE, _DOWN = range(4)


class Layer(NamedTuple):
    stages: tuple[Stage, ...]  # those four, each with an adapter
    norms: tuple[Norm, ...]  # before attention and before the MLP; then for the heads of q and of k, if it has those
    head_dim: int


class _Node(NamedTuple):
    """What the backward pass needs, but for tensors."""

    choice: Choice
    outlines: tuple[Outline, ...]
    norms: tuple[tuple[float, float], ...]  # the eps and the offset of each
    attention_choice: Choice
    attention_numbers: tuple[Any, ...]


def train(x: Tensor, cos: Tensor, sin: Tensor, layer: Layer, **options: Any) -> Tensor | None:
    """The layer's result for x `[B,S,K]`, or None if some part has no kernel. `options` are `ops.attention`'s."""
    if not x.requires_grad:
        if not any(matrix.requires_grad for stage in layer.stages for matrix in stage.matrices):
            return None
        # A model's first layer. Its own plans would cost a batch of a new length more than this gradient does.
        # The leaf is a scalar, as a loss keeps its leaves and their gradients even after the backward pass.
        x = x + x.new_zeros((), requires_grad=True)
    return _apply(x, cos, sin, layer, **options)


@planned_at_once
def _apply(x: Tensor, cos: Tensor, sin: Tensor, layer: Layer, **options: Any) -> Tensor | None:
    choice, constants = choice_for(x), (cos, sin, *(norm.weight for norm in layer.norms))
    if failed or choice is None or get_current_backend() not in (AUTO, choice.backend):
        return None
    if any(type(each) not in PLAIN_TENSORS or each.requires_grad for each in constants):
        return None
    widths = [each.weight.out_features for each in layer.stages[_QKV].projections]
    likes = [_heads(x.new_empty((*x.shape[:2], width), requires_grad=True), layer.head_dim) for width in widths]
    if (attention := choose_for_training(*likes, **options)) is None:
        return None
    del likes
    leaves = [leaf for stage in layer.stages for leaf in stage.leaves]
    try:
        return _AdaptedLayer.apply((choice, layer, cos, sin, attention), x, *leaves)
    except Exception:
        if not failed:  # if a kernel did not compile, each op finds its next backend
            raise
    return None


class _AdaptedLayer(KernelFunction):
    @staticmethod
    def forward(ctx: Any, call: tuple[Choice, Layer, Tensor, Tensor, Chosen], x: Tensor, *leaves: Any) -> Tensor:
        choice, (stages, norms, head_dim), cos, sin, attention = call
        wanted = _wanted_by_stage(ctx.needs_input_grad[2:], [len(stage.leaves) for stage in stages])
        outlines, of_stages = [], []

        def project(index: int, rows: Tensor) -> list[Tensor]:
            results, outline, kept = training_stage.forward(choice, rows, stages[index], wanted[index])
            outlines.append(outline)
            of_stages.extend(kept)
            return results

        rows, tokens = x.flatten(0, 1), x.shape[:2]
        q, k, v = (each.view(*tokens, -1, head_dim) for each in project(_QKV, norms[0](rows)))
        unnormed = (q, k) if norms[2:] else (None, None)
        q, k = (norms[2](q), norms[3](k)) if norms[2:] else (q, k)
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        q, k = ops.rope(q, k, cos, sin, rotary_dim=cos.shape[-1])
        heads, _, sums = attention_forward(attention.choice, q, k, v, *attention.tensors, *attention.numbers)
        (branch,) = project(_OUT, _rows(heads))
        normed, stream = ops.add_rms_norm(branch, rows, norms[1].weight, norms[1].eps, offset=norms[1].offset)
        (branch,) = project(_DOWN, *project(_GATE, normed))

        of_norms = (rows, stream, *unnormed, *(norm.weight for norm in norms))
        ctx.save_for_backward(*of_stages, *of_norms, cos, sin, heads, sums, q, k, v, *attention.tensors)
        numbers = tuple(norm[1:] for norm in norms)
        ctx.backend = get_current_backend()
        ctx.node = _Node(choice, tuple(outlines), numbers, attention.choice, attention.numbers)
        return stream.view(x.shape) + branch.view(x.shape)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, node = ctx.saved_tensors, ctx.node
        if not is_graph_retained():  # it holds the packed weights
            ctx.node = None
        with chosen_backend(ctx.backend):
            return None, *_backward(node, ctx.needs_input_grad[2:], grad, *kept)


@planned_at_once
def _backward(node: _Node, needs: Sequence[bool], grad: Tensor, *kept: Any) -> list[Tensor | None]:
    choice, outlines = node.choice, node.outlines
    wanted = _wanted_by_stage(needs, [outline.leaves for outline in outlines])
    *of_stages, inputs, weights, (cos, sin), of_attention = _runs(
        kept, [*(outline.kept for outline in outlines), 4, len(node.norms), 2]
    )
    found: list[Tensor | None] = []

    def project(index: int, *grads: Any) -> Any:
        grad_x, *of_leaves = training_stage.backward(choice, outlines[index], of_stages[index], grads, wanted[index])
        found[:0] = of_leaves
        return grad_x

    def normalize(index: int, grad: Tensor, grad_sum: Tensor | None = None) -> Tensor:
        terms = inputs[index], weights[index], grad.shape[-1], *node.norms[index]
        return rms_norm_backward(choice, grad, grad_sum, *terms, [True, False])[0]

    rows, heads = grad.flatten(0, 1), of_attention[0]
    stream = normalize(1, project(_GATE, project(_DOWN, rows)), rows)
    grad_heads = _heads(project(_OUT, stream).unflatten(0, grad.shape[:2]), heads.shape[3])
    terms = [True, True, True, False], grad_heads, None, *of_attention, *node.attention_numbers
    q, k, v, _ = attention_backward(node.attention_choice, *terms)
    q, k = rope_backward(choice, q, k, cos, sin, cos.shape[-1], False)
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    q, k = (normalize(2, q), normalize(3, k)) if node.norms[2:] else (q, k)
    normed = project(_QKV, *(each.reshape(len(rows), -1) for each in (q, k, v)))
    return [normalize(0, normed, stream).view(grad.shape), *found]


def _wanted_by_stage(needs: Sequence[bool], leaves: Sequence[int]) -> list[list[bool]]:
    """For each stage's input and its leaves, from what all the leaves need."""
    return [[True, *own] for own in _runs(needs, leaves[:-1])]


def _runs(values: Sequence[Any], lengths: Sequence[int]) -> list[Sequence[Any]]:
    """Runs of these lengths, and then the rest."""
    ends = [0, *itertools.accumulate(lengths), len(values)]
    return [values[start:end] for start, end in itertools.pairwise(ends)]


def _heads(x: Tensor, head_dim: int) -> Tensor:
    return x.unflatten(2, (-1, head_dim)).transpose(1, 2)


def _rows(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).reshape(heads.shape[0] * heads.shape[2], -1)
