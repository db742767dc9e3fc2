"""Only the experts' products with gate and up are kept. The routing and the gated rows are computed again."""

from typing import Any

from torch import Tensor

from tilegym._layout import empty_if, expert_rows, is_transposed
from tilegym.backend.implementation import needs_gradient
from tilegym.backend.training import Choice, KernelFunction, Training, first_order, training_op

_TENSORS = ("w1_bias", "w2_bias", "w1_scale", "w2_scale")
_GATE = ("activation", "interleaved", "limit", "alpha", "up_offset")
_AFTER_X = (
    "Tensor w1, Tensor w2, Tensor topk_weights, Tensor topk_ids, Tensor? w1_bias, Tensor? w2_bias, Tensor? w1_scale, "
    "Tensor? w2_scale, str activation, bool interleaved, float? limit, float alpha, float up_offset"
)


@training_op(f"(Tensor x, {_AFTER_X}) -> (Tensor, Tensor)")
def fused_moe_forward(x: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The result, and those products with their biases, before any clamp. Each row has gate and then up."""
    return x.new_empty(x.shape), x.new_empty((expert_rows(topk_weights.numel(), w1.shape[0]), w1.shape[1]))


@training_op(f"(bool[] wanted, Tensor grad, Tensor products, Tensor? x, {_AFTER_X}) -> ({', '.join(['Tensor?'] * 6)})")
def fused_moe_backward(wanted: list[bool], grad: Tensor, products: Tensor, *inputs: Any) -> tuple[Tensor | None, ...]:
    """The gradients of x, w1, w2, the routing weights and the two biases. Only w1's needs x.

    That of transposed weights is transposed too, or autograd would copy it into their layout.
    """
    _, w1, w2, topk_weights, _, w1_bias, w2_bias, *_ = inputs
    grad_x, grad_w1, grad_w2, *rest = map(empty_if, wanted, (grad, w1, w2, topk_weights, w1_bias, w2_bias))
    pairs = ((grad_w1, w1), (grad_w2, w2))
    return grad_x, *(w.new_empty(w.mT.shape).mT if g is not None and is_transposed(w) else g for g, w in pairs), *rest


def _is_plain(args: tuple[Any, ...]) -> bool:
    """Whether it has no option but the activation, as Triton's kernels need."""
    *tensors, _, interleaved, limit, alpha, up_offset = args[-len(_TENSORS + _GATE) :]
    return all(x is None for x in tensors) and (interleaved, limit, alpha, up_offset) == (False, None, 1, 0)


fused_moe_forward.is_portable = fused_moe_backward.is_portable = _is_plain


class FusedMoe(KernelFunction):
    @staticmethod
    def forward(ctx: Any, choice: Choice, gate: tuple[Any, ...], x: Tensor, *tensors: Tensor | None) -> Tensor:
        out, products = fused_moe_forward(choice, x, *tensors, *gate)
        ctx.save_for_backward(products, x if ctx.needs_input_grad[3] else None, *tensors)
        ctx.choice, ctx.gate = choice, gate
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [*ctx.needs_input_grad[2:6], *ctx.needs_input_grad[7:9]]
        *firsts, grad_w1_bias, grad_w2_bias = fused_moe_backward(
            ctx.choice, wanted, grad, *ctx.saved_tensors, *ctx.gate
        )
        return None, None, *firsts, None, grad_w1_bias, grad_w2_bias, None, None


def _fused_moe(choice: Choice, *inputs: Tensor, **options: Any) -> Tensor:
    return FusedMoe.apply(
        choice, tuple(options[name] for name in _GATE), *inputs, *(options[name] for name in _TENSORS)
    )


def _declines(x: Tensor, w1: Tensor, w2: Tensor, *_: Any, w1_scale: Any, w2_scale: Any, **__: Any) -> str | None:
    is_trained = w1_scale is not None and needs_gradient(w1, w2, w1_scale, w2_scale)
    return "it has no gradient for float8 weights or their scales" if is_trained else None


FUSED_MOE_TRAINING = Training(_fused_moe, (fused_moe_forward, fused_moe_backward), _declines)
