"""The router and the experts of a mixture-of-experts layer."""

import torch
from torch import Tensor

from tilegym.backend.dispatcher import built_in
from tilegym.backend.op import get_op
from tilegym.ops._checks import (
    INDICES,
    autocast,
    check_activation,
    check_flag,
    check_int,
    check_like,
    check_shape,
    check_tensor,
)

_FUSED_MOE = get_op("fused_moe")
_TOPK_ROUTER = get_op("topk_router")


@built_in(
    _FUSED_MOE,
    "Tensor hidden_states, Tensor w1, Tensor w2, Tensor topk_weights, Tensor topk_ids, str activation",
    lambda hidden_states, *_, **__: hidden_states.new_empty(hidden_states.shape),
)
def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str = "silu",
    backend: str | None = None,
) -> Tensor:
    """Send each token of `[T,H]` through the gated MLPs of its experts, and sum their weighted results.

    w1 is `[E,2I,H]`, gate rows first, and w2 is `[E,H,I]`. `topk_weights` and `topk_ids` are `[T,K]`.
    An id outside 0..E-1 adds nothing.
    """
    hidden_states, w1, w2 = autocast(hidden_states, w1, w2)
    check_tensor("hidden_states", hidden_states)
    check_shape("hidden_states", hidden_states, "T", "H")
    tokens, hidden = hidden_states.shape
    check_like("w1", w1, hidden_states)
    check_shape("w1", w1, "E", "2I", hidden)
    if w1.shape[1] % 2:
        raise ValueError(f"w1: expected an even number of rows per expert (gate, then up), got {w1.shape[1]}")
    check_like("w2", w2, hidden_states)
    check_shape("w2", w2, w1.shape[0], hidden, w1.shape[1] // 2)
    check_tensor("topk_weights", topk_weights, beside=hidden_states)
    check_shape("topk_weights", topk_weights, tokens, "K")
    check_tensor("topk_ids", topk_ids, INDICES, beside=hidden_states)
    check_shape("topk_ids", topk_ids, *topk_weights.shape)
    check_activation(activation)
    return _FUSED_MOE(backend, (hidden_states, w1, w2, topk_weights, topk_ids), {"activation": activation})


@built_in(
    _TOPK_ROUTER,
    "Tensor logits, SymInt top_k, bool normalize",
    lambda logits, top_k, **_: tuple(
        logits.new_empty((logits.shape[0], top_k), dtype=dtype) for dtype in (logits.dtype, torch.int64)
    ),
)
def topk_router(
    logits: Tensor, top_k: int, *, normalize: bool = False, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """`fused_moe`'s `topk_weights` and `topk_ids` from logits `[T,E]`: the largest of their softmax, best first.

    Of equal logits the lower id comes first. `normalize` scales a token's weights to a sum of 1.
    It has no backward kernel.
    """
    check_tensor("logits", logits)
    check_shape("logits", logits, "T", "E")
    check_int("top_k", top_k, 1, logits.shape[1])
    check_flag("normalize", normalize)
    return _TOPK_ROUTER(backend, (logits, top_k), {"normalize": normalize})
