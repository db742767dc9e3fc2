"""Only the inputs are kept. The states between chunks are computed again."""

from typing import Any

import torch
from torch import Tensor

from tilegym._layout import empty_if
from tilegym.backend.op import get_op
from tilegym.backend.training import Choice, KernelFunction, Training, first_order, training_op

_CHUNK = get_op("chunk_gated_delta_rule")


@training_op(
    "(bool[] wanted, Tensor grad_out, Tensor? grad_final, Tensor query, Tensor key, Tensor value, Tensor g, "
    f"Tensor beta, Tensor? initial_state, Tensor? seq_idx, bool normalizes) -> ({', '.join(['Tensor?'] * 6)})"
)
def delta_rule_backward(
    wanted: list[bool], grad_out: Tensor, grad_final: Tensor | None, *rest: Any
) -> tuple[Tensor | None, ...]:
    return tuple(map(empty_if, wanted, rest[:6]))


class DeltaRule(KernelFunction):
    @staticmethod
    def forward(ctx: Any, choice: Choice, seq_idx: Tensor | None, *arguments: Any) -> tuple[Tensor, Tensor]:
        *inputs, _chunk_size, initial_state, _output_final_state, ctx.normalizes = arguments
        ctx.save_for_backward(*inputs, initial_state, seq_idx)
        ctx.set_materialize_grads(False)  # a model that trains has no use for the final state
        ctx.choice = choice
        return _CHUNK.forward(choice, *arguments, seq_idx=seq_idx)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_out: Tensor | None, grad_final: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, [*ctx.needs_input_grad[2:7], ctx.needs_input_grad[8]]
        incoming = (torch.zeros_like(saved[2]) if grad_out is None else grad_out, grad_final)
        *gradients, grad_initial = delta_rule_backward(ctx.choice, wanted, *incoming, *saved, ctx.normalizes)
        return None, None, *gradients, None, grad_initial, None, None


def _train(choice: Choice, *arguments: Any, seq_idx: Tensor | None) -> tuple[Tensor, Tensor]:
    return DeltaRule.apply(choice, seq_idx, *arguments)


CHUNK_GATED_DELTA_RULE_TRAINING = Training(_train, (delta_rule_backward,))
