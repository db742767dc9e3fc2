"""The gradient of a rotation is the opposite rotation, so only the tables are kept."""

from typing import Any

from torch import Tensor

from tilegym._layout import empty_heads_like, heads_in_rows
from tilegym.backend.op import get_op
from tilegym.backend.recording import guarded
from tilegym.backend.tracing import is_traced
from tilegym.backend.training import Choice, KernelFunction, Training, first_order, training_op
from tilegym.ops._gradients import rope_joined

_ROPE = get_op("rope")


@training_op(
    "(Tensor? grad_q, Tensor? grad_k, Tensor cos, Tensor sin, SymInt? rotary_dim, bool interleaved) "
    "-> (Tensor?, Tensor?)"
)
def rope_backward(grad_q: Tensor | None, grad_k: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    return tuple(None if grad is None else empty_heads_like(grad, grad.shape[3]) for grad in (grad_q, grad_k))


@training_op(
    "(Tensor grad_q, Tensor grad_k, Tensor cos, Tensor sin, SymInt? rotary_dim, bool interleaved, SymInt width) "
    "-> Tensor"
)
def joined_rope_backward(grad_q: Tensor, *rest: Any) -> Tensor:
    """The same two in the first columns of `[B,S,width]`. The others are left unwritten."""
    return grad_q.new_empty((grad_q.shape[0], grad_q.shape[2], rest[-1]))


class Rope(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any, choice: Choice, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, options: dict[str, Any]
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        ctx.choice, ctx.options = choice, (options["rotary_dim"], options["interleaved"])
        ctx.joined_width = _joined_width(q, k)
        results = _ROPE.forward(choice, q, k, cos, sin, **options)
        # A frozen operand's result is a constant, so attention computes no gradient for it either.
        ctx.mark_non_differentiable(
            *(out for out, live in zip(results, ctx.needs_input_grad[1:3], strict=True) if not live)
        )
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_q: Tensor | None, grad_k: Tensor | None) -> tuple[Tensor | None, ...]:
        terms = grad_q, grad_k, *ctx.saved_tensors, *ctx.options
        if ctx.joined_width is None or grad_q is None or grad_k is None:
            return None, *rope_backward(ctx.choice, *terms), None, None, None
        rows = rope_joined.mark(joined_rope_backward(ctx.choice, *terms, ctx.joined_width))
        return None, *heads_in_rows(rows, grad_q, grad_k), None, None, None


def _joined_width(q: Tensor, k: Tensor) -> int | None:
    """That of the rows which `rope_joined.project` took q and k from, if it did."""
    if is_traced():
        return None
    width, features = q.stride(2), q.shape[3]
    has_room = q.stride(1) == features and width == k.stride(2) > (q.shape[1] + k.shape[1]) * features
    return width if has_room and guarded(rope_joined.is_part, q) else None


def _declines(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, **_: Any) -> str | None:
    return "it has no gradient for cos and sin" if cos.requires_grad or sin.requires_grad else None


ROPE_TRAINING = Training(
    lambda *args, **options: Rope.apply(*args, options), (rope_backward, joined_rope_backward), _declines
)
