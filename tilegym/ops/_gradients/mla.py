"""The sum of two products is one product of longer vectors, so `mla`'s backward pass is attention's on joined heads.

They are joined only then: the forward pass keeps no copy of the rotary keys for each head. `sparse_mla` has
kernels of its own.
"""

from typing import Any

import torch
from torch import Tensor

from tilegym._layout import empty_heads_like
from tilegym.backend.training import Choice, KernelFunction, Training, first_order, training_op
from tilegym.ops._gradients.attention import attention_backward, flat_options


@training_op(
    "(Tensor q, Tensor k, Tensor v, Tensor qpe, Tensor kpe, bool is_causal, float scaling) -> (Tensor, Tensor)"
)
def mla_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The result, and the sums that `attention_forward` gives."""
    return empty_heads_like(q, v.shape[3]), q.new_empty((2, *q.shape[:3]), dtype=torch.float32)


class Mla(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any, choice: Choice, q: Tensor, k: Tensor, v: Tensor, qpe: Tensor, kpe: Tensor, causal: bool, scale: float
    ) -> Tensor:
        out, sums = mla_forward(choice, q, k, v, qpe, kpe, causal, scale)
        ctx.save_for_backward(out, sums, q, k, v, qpe, kpe)
        ctx.choice, ctx.options = choice, flat_options(causal=causal, scale=scale, shift=0, return_lse=False)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, sums, q, k, v, qpe, kpe = ctx.saved_tensors
        wants_q, wants_k, wants_v, wants_qpe, wants_kpe = ctx.needs_input_grad[1:6]
        joined = torch.cat((q, qpe), 3), torch.cat((k, kpe.expand(-1, k.shape[1], -1, -1)), 3)
        wanted, features = [wants_q or wants_qpe, wants_k or wants_kpe, wants_v, False], q.shape[3]
        of_q, of_k, of_v, _ = attention_backward(ctx.choice, wanted, grad, None, out, sums, *joined, v, *ctx.options)
        return (
            None,
            of_q[..., :features] if wants_q else None,
            of_k[..., :features] if wants_k else None,
            of_v,
            of_q[..., features:] if wants_qpe else None,
            of_k[..., features:].sum(1, keepdim=True) if wants_kpe else None,
            None,
            None,
        )


_SPARSE = "Tensor q, Tensor k, Tensor v, Tensor indices, Tensor qpe, Tensor kpe, bool is_causal, float scaling"


@training_op(f"({_SPARSE}) -> (Tensor, Tensor)")
def sparse_mla_forward(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The result, and each query's base-2 LSE."""
    return empty_heads_like(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)


@training_op(f"(bool[] wanted, Tensor grad, Tensor lse, {_SPARSE}) -> ({', '.join(['Tensor?'] * 5)})")
def sparse_mla_backward(wanted: list[bool], grad: Tensor, lse: Tensor, *inputs: Any) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, v, qpe and kpe."""
    operands = zip(wanted, (*inputs[:3], *inputs[4:6]), strict=True)
    return tuple(empty_heads_like(x, x.shape[3]) if flag else None for flag, x in operands)


class SparseMla(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any,
        choice: Choice,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        indices: Tensor,
        qpe: Tensor,
        kpe: Tensor,
        causal: bool,
        scale: float,
    ) -> Tensor:
        out, lse = sparse_mla_forward(choice, q, k, v, indices, qpe, kpe, causal, scale)
        ctx.save_for_backward(lse, q, k, v, indices, qpe, kpe)
        ctx.choice, ctx.options = choice, (causal, scale)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [*ctx.needs_input_grad[1:4], *ctx.needs_input_grad[5:7]]
        gradients = sparse_mla_backward(ctx.choice, wanted, grad, *ctx.saved_tensors, *ctx.options)
        return None, *gradients[:3], None, *gradients[3:], None, None


MLA_TRAINING = Training(Mla.apply, (mla_forward, attention_backward))
SPARSE_MLA_TRAINING = Training(SparseMla.apply, (sparse_mla_forward, sparse_mla_backward))
